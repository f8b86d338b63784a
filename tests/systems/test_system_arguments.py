"""`SYSTEM` arguments: how they resolve, and how commands treat what a system returns."""

import json
import math
import shutil
from pathlib import Path

import pytest
import requests
from PIL import Image

from bundles import write_image_bundle
from helpers import run_mmtlab, start_service
from image_text_models import save_image_text_model
from mmtlab import InputError, load_system
from mmtlab.outputs.results import ComparisonEntry, StudyResults, SystemEntry
from mmtlab.storage import write_record
from mmtlab.studies.systems import resolve_system, resolve_systems
from mmtlab.systems.settings import SystemOptions

pytestmark = pytest.mark.usefixtures("isolated_plugins")

EXAMPLE = Path(__file__).parents[2] / "examples/glossary_system.py:GlossarySystem"
OPTIONS = SystemOptions()
# By name and seed: BLEU on the validation split, and on the test split.
STUDY_SCORES = {
    ("text", 1): (20, 90),
    ("img_d", 1): (21, 80),
    ("img_d", 2): (23, 10),
    ("img_d-wrong-images", 1): (30, 10),
    ("ensemble", None): (24, 10),
    ("text_ensemble", None): (22, 10),
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A study's directory, in which every system is the same untrained bundle."""
    root = tmp_path_factory.mktemp("studies")
    bundle, directory, entries = write_image_bundle(root), root / "first", []
    fields = {"signatures": {}, "hypotheses": "", "references": "", "run": ""}
    fields |= {"members": [], "member_names": []}
    for (name, seed), scores in STUDY_SCORES.items():
        entries += [
            SystemEntry(name=name, seed=seed, split=split, scores={"bleu": bleu}, **fields)
            for split, bleu in zip(("val", "test"), scores, strict=True)
        ]
        shutil.copytree(bundle, directory / "models" / entries[-1].bundle_name)
    comparison = ComparisonEntry(
        system="ensemble", control="text_ensemble", split="val", bleu_difference=0, p_value=1
    )
    results = StudyResults(systems=entries, comparisons=[comparison], failures=[])
    results.write(directory / "results.json")
    write_record(directory / "mmtlab.json", {"command": "sweep"})
    return directory


@pytest.fixture
def input_options(tmp_path):
    """One ambiguous sentence with a blue and with a red image, and a blank line between."""
    for colour in ("blue", "red"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
    (tmp_path / "sources").write_text("A man at the bank.\n\nA man at the bank.\n")
    (tmp_path / "names").write_text("blue.png\n\nred.png\n")
    return [
        "--input",
        tmp_path / "sources",
        "--image-list",
        tmp_path / "names",
        "--images",
        tmp_path,
    ]


def write_class(directory, translation="list(sources)", score="[0] * len(sources)", members=""):
    (directory / "mine.py").write_text(
        "class Mine:\n"
        f"    def translate(self, sources, images): return {translation}\n"
        f"    def score(self, sources, targets, images): return {score}\n"
        f"    {members}\n"
    )
    return directory / "mine.py:Mine"


def test_a_study_gives_every_system_with_its_baseline_and_control(study):
    systems = resolve_systems([str(EXAMPLE), str(study)], OPTIONS)
    assert [(x.name, x.seed, x.baseline, x.control, x.is_control) for x in systems] == [
        ("GlossarySystem", None, None, None, False),
        ("text", 1, None, None, False),
        ("img_d", 1, "text", "img_d-wrong-images", False),
        ("img_d", 2, "text", "img_d-wrong-images", False),
        ("img_d-wrong-images", 1, None, None, True),
        ("ensemble", None, "text_ensemble", None, False),
        ("text_ensemble", None, None, None, False),
    ]
    selection = [str(study / "models" / name) for name in ("img_d", "text-seed1", "img_d-seed1")]
    assert [(x.label, x.baseline, x.control) for x in resolve_systems(selection, OPTIONS)] == [
        ("img_d-seed1", "text", None),
        ("img_d-seed2", "text", None),
        ("text-seed1", None, None),
    ]


def test_names_that_two_studies_share_get_their_directory(study, tmp_path):
    second = shutil.copytree(study, tmp_path / "second")
    systems = resolve_systems([str(study), str(second)], OPTIONS)
    assert len({system.label for system in systems}) == 2 * len(STUDY_SCORES)
    assert (systems[1].name, systems[1].baseline) == ("first/img_d", "first/text")
    assert (systems[-2].name, systems[-2].baseline) == ("second/ensemble", "second/text_ensemble")


@pytest.mark.parametrize(
    ("path", "expected"),
    [("", "ensemble"), ("models/img_d", "img_d-seed2"), ("models/text-seed1", "text-seed1")],
)
def test_one_system_is_selected_by_validation_bleu_and_is_no_control(study, path, expected):
    system = resolve_system(str(study / path), OPTIONS)
    assert system.stored_model.directories == (study / "models" / expected,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{study}/models/img_x", "Did you mean 'img_d'"),
        ("{study} --pair en-fr", "translates en-de"),
        ("{study} {example}", "Only bundles form an ensemble"),
        ("{study} --beam 0", "beam cannot be 0"),
        ("{example}x", "It has: GlossarySystem"),
        ("{example} --pair de-en", "translates en-de"),
        ("{example} --n-best 2", "--n-best does not apply"),
        ("missing.py:Mine", "missing.py is not a file"),
        ("missing.py", "names no class"),
        ("hf:", "names no model"),
        ("google-t5/t5-small", "hf:NAME"),
    ],
)
def test_an_invalid_system_is_refused(study, input_options, mmtlab, arguments, message):
    arguments = arguments.format(study=study, example=EXAMPLE)
    assert message in mmtlab("translate", arguments, *input_options, status=2)


def test_the_example_class_translates_scores_and_is_probed(input_options, tmp_path, mmtlab):
    expected = "ein Mann an der Böschung.\n\nein Mann an der Bank.\n"
    assert mmtlab("translate", EXAMPLE, *input_options) == expected
    (targets := tmp_path / "targets").write_text("der Bank.\n\nder Bank.\n")
    scores = mmtlab("translate", EXAMPLE, *input_options, "--score", targets).splitlines()
    assert [score and float(score) for score in scores] == [-0.5, "", 0]
    files = {"src.en": "bank\nbank", "img.order": "blue.png\nred.png"}
    files |= {"correct.de": "Böschung\nBank", "incorrect.de": "Bank\nBöschung"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    output = mmtlab("probe", EXAMPLE, "--json --contrastive", tmp_path, "--images", tmp_path)
    assert json.loads(output)["contrastive"] == {"accuracy": 100, "rows": 2}


def test_a_class_gets_raw_text_and_its_options_but_no_blank_source(tmp_path):
    constructor = "def __init__(self, pair, beam=7): self.tag = f'{pair} {beam}'"
    translation = "(f'{self.tag} {len(sources)}\\n{x}' for x in sources)"
    system = load_system(write_class(tmp_path, translation, members=constructor), pair="en-fr")
    assert system.translate(["It's RAW.", " ", None]) == ["en-fr 7 1 It's RAW.", "", ""]
    assert system.score(["a", ""], ["b", "c"]) == pytest.approx([0, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("method", "expression", "message"),
    [
        ("translate", "sources[1:]", "returned 1 translations for 2 sources"),
        ("translate", "['x', None]", "returned None for the source 'b'"),
        ("translate", "'xy'", "returned a str"),
        ("translate", "None", "returned a NoneType"),
        ("translate", "1 / 0", r"mine.py, line 2: ZeroDivisionError"),
        ("score", "[0, 0, 0]", "returned 3 scores for 2 sources"),
        ("score", "[float('nan'), 0]", "returned NaN for the source 'a'"),
        ("score", "[0, float('-inf')]", "returned -inf for the source 'b'"),
        ("score", "[0, '1']", "returned '1' for the source 'b'"),
    ],
)
def test_an_invalid_output_is_refused_with_its_cause(tmp_path, method, expression, message):
    system = load_system(write_class(tmp_path, expression, expression))
    with pytest.raises(InputError, match=message):
        getattr(system, method)(*[["a", "b"]] * (1 + (method == "score")))


def test_the_key_of_a_class_covers_its_source_imports_files_and_options(tmp_path):
    (helper := tmp_path / "helper.py").write_text("VALUE = 1")
    (weights := tmp_path / "weights").write_text("1")
    members = (
        f"import helper; input_files = [{str(weights)!r}]\n    def __init__(self, beam=1): pass"
    )

    def compute_key(translation="sources", **options):
        argument = write_class(tmp_path, translation, members=members)
        return resolve_system(str(argument), SystemOptions.parse(**options)).spec.key

    keys = [
        compute_key(),
        compute_key("sources[:]"),
        compute_key(beam=2),
        compute_key(pair="en-fr"),
    ]
    assert compute_key("sources  # a comment") == keys[0]
    for file in (helper, weights):
        file.write_text("VALUE = 2")
        keys.append(compute_key())
    assert len(set(keys)) == len(keys)


def test_an_image_text_model_translates_by_its_hf_name(input_options, tmp_path, mmtlab):
    pytest.importorskip("transformers")
    argument = f"hf:{save_image_text_model(tmp_path / 'model', 'idefics3')}"
    options = {"pair": "en-fr", "prompt": "{target_language}:{source}"}
    expected = load_system(argument, **options).translate(
        ["A man at the bank."] * 2, [tmp_path / "blue.png", Image.new("RGB", (8, 8), "red")]
    )
    assert expected[0] != expected[1]
    flags = [f"--{name} {value}" for name, value in options.items()]
    output = mmtlab("translate", argument, *flags, *input_options)
    assert output.splitlines() == [expected[0], "", expected[1]]


@pytest.mark.slow
@pytest.mark.usefixtures("input_options")
def test_a_class_is_served(tmp_path):
    with start_service("serve", EXAMPLE) as url:

        def post_translation(**files):
            response = requests.post(
                f"{url}/translate", {"source": "bank"}, files=files, timeout=60
            )
            return response.status_code, response.json()

        assert post_translation() == (200, {"translation": "Bank", "model": "GlossarySystem"})
        blue_image = (tmp_path / "blue.png").read_bytes()
        assert post_translation(image=blue_image)[1]["translation"] == "Böschung"
        assert post_translation(image=b"text")[0] == 400


@pytest.mark.slow
@pytest.mark.usefixtures("ray_executor")
def test_a_class_reaches_ray_workers_without_its_files(tmp_path):
    (tmp_path / "helper.py").write_text("SUFFIX = 'translated'")
    # The driver deletes the files while it executes them, before any worker starts.
    members = (
        "import helper; reads_images = False\n"
        "import pathlib\n"
        "for name in ('mine.py', 'helper.py'): "
        "pathlib.Path(__file__).with_name(name).unlink(missing_ok=True)"
    )
    translation = "[f'{x} {self.helper.SUFFIX}' for x in sources]"
    argument = write_class(tmp_path, translation, members=members)
    (table := tmp_path / "captions.tsv").write_text("de\timage\nEin Hund.\ta.png\n")
    output = tmp_path / "synthetic.tsv"
    run_mmtlab("synthesise --data", table, "--translator", argument, "--out", output)
    assert "Ein Hund. translated" in output.read_text()
