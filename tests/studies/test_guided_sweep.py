from statistics import fmean

import pytest
import sacrebleu

from helpers import TINY_ARGUMENTS, read_mlflow_runs
from image_text_scorers import save_tiny_scorer
from mmtlab import load_results, load_system
from mmtlab.api.studies import load_settings
from mmtlab.storage import read_record
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.systems import resolve_systems
from mmtlab.systems.settings import SystemOptions

GUIDED, CONTROL = "text+guidance", "text+guidance-wrong-images"


@pytest.mark.slow
def test_sweep_guides_its_baseline_with_a_weight_from_validation(mmtlab, corpus, tmp_path):
    scorer, output_directory = save_tiny_scorer(tmp_path / "scorer"), tmp_path / "out"
    arguments = ["sweep --data", corpus, *TINY_ARGUMENTS, "--variants text --trials 0 --seeds 3"]
    arguments += ["--epochs 3 --guidance", scorer, "--out", output_directory]
    mmtlab(*arguments)
    results = load_results(output_directory)

    def select_entries(name, split):
        return [x for x in results.systems if (x.name, x.split) == (name, split)]

    def read_lines(relative_path):
        return (output_directory / relative_path).read_text().splitlines()

    def compute_validation_bleu(key, weight):
        scores = []
        for entry in select_entries("text", "val"):
            [file] = (output_directory / entry.hypotheses).parent.glob("guidance-*.json")
            rows = [row if weight else row[:1] for row in read_record(file)[key]]
            lines = [max(row, key=lambda x: x[1] + weight * x[2])[0] for row in rows]
            references = [read_lines(entry.references)]
            scores.append(sacrebleu.corpus_bleu(lines, references, tokenize="none").score)
        return fmean(scores)

    for name, key in ((GUIDED, "true"), (CONTROL, "wrong")):
        expected = max((0, 0.5, 1, 2, 4), key=lambda weight: compute_validation_bleu(key, weight))
        assert [x.guidance_weight for x in select_entries(name, "test")] == [expected] * 3
    [verdict] = results.verdicts
    assert verdict.variant == GUIDED
    assert "its control, guided by wrong images" in " ".join(verdict.reasons)
    assert not verdict.helped  # the scorer is random
    assert GUIDED in (output_directory / "report.html").read_text()
    assert f"{GUIDED}-seed2" in [x.info.run_name for x in read_mlflow_runs(output_directory)[1]]
    assert results.settings["guidance.model"] == "scorer"
    assert {x.name for x in resolve_systems(str(output_directory), SystemOptions())} == {"text"}

    # With a fixed weight, nothing is searched again, and `translate` gives the same translations.
    files = sorted(output_directory.glob("translations/*/guidance-*.json"))
    times = [file.stat().st_mtime_ns for file in files]
    mmtlab(*arguments, "--guidance-weight 20")
    assert [file.stat().st_mtime_ns for file in files] == times
    results, inputs = (
        load_results(output_directory),
        read_inputs(load_settings(overrides={"data": corpus})),
    )
    sentences = inputs.corpus.splits["test"].sentences
    system = load_system(
        output_directory / "models/text-seed1", guidance=scorer, guidance_weight=20
    )
    translations = system.translate(
        [x.source for x in sentences], [inputs.images[x.image].path for x in sentences]
    )
    guided, control, baseline = (
        read_lines(select_entries(name, "test")[0].hypotheses) for name in (GUIDED, CONTROL, "text")
    )
    assert guided == translations
    assert baseline != guided != control


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--guidance absent --variants img_d", "Add it to --variants"),
        ("--guidance-weight 1", "needs --guidance"),
    ],
)
def test_invalid_guidance_is_refused_in_the_plan(mmtlab, corpus, arguments, message):
    assert message in mmtlab("sweep --dry-run --data", corpus, arguments, status=2)
