import io
import platform

import psutil
import pytest
import requests
from PIL import Image

from bundles import write_image_bundle
from helpers import start_service, wait_until


def encode_png(size):
    Image.new("RGBA", size, "red").save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is tuned")
def test_resident_memory_returns_after_a_79_megapixel_image(tmp_path):
    image_bundle = write_image_bundle(tmp_path)
    large_image = encode_png((8900, 8900))
    with start_service("serve", image_bundle) as address:
        [server] = (
            child for child in psutil.Process().children() if str(image_bundle) in child.cmdline()
        )

        def post_image(image):
            fields = {"data": {"source": "A circle."}, "files": {"image": image}}
            return requests.post(f"{address}/translate", **fields, timeout=120).status_code

        assert post_image(encode_png((64, 64))) == 200
        baseline_bytes = server.memory_info().rss
        for image, expected_status in ((large_image, 200), (large_image[:-20_000], 400)):
            assert post_image(image) == expected_status
            wait_until(lambda: server.memory_info().rss < baseline_bytes + (100 << 20), timeout=10)
