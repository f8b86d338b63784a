"""Backbones from the `transformers` library. Each maps pixels to one vector."""

from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from mmtlab.utils.errors import InputError
from mmtlab.vision import hub
from mmtlab.vision.feature_spec import FeatureSpec


class Encoder(nn.Module):
    """An image model's pooled output, or that of a model such as SigLIP's image tower."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        model = hub.load_pretrained("AutoModel", spec.backbone, spec.weights_digest)
        self._network = getattr(model, "vision_model", model)
        self.transform = partial(
            _preprocess_image, hub.load_pretrained("AutoImageProcessor", spec.backbone)
        )
        self._name = spec.backbone

    def forward(self, pixels: Tensor) -> Tensor:
        pooled: Tensor | None = self._network(pixel_values=pixels).get("pooler_output")
        if pooled is None:
            raise InputError(f"{self._name} has no pooled output. Choose another backbone.")
        return pooled.flatten(1)


def _preprocess_image(processor: Any, image: Image.Image) -> Any:
    return processor(images=image, return_tensors="pt")["pixel_values"][0]


class Detector(nn.Module):
    """Returns a detector's maximum confidence for each class."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self._network = hub.load_pretrained(
            "AutoModelForObjectDetection", spec.backbone, spec.weights_digest
        )
        self._processor = processor = hub.load_pretrained("AutoImageProcessor", spec.backbone)
        size = int(spec.preprocessing)
        steps = [transforms.Resize((size, size)), transforms.ToTensor()]
        if processor.do_normalize:
            steps.append(transforms.Normalize(processor.image_mean, processor.image_std))
        self.transform: Any = transforms.Compose(steps)

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self._network(pixel_values=pixels)
        outputs.logits = outputs.logits.float()
        max_scores = torch.zeros(len(pixels), self._network.config.num_labels, device=pixels.device)
        detections = self._processor.post_process_object_detection(outputs, threshold=0.0)
        for row, objects in zip(max_scores, detections, strict=True):
            row.scatter_reduce_(0, objects["labels"], objects["scores"], "amax")
        return max_scores
