"""sentence-transformers embeds 256 passages with MiniLM."""

import json
import sys

from sentence_transformers import SentenceTransformer
from texts import passages

print(json.dumps(SentenceTransformer(sys.argv[1], backend="onnx").encode(passages(256)).tolist()))
