"""Encodes the images that a report embeds."""

import base64
import io

from PIL import Image

THUMBNAIL_SIZE = (160, 160)


def encode_thumbnail(image: Image.Image) -> str:
    """Return an RGB `image` as a base64 JPEG that fits `THUMBNAIL_SIZE`."""
    thumbnail = image.copy()
    thumbnail.thumbnail(THUMBNAIL_SIZE)
    return encode_image(thumbnail, "JPEG")


def encode_image(image: Image.Image, image_format: str) -> str:
    image.save(encoded := io.BytesIO(), image_format)
    return base64.b64encode(encoded.getvalue()).decode()
