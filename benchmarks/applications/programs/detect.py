"""Ultralytics runs YOLO11n on 16 pictures, of four aspect ratios."""

import json
import sys
from pathlib import Path

from ultralytics import YOLO

model = YOLO(Path(sys.argv[1], "model.onnx"), task="detect")
found = [model(path, max_det=10, verbose=False)[0].boxes for path in sorted(Path(sys.argv[1]).glob("*.png"))]
rows = [zip(each.cls.int().tolist(), each.xyxyn.tolist(), each.conf.tolist(), strict=True) for each in found]
print(json.dumps([sorted(each) for each in rows]))  # Scores that all but tie may come in either order.
