"""RapidOCR reads four pictures of different sizes."""

import json
import sys
from pathlib import Path

from rapidocr import RapidOCR

engine = RapidOCR()
pages = [engine(path) for path in sorted(Path(sys.argv[1]).glob("*.png"))]
print(json.dumps([[page.txts, page.scores] for page in pages]))
