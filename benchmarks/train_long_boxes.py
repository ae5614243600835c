"""Trains one Ultralytics YAML on the data of bench_reach.py. Run it with a Python that has both.

python benchmarks/train_long_boxes.py MODEL.yaml WEIGHTS.pt ARGS.yaml
"""

import json
import sys
import time
from pathlib import Path

import torch
from ultralytics import YOLO

model_path, weights, args = sys.argv[1:]
torch.set_num_threads(1)
model = YOLO(model_path)
model.train(cfg=args, pretrained=weights, project=Path(model_path).absolute().with_suffix(""))
result = {"mAP": model.metrics.box.map, "mAP50": model.metrics.box.map50}
print(json.dumps(result | {"CPU s": time.process_time()}))
