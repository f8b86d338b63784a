"""Preprocesses and embeds the images of an image-text-to-text model."""

import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import PIL.Image
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from mmtlab.storage import write_bytes


def get_resize_options(processor: Any, image: PIL.Image.Image) -> dict[str, Any]:
    """Return the options that keep `processor` from upscaling `image` beyond one tile.

    SmolVLM's processor would enlarge any image to 2,048 pixels, which is up to 17 tiles.
    """
    tile_size = getattr(processor.image_processor, "max_image_size", None)
    if not isinstance(tile_size, Mapping):
        return {}
    longest_edge = max(tile_size["longest_edge"], *image.size)
    return {
        "size": {"longest_edge": min(longest_edge, processor.image_processor.size.longest_edge)}
    }


def embed_image(model: Any, inputs: Mapping[str, Tensor], cache_directory: Path | None) -> Tensor:
    """Return the (image tokens, width) embeddings of the one image in a processor's `inputs`.

    They are cached in `cache_directory` by the digest of the preprocessed pixels.
    """
    embed = model.base_model.get_image_features
    arguments = {
        name: inputs[name] for name in inspect.signature(embed).parameters if name in inputs
    }
    file = cache_directory and cache_directory / f"{_digest_tensors(arguments)}.safetensors"
    if file:
        with suppress(OSError, SafetensorError):  # a missing or damaged file is computed again
            return safetensors.torch.load(file.read_bytes())["embeddings"].to(model.device)
    arguments = {name: tensor.to(model.device) for name, tensor in arguments.items()}
    arguments["pixel_values"] = arguments["pixel_values"].to(model.dtype)
    [output] = embed(**arguments, return_dict=True).pooler_output
    embeddings: Tensor = output.flatten(end_dim=-2).contiguous()
    if file:
        write_bytes(file, safetensors.torch.save({"embeddings": embeddings}))
    return embeddings


def _digest_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()
