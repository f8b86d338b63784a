import pytest
from PIL import Image

from bundles import write_image_bundle
from mmtlab import Bundle, InputError, ProbeFiles, run_probes

SOURCES = ["I see a number."] * 8
REFERENCES = [f"Ich sehe die Zahl {row}." for row in range(8)]
IMAGES = [Image.new("RGB", (8, 8), (row, 0, 0)) for row in range(8)]


class PixelTranslator:
    """Reads the number from the red channel of the image."""

    def translate(self, sources, images):
        return [f"Ich sehe die Zahl {image.open().getpixel((0, 0))[0]}." for image in images]


@pytest.fixture
def files(tmp_path):
    names = [f"{row}.png" for row in range(8)]
    for name, image in zip(names, IMAGES, strict=True):
        image.save(tmp_path / name)
    for name, lines in {"sources": SOURCES, "references": REFERENCES, "names": names}.items():
        (tmp_path / name).write_text("\n".join(lines))
    return ProbeFiles(
        input=tmp_path / "sources",
        references=str(tmp_path / "references"),
        image_list=tmp_path / "names",
        images=tmp_path,
    )


@pytest.mark.parametrize(
    ("case", "expected_source"), [(None, "I see a number."), ("lower", "i see a number .")]
)
def test_a_custom_system_is_probed_alike_in_memory_and_on_files(
    files, tmp_path, capfd, case, expected_source
):
    options = {"pair": "en-de", "case": case, "probes": "Awareness"}
    results = run_probes(PixelTranslator(), SOURCES, REFERENCES, IMAGES, **options)
    original = results.findings["conditions"]["original"]
    assert original["scores"]["bleu"] == pytest.approx(100)
    assert original["with_wrong_images"]["bleu"] < 70
    export = tmp_path / "export"
    file_results = run_probes(PixelTranslator(), files=files, export=export, **options)
    assert file_results.findings["conditions"] == results.findings["conditions"]
    assert (export / "original.en").read_text().splitlines() == [expected_source] * 8
    assert capfd.readouterr() == ("", "")  # the skipped log-probability is only logged


def test_a_bundle_is_probed_alike_by_object_and_by_path(files, tmp_path):
    directory = write_image_bundle(tmp_path)
    bundle = Bundle.load(directory)
    expected = bundle.translate(SOURCES, IMAGES, beam=1)
    options = {"probes": ["after_1"], "beam": 1}
    results = run_probes(bundle, SOURCES, REFERENCES, IMAGES, **options)
    assert results.texts["original.de"] == expected
    assert results.texts["after_1.en"][0] == "i ■ ■ ■ ■"
    assert run_probes(directory, files=files, **options).texts["original.de"] == expected
    with pytest.raises(InputError, match="The bundle has pair=en-de"):
        run_probes(bundle, SOURCES, REFERENCES, IMAGES, pair="en-fr")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pair": None}, "needs `pair`"),
        ({"beam": 2}, "takes no `beam`"),
        ({"references": None}, "Give either"),
        ({"files": ProbeFiles()}, "Give either"),
        ({"system": object()}, "no `translate` method"),
        ({"system": []}, "empty list"),
        ({"case": "upper"}, "Unknown case"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    valid_arguments = {"sources": SOURCES, "references": REFERENCES, "pair": "en-de"}
    with pytest.raises(InputError, match=message):
        run_probes(**{"system": PixelTranslator()} | valid_arguments | arguments)
