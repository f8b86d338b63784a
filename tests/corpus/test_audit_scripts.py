import json

import pytest


@pytest.fixture
def check_data(mmtlab, tmp_path):
    def check(sources, targets, language):
        splits = ["train"] * (len(sources) - 2) + ["val", "test"]
        rows = map(",".join, zip(splits, sources, targets, strict=True))
        (table := tmp_path / "captions.csv").write_text("\n".join([f"split,en,{language}", *rows]))
        return json.loads(mmtlab(f"data check --json --pair en-{language} --data", table))

    return check


@pytest.mark.parametrize(
    ("language", "word"), [("ja", "いぬ"), ("zh", "小狗"), ("zho", "小狗"), ("km", "ឆក")]
)
def test_unspaced_text_is_measured_in_characters(check_data, language, word):
    sources = ["the dog" + " runs" * length for length in range(1, 13)]
    targets = [word * length for length in range(1, 13)]
    result = check_data(sources, targets, language)
    train = result["splits"]["train"]
    assert (train["source_unit"], train["target_unit"]) == ("words", "characters")
    assert (train["source_lengths"]["most"], train["target_lengths"]["most"]) == (12, 20)
    assert result["doubts"] == []
    assert "seem swapped" in check_data(targets, sources, language)["doubts"][0]
    latin_targets = [f"xyz {index}" for index in range(12)]
    [warning, *_] = check_data(sources, latin_targets, language)["doubts"]
    assert f"most of the {language} is not in its usual script" in warning
