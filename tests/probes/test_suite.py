"""The probes, on systems that mmtlab did not train and on a bundle."""

import numpy as np
import pytest
import sacrebleu
from PIL import Image

from bundles import write_image_bundle
from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.bundle import Bundle
from mmtlab.probes.ambiguity import ContrastiveTestSet, LexicalTestSet
from mmtlab.probes.data import ProbeData
from mmtlab.probes.suite import run_probes
from mmtlab.systems.stored import BundleSystem
from mmtlab.utils.errors import InputError
from mmtlab.vision.backbone import Backbone

PAIR, ROW_COUNT = Pair("en", "de"), 12
SOURCES = ["I see a number."] * ROW_COUNT
REFERENCES = [f"Ich sehe die Zahl {row}." for row in range(ROW_COUNT)]
IMAGES = [Image.new("RGB", (8, 8), (row, 0, 0)) for row in range(ROW_COUNT)]


class PixelTranslator:
    """Reads the number from the red channel of the image."""

    def translate(self, sources, images):
        return [f"Ich sehe die Zahl {image.open().getpixel((0, 0))[0]}." for image in images]


class PixelScorer(PixelTranslator):
    def score(self, sources, targets, images):
        pairs = zip(self.translate(sources, images), targets, strict=True)
        return [-1.0 if hypothesis == target else -3.0 for hypothesis, target in pairs]


def run_all_probes(system):
    data = ProbeData.from_text(SOURCES, REFERENCES, PAIR, IMAGES)
    names, images = data.image_names, data.images
    incorrect = [REFERENCES[0]] * ROW_COUNT  # a tie in row 0
    accepted_words = [["zahl"], ["1."], ["7."], ["ziffer"]]
    return run_probes(
        system,
        data,
        contrastive=ContrastiveTestSet(SOURCES, REFERENCES, incorrect, names, images),
        lexical=LexicalTestSet("de", accepted_words, SOURCES[:4], names[:4], images[:4]),
    )


def test_translation_system_passes_through_the_probes_that_need_no_score(caplog):
    results = run_all_probes(PixelTranslator())
    findings, original = results.findings, results.findings["conditions"]["original"]
    assert results.texts["original.de"] == REFERENCES
    assert original["scores"]["bleu"] == pytest.approx(100)
    all_numbers_wrong = sacrebleu.corpus_bleu(REFERENCES[1:] + REFERENCES[:1], [REFERENCES])
    assert original["with_wrong_images"]["bleu"] == pytest.approx(all_numbers_wrong.score)
    assert findings["conditions"]["after_0"]["changed"] == ROW_COUNT
    assert list(findings["awareness"]) == ["meteor_derived"]
    assert findings["awareness"]["meteor_derived"]["true_images"] == pytest.approx(100)
    assert findings["awareness"]["meteor_derived"]["p_value"] < 0.01
    assert findings["lexical"] == {"accuracy": 50, "rows": 4}
    assert "contrastive" not in findings
    for name in ("contrastive", "awareness by log-probability"):
        assert f"Skipping {name}. The system has no `score` method." in caplog.text


def test_scoring_system_also_gets_contrastive_accuracy_and_log_probability_awareness():
    findings = run_all_probes(PixelScorer()).findings
    assert findings["contrastive"] == {"accuracy": pytest.approx(100 * 11 / 12), "rows": 12}
    result = findings["awareness"]["log_probability"]
    assert (result["true_images"], result["wrong_images"], result["awareness"]) == (-1, -3, 2)


def test_raw_translations_are_normalised_to_the_form_of_the_references():
    data = ProbeData.from_text(SOURCES, REFERENCES, PAIR, IMAGES, cased=False)
    results = run_probes(PixelTranslator(), data, ["after_1"])
    assert results.texts["original.de"][3] == "ich sehe die zahl 3."
    assert results.findings["conditions"]["original"]["scores"]["bleu"] == pytest.approx(100)


def test_raw_sources_are_edited_in_their_raw_form():
    sources = ["Anna's RED hat, in Rome.", "No colour here."]
    data = ProbeData.from_text(sources, REFERENCES[:2], PAIR, IMAGES[:2])
    texts = run_probes(PixelTranslator(), data, ["colours", "after_1"]).texts
    assert texts["colours.en"] == ["Anna's ■ hat, in Rome.", sources[1]]
    assert texts["after_1.en"] == ["Anna's ■ ■ ■ ■", "No ■ ■"]


def test_awareness_is_refused_without_images():
    with pytest.raises(InputError, match=r"awareness: .* reads no image"):
        run_probes(PixelTranslator(), ProbeData.from_text(SOURCES, REFERENCES, PAIR), ["awareness"])


@pytest.mark.parametrize(
    ("sources", "references", "images", "message"),
    [
        (["a", "b"], ["a"], None, "`sources` has 2 rows and `references` has 1"),
        ([], [], None, "at least 1"),
        (["a", " "], ["a", "b"], None, r"sources\[1\] is blank"),
        (["a", "b"], ["a", "b"], IMAGES[:1], "2 sentences .* 1 "),
    ],
)
def test_invalid_probe_text_is_refused(sources, references, images, message):
    with pytest.raises(InputError, match=message):
        ProbeData.from_text(sources, references, PAIR, images)


def test_bundle_embeds_each_image_once_across_all_probes(tmp_path, monkeypatch):
    embedded_images = []

    def embed_images(self, images):
        embedded_images.extend(images)
        return [np.full(512, index, np.float16) for index in range(len(images))]

    monkeypatch.setattr(Backbone, "embed_images", embed_images)
    bundle = Bundle.load(write_image_bundle(tmp_path))
    result = run_all_probes(BundleSystem(bundle, 1)).findings["awareness"]["log_probability"]
    assert len(embedded_images) == ROW_COUNT
    expected = np.mean(bundle.score(SOURCES, REFERENCES, IMAGES))
    assert result["true_images"] == pytest.approx(expected)
