"""ResNet-50 features in plain PyTorch, as `features.py` runs it: DIRECTORY WEIGHTS."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from timm.data import ImageDataset, create_transform, resolve_model_data_config

directory = Path(sys.argv[1])
network = timm.create_model("resnet50.tv_in1k", checkpoint_path=sys.argv[2]).eval()
network.reset_classifier(0)
images = ImageDataset(
    str(directory), transform=create_transform(**resolve_model_data_config(network))
)
with torch.inference_mode():
    features = [network(batch) for batch, _ in torch.utils.data.DataLoader(images, batch_size=32)]
np.save(directory.with_name("features.npy"), torch.cat(features).half().numpy())
