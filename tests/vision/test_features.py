import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from mmtlab.utils.errors import InputError
from mmtlab.utils.hardware import select_precision
from mmtlab.vision.backbone import Backbone, load_network
from mmtlab.vision.feature_spec import Features, FeatureSettings, resolve_feature_spec
from mmtlab.vision.images import open_image, scan_images
from mmtlab.vision.precomputed import FeatureFile
from mmtlab.vision.store import FeatureStore

RESNET = "resnet18.a1_in1k"


def create_spec(name, kind=Features.POOLED, precision="float32", **settings):
    return resolve_feature_spec(FeatureSettings(**{kind: name}, **settings), kind, precision)


@pytest.fixture
def image_paths(corpus):
    return sorted((corpus / "images").iterdir())[:10]


def create_reference_batch(network, image_paths):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return torch.stack([transform(Image.open(path)) for path in image_paths])


@pytest.mark.parametrize(("precision", "similarity"), [("float32", 0.99999), ("bfloat16", 0.995)])
@pytest.mark.parametrize("layer", ["pooled", "posteriors", "res4f", "grid"])
@torch.no_grad()
def test_features_equal_those_of_the_unmodified_network(image_paths, layer, precision, similarity):
    spec = create_spec(
        f"{RESNET}:{layer}",
        Features.SPATIAL if layer in ("res4f", "grid") else Features.POOLED,
        precision,
    )
    if precision != select_precision() == "float32":  # emulated, and ten times slower
        image_paths = image_paths[:2]
    network, outputs = load_network(spec), {}
    network.layer3.register_forward_hook(lambda _, __, out: outputs.update(res4f=out.flatten(2).mT))
    network.layer4.register_forward_hook(lambda _, __, out: outputs.update(grid=out.flatten(2).mT))
    network.global_pool.register_forward_hook(lambda _, __, out: outputs.update(pooled=out))
    outputs["posteriors"] = network(create_reference_batch(network, image_paths)).softmax(1)
    result = torch.from_numpy(Backbone(spec).embed_images(image_paths)).float()
    assert result.shape == outputs[layer].shape
    assert torch.cosine_similarity(result.flatten(1), outputs[layer].flatten(1)).min() > similarity


@pytest.mark.parametrize("name", ["resnet26", "resnet14t", "seresnet18"])
@torch.no_grad()
def test_other_residual_blocks_give_the_same_features(image_paths, name, tmp_path):
    weights = {
        key: value.uniform_(0.2, 0.6) if "bn" in key and value.ndim == 1 else value
        for key, value in timm.create_model(name).state_dict().items()
    }  # timm starts each block's last norm at zero, which would hide the block
    save_file(weights, file := tmp_path / "weights.safetensors")
    spec = create_spec(name, weights=str(file))
    network = load_network(spec)
    expected = network.forward_head(
        network.forward_features(create_reference_batch(network, image_paths[:2])), True
    )
    np.testing.assert_allclose(
        Backbone(spec).embed_images(image_paths[:2]), expected, rtol=0.002, atol=1e-4
    )


@torch.no_grad()
def test_vgg19_gives_fc7(image_paths):
    spec = create_spec("vgg19:fc7", weights="random")
    network = load_network(spec)
    fc6 = network.pre_logits.fc1(
        network.features(create_reference_batch(network, image_paths[:1]))
    ).relu()
    fc7 = network.pre_logits.fc2(fc6).relu().flatten(1)
    assert fc7.shape == (1, 4096)
    np.testing.assert_allclose(
        Backbone(spec).embed_images(image_paths[:1]), fc7, rtol=0.01, atol=1e-4
    )


def test_any_timm_backbone_loads_from_a_file_whose_content_is_in_the_key(image_paths, tmp_path):
    file, keys = tmp_path / "weights.safetensors", set()
    for _ in range(2):
        save_file(timm.create_model("test_vit").state_dict(), file)
        keys.add((spec := create_spec("test_vit", weights=str(file))).key)
    assert len(keys) == 2
    assert Backbone(spec).embed_images(image_paths[:2]).shape == (2, 64)


@pytest.mark.parametrize(
    ("name", "class_tokens"),
    [("test_vit", 1), pytest.param("vit_base_patch16_siglip_224", 0, marks=pytest.mark.slow)],
)
@torch.no_grad()
def test_a_vision_transformer_gives_its_last_patches(image_paths, name, class_tokens):
    spec = create_spec(f"{name}:patches", Features.SPATIAL, weights="random")
    network = load_network(spec)
    tokens = network.forward_features(create_reference_batch(network, image_paths[:1]))
    result = Backbone(spec).embed_images(image_paths[:1])
    np.testing.assert_allclose(result, tokens[:, class_tokens:], rtol=0.002, atol=1e-3)


def test_embedding_is_independent_of_batch(image_paths):
    backbone = Backbone(create_spec(RESNET, precision="bfloat16"))
    assert np.array_equal(
        backbone.embed_images([image_paths[5].read_bytes()])[0],
        backbone.embed_images(image_paths)[5],
    )


def test_store_joins_by_digest_in_any_write_order(tmp_path):
    spec = create_spec(RESNET, weights="random")
    values = {name: np.full((2, 3), n, np.float16) for n, name in enumerate("abcd")}
    for names in (["d", "b"], ["c", "a", "b"]):
        FeatureStore(tmp_path, spec).write_shard(names, np.stack([values[name] for name in names]))
    joined = np.full((5, 2, 3), np.nan)
    for positions, chunk in FeatureStore(tmp_path, spec).read_chunks(list("abcda")):
        joined[positions] = chunk
    assert joined[:, 1, 2].tolist() == [0, 1, 2, 3, 0]


def test_scan_reports_missing_and_corrupt_images(image_paths, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "GOOD.JPG").write_bytes(image_paths[0].read_bytes())
    (tmp_path / "cut.jpg").write_bytes(image_paths[0].read_bytes()[:1500])
    (tmp_path / "text.jpg").write_text("not a picture")
    Image.new("L", (1, 500)).save(tmp_path / "thin.png")
    outputs = scan_images(["good.jpg", "cut.jpg", "text.jpg", "thin.png", "gone.jpg"], [tmp_path])
    assert list(outputs.files) == ["good.jpg"]
    assert "4 of 5 images" in outputs.format_error_message([tmp_path])
    assert "gone.jpg (not found)" in outputs.format_error_message([tmp_path])


def test_two_different_files_of_one_name_are_refused(image_paths, tmp_path):
    for directory, image_path in zip("ab", image_paths, strict=False):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "x.jpg").write_bytes(image_path.read_bytes())
    assert scan_images(["b/x.jpg"], [tmp_path]).files["b/x.jpg"].path == tmp_path / "b" / "x.jpg"
    with pytest.raises(InputError, match="which differ"):
        scan_images(["x.jpg"], [tmp_path])


def test_open_image_handles_alpha_bit_depth_and_orientation(tmp_path):
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (2, 2), 128 * 257).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    assert open_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert open_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)
    assert open_image(tmp_path / "turned.jpg").size == (2, 4)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("a.png", mode) for mode in ("RGBA", "P", "L", "LA")),
        *(("a.JPG", mode) for mode in ("CMYK", "L", "RGB")),
        ("a.TIF", "CMYK"),
        ("a.WebP", "RGBA"),
        ("a.gif", "P"),
        ("a.bmp", "RGB"),
    ],
)
def test_common_image_formats_keep_their_colour(tmp_path, name, mode):
    colour = (120,) * 3 if mode.startswith("L") else (204, 102, 51)
    Image.new("RGB", (32, 32), colour).convert(mode).save(tmp_path / name)
    opened = open_image(scan_images(["a"], [tmp_path]).files["a"].path)
    assert opened.getpixel((9, 9)) == pytest.approx(colour, abs=3)


def test_official_grids_are_read_as_regions_by_channels(tmp_path):
    grid = np.arange(2 * 3 * 2 * 2, dtype=np.float16).reshape(2, 3, 2, 2)
    np.save(tmp_path / "grid.npy", grid)
    regions = FeatureFile(tmp_path / "grid.npy", 2, Features.SPATIAL)[[0, 1]]
    assert regions[1, 2].tolist() == grid[1, :, 1, 0].tolist()
