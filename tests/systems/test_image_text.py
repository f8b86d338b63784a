"""Image-text-to-text systems, against plain `transformers` on one request at a time."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import torch

from image_text_models import END_TOKEN, save_image_text_model
from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.feature_extractor import ImageInputs
from mmtlab.systems import shared_prefixes
from mmtlab.systems.image_text import ImageTextSpec
from mmtlab.systems.prompts import create_prompt_template
from mmtlab.systems.protocols import create_images
from mmtlab.systems.settings import SystemOptions
from mmtlab.utils.errors import InputError

transformers = pytest.importorskip("transformers")

PAIR, PROMPT = Pair("en", "de"), "To {target_language}: {source}"
SOURCES = ["A bat.", "A bat.", "A bat.", "Seals", "Go", "A bat.", "Ah"]
TARGETS = ["Ein Schläger.", "Maus", "Maus", "Robben", "Los", "Ein Schläger.", "Ach so"]
IMAGE_INDICES = [0, 0, 1, 1, 2, 0, None]
IMAGE_SIZES = [(12, 9), (16, 16), (40, 24)]  # only the last is larger than a tile


@pytest.fixture(scope="module")
def smolvlm_directory(tmp_path_factory):
    return save_image_text_model(tmp_path_factory.mktemp("models") / "tiny-vlm", "idefics3")


@pytest.fixture
def image_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MMTLAB_CACHE", str(tmp_path / "cache"))
    files, generator = [tmp_path / f"{n}.png" for n in range(3)], np.random.default_rng(0)
    for file, (width, height) in zip(files, IMAGE_SIZES, strict=True):
        PIL.Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)).save(file)
    return [None if index is None else files[index] for index in IMAGE_INDICES]


def create_spec(directory, **options):
    return ImageTextSpec.from_name(str(directory), PAIR, SystemOptions(prompt=PROMPT, **options))


class PlainModel:
    def __init__(self, directory):
        self.processor = transformers.AutoProcessor.from_pretrained(directory)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(directory)

    def create_inputs(self, source, file, answer=""):
        content = [{"type": "image"}] if file else []
        content.append({"type": "text", "text": f"To German: {source}"})
        messages = [{"role": "user", "content": content}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True) + answer
        options = {"images": [[PIL.Image.open(file)]]} if file else {}
        if file and self.model.config.model_type == "idefics3" and file.name != "2.png":
            options["size"] = {"longest_edge": 16}
        return self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **options)

    def translate(self, source, file, beam=1):
        inputs = self.create_inputs(source, file)
        [tokens] = self.model.generate(
            **inputs, num_beams=beam, max_new_tokens=10 + 3 * len(source)
        )
        answer = tokens[inputs["input_ids"].shape[1] :]
        return " ".join(self.processor.decode(answer, skip_special_tokens=True).split())

    @torch.no_grad()
    def score(self, source, target, file):
        inputs = self.create_inputs(source, file, f" {target}{END_TOKEN}")
        labels = inputs["input_ids"].clone()
        labels[:, : -len(target) - 2] = -100
        return -self.model(**inputs, labels=labels).loss.item()


@pytest.mark.parametrize(
    ("model_type", "image_last"),
    [
        ("idefics3", False),
        pytest.param("llava", False, marks=pytest.mark.slow),
        pytest.param("llava", True, marks=pytest.mark.slow),
        pytest.param("gemma3", False, marks=pytest.mark.slow),  # which shares no prefix
    ],
)
def test_outputs_equal_plain_transformers(model_type, image_last, image_files, tmp_path):
    directory = save_image_text_model(tmp_path / "model", model_type, image_last)
    system, plain = create_spec(directory).load_system(), PlainModel(directory)
    images = create_images(ImageInputs(image_files))
    expected_scores = list(map(plain.score, SOURCES, TARGETS, image_files, strict=True))
    assert abs(expected_scores[1] - expected_scores[2]) > 1e-3  # they differ only in the image
    assert system.score(SOURCES, TARGETS, images) == pytest.approx(expected_scores, abs=1e-4)
    expected = list(map(plain.translate, SOURCES, image_files, strict=True))
    assert len(set(expected)) >= 3
    assert system.translate(SOURCES, images) == expected


@pytest.mark.slow
def test_beam_search_equals_plain_transformers(smolvlm_directory, image_files):
    system, plain = (
        create_spec(smolvlm_directory, beam=3).load_system(),
        PlainModel(smolvlm_directory),
    )
    expected = [plain.translate(*row, beam=3) for row in zip(SOURCES, image_files, strict=True)]
    assert system.translate(SOURCES, create_images(ImageInputs(image_files))) == expected


def test_each_image_is_encoded_once(smolvlm_directory, image_files, tmp_path, monkeypatch):
    vision_model, tile_counts = transformers.Idefics3VisionTransformer, []
    forward = vision_model.forward

    def count_tiles(self, pixel_values, **options):
        tile_counts.append(len(pixel_values))
        return forward(self, pixel_values, **options)

    def score_images(files):
        system = create_spec(smolvlm_directory).load_system()
        return system.score(SOURCES, TARGETS, create_images(ImageInputs(files)))

    monkeypatch.setattr(vision_model, "forward", count_tiles)
    expected = score_images(image_files)
    assert sorted(tile_counts) == [1, 1, 5]  # a small image is not enlarged into tiles
    copies = [file and shutil.copy(file, f"{file}.copy.png") for file in image_files]
    monkeypatch.setattr(shared_prefixes, "_MAX_CACHED_TOKENS", 1)  # a batch per request
    assert score_images(copies) == pytest.approx(expected, abs=1e-4)
    assert len(tile_counts) == 3

    damaged, *others = (tmp_path / "cache").rglob("*.safetensors")
    damaged.write_bytes(b"damaged")
    assert score_images(image_files) == pytest.approx(expected, abs=1e-4)
    assert len(tile_counts) == 4

    for file in (damaged, *others):
        file.unlink()
    uploads = [file and file.read_bytes() for file in image_files]
    assert score_images(uploads) == pytest.approx(expected, abs=1e-4)
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_key_covers_prompt_beam_weights_and_chat_template(smolvlm_directory, tmp_path):
    sharded = save_image_text_model(tmp_path / "sharded", "idefics3", max_shard_size="20KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 1
    keys = [create_spec(smolvlm_directory).key, create_spec(smolvlm_directory, beam=2).key]
    keys.append(ImageTextSpec.from_name(str(smolvlm_directory), PAIR, SystemOptions()).key)
    keys.append(create_spec(sharded).key)
    shards[-1].write_bytes(shards[-1].read_bytes()[:-4] + b"\1\1\1\1")
    keys.append(create_spec(sharded).key)
    template = sharded / "chat_template.jinja"
    template.write_text(template.read_text() + " ")
    keys.append(create_spec(sharded).key)
    assert len(set(keys)) == len(keys)
    assert create_spec(shutil.copytree(smolvlm_directory, tmp_path / "copy")).key == keys[0]


def test_prompt_names_both_languages_and_keeps_other_braces():
    default = create_prompt_template(None, Pair("en", "hi"))
    assert "English sentence" in default
    assert "into Hindi" in default
    assert create_prompt_template('{"de": 1} {source}', PAIR) == '{"de": 1} {source}'
    with pytest.raises(InputError, match=r"lacks \{source\}"):
        create_prompt_template("Translate.", PAIR)
    with pytest.raises(InputError, match="'zz' has no known English name"):
        create_prompt_template(None, Pair("en", "zz"))


def test_invalid_sentence_or_image_is_refused(smolvlm_directory):
    system = create_spec(smolvlm_directory).load_system()
    with pytest.raises(InputError, match="contains <image>"):
        system.translate(["An <image> tag"], None)
    with pytest.raises(InputError, match="1,001 tokens"):
        system.score(["A"], ["a" * 1001], None)
    with pytest.raises(InputError, match="not an image"):
        system.translate(["A"], create_images(ImageInputs([b"text"])))


def test_remote_code_never_runs(smolvlm_directory, tmp_path):
    directory, marker = shutil.copytree(smolvlm_directory, tmp_path / "model"), tmp_path / "ran"
    (directory / "remote.py").write_text(f"open({str(marker)!r}, 'w')\n")
    config = json.loads((directory / "config.json").read_text())
    config |= {"model_type": "remote", "auto_map": {"AutoConfig": "remote.Config"}}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="custom code"):
        create_spec(directory)
    assert not marker.exists()


def test_model_without_chat_template_is_refused(smolvlm_directory, tmp_path):
    directory = shutil.copytree(smolvlm_directory, tmp_path / "model")
    (directory / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="chat template"):
        create_spec(directory)
