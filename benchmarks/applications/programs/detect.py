"""Ultralytics runs YOLO11n on 16 pictures, of four aspect ratios."""

import json
import sys
from pathlib import Path

from ultralytics import YOLO

model = YOLO(Path(sys.argv[1], "model.onnx"), task="detect")
found = [model(path, max_det=10, verbose=False)[0].boxes for path in sorted(Path(sys.argv[1]).glob("*.png"))]
print(json.dumps([[boxes.cls.int().tolist(), boxes.conf.tolist(), boxes.xyxyn.tolist()] for boxes in found]))
