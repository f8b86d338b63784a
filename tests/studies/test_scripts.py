"""Training in other scripts: model selection, the published bundle, and older bundles."""

import json
from itertools import product

import pytest
import sacrebleu

from helpers import read_results
from mmtlab.api.probe_files import ProbeFiles, read_corpus_split
from mmtlab.api.probing import create_bundle_profile
from mmtlab.corpus.parallel import Pair, Sentence, Split
from mmtlab.decoding.bundle import Bundle
from mmtlab.phrase_based.training import PhraseCorpus
from mmtlab.text.normalise import normalise_lines
from mmtlab.training.progress import Progress
from mmtlab.utils.errors import InputError

ENGLISH = (("Two", "Three"), ("dogs", "cats", "boys", "girls"), ("run", "sleep", "wait"))
CHINESE = (("两个", "三个"), ("小狗", "小猫", "男孩", "女孩"), ("在奔跑", "在睡觉", "在等待"))
THAI = (("สอง", "สาม"), ("สุนัข", "แมว", "เด็กชาย", "เด็กหญิง"), ("วิ่ง", "นอน", "รอ"))
TURKISH = (("İki", "Üç"), ("köpek", "kedi", "oğlan", "kız"), ("koşuyor", "uyuyor", "bekliyor"))


def downgrade_bundle(bundle_directory):
    """Remove the manifest's field that 0.7.0 did not write."""
    record = json.loads((manifest_file := bundle_directory / "bundle.json").read_text())
    del record["script_aware"]
    manifest_file.write_text(json.dumps(record))


@pytest.fixture
def train_model(mmtlab, tmp_path):
    """Train on all combinations of the words but four, which are the validation split."""

    def train(pair, source_words, target_words, target_separator):
        sources = (" ".join(words) for words in product(*source_words))
        targets = (target_separator.join(words) for words in product(*target_words))
        splits = ["val" if index % 7 == 0 else "train" for index in range(24)]
        rows = map(",".join, zip(splits, sources, targets, strict=True))
        table, output_directory = tmp_path / "captions.csv", tmp_path / "out"
        table.write_text("\n".join([f"split,{pair.replace('-', ',')}", *rows]))
        options = "--variant text --preset demo --epochs 10 --set training.batch_size=4"
        mmtlab("train", options, "--pair", pair, "--data", table, "--out", output_directory)
        return output_directory

    return train


@pytest.mark.parametrize(
    ("language", "words", "tokeniser"), [("zh", CHINESE, "zh"), ("und", THAI, "char")]
)
def test_validation_bleu_uses_the_segmentation_of_score(
    train_model, mmtlab, language, words, tokeniser
):
    output_directory = train_model(f"en-{language}", ENGLISH, words, "")
    [entry] = read_results(output_directory)["systems"]
    files = [output_directory / entry[name] for name in ("hypotheses", "references")]
    scores = json.loads(
        mmtlab("score --json --lang", language, "--hyp", files[0], "--ref", files[1])
    )
    for name, score in scores.items():
        assert score == {"score": entry["scores"][name], "signature": entry["signatures"][name]}

    sources = files[1].with_name("source.txt").read_text().splitlines()
    greedy = Bundle.load(output_directory / "model").translate(sources, beam=1)
    expected = sacrebleu.corpus_bleu(
        greedy, [files[1].read_text().splitlines()], tokenize=tokeniser
    )
    [run_directory] = output_directory.glob("runs/*")
    best_bleu = max(epoch.bleu for epoch in Progress.read(run_directory).epochs)
    assert best_bleu == pytest.approx(expected.score)
    assert best_bleu > 10


def test_new_bundle_lowercases_turkish_and_an_older_one_keeps_its_preprocessing(train_model):
    bundle_directory = train_model("en-tr", ENGLISH, TURKISH, " ") / "model"
    bundle = Bundle.load(bundle_directory)
    assert bundle.translate(["Two dogs sleep"])[0].split()[0] == "iki"
    assert bundle.manifest.normalise_lines(["İki kız."], "tr") == ["iki kız ."]

    downgrade_bundle(bundle_directory)
    manifest = Bundle.load(bundle_directory).manifest
    assert manifest.normalise_lines(["İki kız."], "tr") == ["i \u0307 ki kız ."]
    assert manifest.normalise_lines(["می\u200cدود."], "fa") == ["می \u200c دود ."]


def test_phrase_based_system_needs_segmented_text():
    [target] = normalise_lines(["一只棕色的狗在海滩上奔跑。"], "zh")
    split = Split([Sentence("a dog runs .", target, "", 0)], 1)
    with pytest.raises(InputError, match="needs spaces between words"):
        PhraseCorpus.from_splits(Pair("en", "zh"), split, split)


def test_probe_reads_a_corpus_with_the_preprocessing_of_an_older_bundle(train_model, tmp_path):
    bundle_directory = train_model("tr-en", TURKISH, ENGLISH, " ") / "model"
    downgrade_bundle(bundle_directory)
    profile = create_bundle_profile(Bundle.load(bundle_directory))
    text, _ = read_corpus_split(ProbeFiles(data=tmp_path / "captions.csv"), profile)
    assert text.sources[0] == "i \u0307 ki köpek koşuyor"
