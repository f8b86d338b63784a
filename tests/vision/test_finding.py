"""Images in archives, without their extension, and as regions."""

import bz2
import io
import shutil
import tarfile
import tracemalloc
import zipfile
from itertools import permutations

import numpy as np
import pytest
from PIL import Image

from mmtlab.utils.errors import InputError
from mmtlab.vision.images import open_image, scan_images

PIXELS = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)


@pytest.fixture
def image_directory(tmp_path):
    (subdirectory := tmp_path / "photos" / "a" / "b").mkdir(parents=True)
    Image.fromarray(PIXELS).save(subdirectory / "17.PNG")
    Image.fromarray(PIXELS[::-1]).save(subdirectory / "cafe\u0301.webp", lossless=True)
    (subdirectory / "17.txt").write_text("not an image")
    return tmp_path / "photos"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar", "zstdtar"])
def test_archive_and_directory_give_the_same_digests(image_directory, kind):
    archive = image_directory.with_name(
        shutil.make_archive(image_directory, kind, image_directory).rpartition("/")[2]
    )
    names = ["17", "b/17.png", "caf\xe9.webp"]
    archive_digests, directory_digests = (
        {n: x.digest for n, x in scan_images(names, [p]).files.items()}
        for p in (archive, image_directory)
    )
    assert list(archive_digests) == names
    assert archive_digests == directory_digests
    archive.write_bytes(archive.read_bytes()[:100])
    with pytest.raises(InputError, match="Cannot unpack"):
        scan_images(names, [archive])


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_damage_inside_a_zip_is_refused_by_name(image_directory, tmp_path, method):
    archive = tmp_path / "a.zip"
    with zipfile.ZipFile(archive, "w", getattr(zipfile, f"ZIP_{method}")) as zip_file:
        zip_file.write(image_directory / "a/b/17.PNG", "1.png")
    content, data_offset = bytearray(archive.read_bytes()), 30 + len("1.png")
    content[data_offset : data_offset + 20] = b"\x07" * 20
    archive.write_bytes(content)
    with pytest.raises(InputError, match=r"Cannot unpack .*a\.zip"):
        scan_images(["1.png"], [archive])


def test_archive_cannot_escape_its_directory_or_overwrite_a_member(image_directory, tmp_path):
    with tarfile.open(archive := tmp_path / "a.tar", "w") as tar:
        tar.add(image_directory / "a/b/17.PNG", "1.png")
        tar.add(image_directory / "a/b/cafe\u0301.webp", "1.png")
        (member := tarfile.TarInfo(str(tmp_path / "escaped"))).size = 1
        tar.addfile(member, io.BytesIO(b"x"))
    with pytest.raises(InputError, match="which differ"):
        scan_images(["1.png"], [archive])
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as zip_file:
        zip_file.write(image_directory / "a/b/17.PNG", "../" * 9 + f"{tmp_path}/escaped")
    assert scan_images(["escaped"], [archive]).files
    assert not (tmp_path / "escaped").exists()


def write_images(directory, *names):
    """Write a distinct image for each name."""
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), index).save(directory / name)


def find_paths(directory, *names):
    result = scan_images(names, [directory]).files
    return [str(result[x].path.relative_to(directory)) if x in result else None for x in names]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_names_without_the_utf8_flag_are_decoded(encoding, tmp_path):
    write_images(tmp_path, "1.png")
    name = "straße.png".encode(encoding)
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as zip_file:
        zip_file.write(tmp_path / "1.png", "x" * len(name))  # an ASCII name leaves the flag unset
    archive.write_bytes(archive.read_bytes().replace(b"x" * len(name), name))
    assert list(scan_images(["straße.png"], [archive]).files) == ["straße.png"]


def test_image_is_found_by_longest_path_suffix(tmp_path):
    write_images(tmp_path, "17.png", "a/1.png", "b/1.png", "a/2.png")
    names = ["/content/images/17.png", "C:\\data\\b\\1.png", "/content/a/1", "https://host/2.png"]
    assert find_paths(tmp_path, *names) == ["17.png", "b/1.png", "a/1.png", "a/2.png"]
    assert "which differ" in scan_images(["/c/1.png"], [tmp_path]).errors["/c/1.png"]


def test_missing_image_is_not_replaced_by_one_with_the_same_file_name(tmp_path):
    write_images(tmp_path, "train/1.png", "val/2.png", "3.png")
    assert find_paths(tmp_path, "/x/val/1.png") == [None]
    assert find_paths(tmp_path, "/x/train/1.png", "/x/test/1.png") == ["train/1.png", None]
    assert find_paths(tmp_path, "cats/3.png", "dogs/3.png") == [None, None]
    assert find_paths(tmp_path, "/x/cats/3.png", "cats/3.png", "3") == ["3.png"] * 3


def test_symlink_cycles_are_not_followed(tmp_path):
    write_images(root := tmp_path / "photos", "0/1.png")
    write_images(tmp_path, "outside.png", "linked/2.png")
    for name, target in {
        "a": ".",
        "b": ".",
        "up": "..",
        "c": "../linked",
        "d": "../linked",
    }.items():
        (root / name).symlink_to(target)
    for first, second in permutations("0123456789", 2):  # 9! paths without a repeated directory
        (root / first).mkdir(exist_ok=True)
        (root / first / f"to-{second}").symlink_to(f"../{second}")
    names = ["0/1.png", "c/2.png", "d/2.png"]
    assert find_paths(root, *names, "outside.png") == [*names, None]


@pytest.mark.parametrize("member_type", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, b"Z"])
def test_tar_bomb_is_refused_in_bounded_memory(member_type, tmp_path):
    header = tarfile.TarInfo("1.png")
    header.size, header.type = 4 << 30, member_type
    first_stream, zeros = (
        bz2.compress(header.tobuf() + bytes(32 << 20)),
        bz2.compress(bytes(8 << 20)),
    )
    (archive := tmp_path / "a.tar.bz2").write_bytes(first_stream + zeros * 512)
    Image.init()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"a\.tar\.bz2 decompresses to more than 1,074 MB"):
            scan_images(["1.png"], [archive])
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_zip_bomb_is_refused_before_any_member_is_extracted(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as zip_file:
        for index in range(8):
            zip_file.writestr(f"{index}.png", b"x")
            zip_file.getinfo(f"{index}.png").file_size = 512 << 20
    with pytest.raises(InputError, match="decompresses to more than 1,074 MB"):
        scan_images(["1.png"], [archive])


def test_region_is_cropped_and_has_its_own_digest(image_directory):
    scan_result = scan_images(
        ["17#xywh=1,2,3,4", "17.png#xywh=6,-1,9,3", "17#xywh=8,0,1,1", "17", ""], [image_directory]
    )
    inside, clipped, _ = (
        np.asarray(open_image(image.path)) for image in scan_result.files.values()
    )
    assert (inside.tolist(), clipped.tolist()) == (
        PIXELS[2:6, 1:4].tolist(),
        PIXELS[:2, 6:].tolist(),
    )
    assert len({image.digest for image in scan_result.files.values()}) == 3
    assert scan_result.errors == {
        "17#xywh=8,0,1,1": "the region is empty, or outside 8 × 6",
        "": "no image is named",
    }


@pytest.mark.parametrize(
    ("name", "level", "kind"),
    [
        ("a.png", 32896, np.uint16),
        ("a.pgm", 32896, np.uint16),
        ("a.tif", 32896, np.int32),
        ("a.tif", 0.502, np.float32),
    ],
)
def test_high_bit_depth_images_keep_their_intensity(name, level, kind, tmp_path):
    Image.fromarray(np.full((4, 4), level, kind)).save(tmp_path / name)
    assert open_image(tmp_path / name).getpixel((0, 0)) == (128, 128, 128)
