import subprocess
import sys

import pandas as pd
import pytest
import sacrebleu

from mmtlab import InputError, compare_systems, score_translations

REFERENCES = [f"Der Hund {row} rennt über die grüne Wiese." for row in range(12)]
HYPOTHESES = [
    line.replace("grüne", "Grüne" if row % 2 else "rote") for row, line in enumerate(REFERENCES)
]
TRUNCATED = [line.rsplit(" ", 1 + row % 3)[0] for row, line in enumerate(REFERENCES)]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def test_lists_columns_and_files_get_sacrebleus_score(tmp_path):
    expected = sacrebleu.corpus_bleu(HYPOTHESES, [REFERENCES]).score
    file = write_lines(tmp_path / "references", REFERENCES)
    column = pd.Series(REFERENCES, index=range(12, 0, -1))
    for references in (REFERENCES, [REFERENCES], column, file, str(file), [file]):
        scores = score_translations(HYPOTHESES, references, "de", metrics=["bleu"], case="keep")
        assert list(scores) == ["bleu"]
        assert scores["bleu"].score == pytest.approx(expected)


def test_the_default_is_lowercased_and_uses_every_reference_set():
    reference_sets = [REFERENCES, [line.replace("grüne", "rote") for line in REFERENCES]]
    scores = score_translations(HYPOTHESES, reference_sets, language="de")
    assert (scores["bleu"].score, scores["ter"].score) == pytest.approx((100, 0))
    assert "nrefs:2" in scores["bleu"].signature


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hypotheses": HYPOTHESES[:5]}, "hypotheses has 5, references has 12"),
        ({"hypotheses": [None, *HYPOTHESES[1:]]}, r"hypotheses\[0\] must be a string"),
        ({"hypotheses": [], "references": []}, "references is empty"),
        ({"hypotheses": "Ein Hund."}, "Cannot read"),
        ({"references": pd.DataFrame({"de": REFERENCES})}, "not DataFrame"),
        ({"case": "upper"}, "Unknown case"),
        ({"metrics": "rouge"}, "Unknown metric 'rouge'"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    valid_arguments = {"hypotheses": HYPOTHESES, "references": REFERENCES, "language": "de"}
    with pytest.raises(InputError, match=message):
        score_translations(**valid_arguments | arguments)


def test_a_comparison_in_memory_equals_that_of_files(tmp_path):
    image_names = [f"{row // 2}.jpg" for row in range(12)]
    systems = {"base": TRUNCATED, "new": [HYPOTHESES, REFERENCES]}
    results = compare_systems(systems, REFERENCES, "de", case="keep", image_names=image_names)
    base, new = results.systems
    expected = [sacrebleu.corpus_bleu(x, [REFERENCES]).score for x in (TRUNCATED, HYPOTHESES)]
    assert (new["control"], new["seeds"], base["seeds"], results.image_count) == ("base", 2, 1, 6)
    assert new["metrics"]["bleu"]["difference"] == pytest.approx(
        (expected[1] + 100) / 2 - expected[0]
    )

    files = {"base": TRUNCATED, "new1": HYPOTHESES, "new2": REFERENCES, "ref": REFERENCES}
    for name, lines in (files | {"images": image_names}).items():
        write_lines(tmp_path / name, lines)
    patterns = [f"{name}={tmp_path}/{name}*" for name in systems]
    assert results == compare_systems(
        patterns, tmp_path / "ref", "de", case="keep", image_names=tmp_path / "images"
    )


def test_a_warning_is_printed_only_after_logging_is_configured():
    program = (
        "import logging, sys, mmtlab\n"
        "score = lambda: mmtlab.score_translations(['a b .'], ['a b.'], 'de', case='keep')\n"
        "score(); print('configured', file=sys.stderr); logging.basicConfig(); score()"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout == ""
    assert process.stderr.startswith("configured\nWARNING:mmtlab.evaluation.outputs:hypotheses has")
