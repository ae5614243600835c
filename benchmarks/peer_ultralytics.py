"""Trains and exports a model YAML with Ultralytics, for bench_reach.py. The last line is JSON.

python peer_ultralytics.py MODEL.yaml WEIGHTS.pt ARGS.yaml

Where WEIGHTS is a YAML, a model of random weights stands in for the pretrained one.
"""

import json
import sys
from pathlib import Path

import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

model_path, weights, args = sys.argv[1:]
torch.set_num_threads(1)
folder = Path(model_path).absolute().with_suffix("")
pretrained = YOLO(weights)
if weights.endswith(".yaml"):
    pretrained.save(weights := f"{folder}.pt")
shapes = {name: tensor.shape for name, tensor in pretrained.model.state_dict().items()}
sizes = [
    (tensor.numel(), shapes.get(name) == tensor.shape)
    for name, tensor in DetectionModel(model_path, verbose=False).named_parameters()
]
loaded = sum(size for size, fits in sizes if fits)
n_pretrained = sum(tensor.numel() for tensor in pretrained.model.parameters())
shares = loaded / n_pretrained, loaded / sum(size for size, _ in sizes)

model = YOLO(model_path)
scores = model.train(cfg=args, pretrained=weights, project=folder).box
exported = Path(model.export(format="onnx", simplify=False))
print(json.dumps([shares, scores.map, scores.map50, exported.is_file()]))
