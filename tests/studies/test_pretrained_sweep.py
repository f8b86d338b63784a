"""Studies with the architecture `pretrained`: settings, refusals, and a whole sweep."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from mmtlab import Bundle, load_results
from mmtlab.corpus.parallel import Pair
from mmtlab.models.base_model import resolve_base_model
from mmtlab.models.weights import read_weights
from mmtlab.studies.config.loader import build_settings
from mmtlab.training import memory
from mmtlab.utils.errors import InputError
from tiny_translators import save_tiny_translator

ZEROMMT = {"preset": "pretrained", "variants": "zerommt"}

pytest.importorskip("peft")


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return save_tiny_translator("t5", tmp_path_factory.mktemp("base"), max_new_tokens=8)


def test_naming_a_model_selects_the_preset_and_cased_text():
    settings = build_settings({"model.pretrained": "owner/name"})
    assert (settings.preset, settings.case) == ("pretrained", "keep")
    assert settings.variants == ("text", "img_2w", "gated")
    assert build_settings({"preset": "pretrained", "case": "lower"}).case == "lower"
    full = build_settings({"preset": "pretrained", "model.tuning": "full"})
    assert full.spaces["text"]["training.learning_rate"].high < settings.training.learning_rate


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.architecture": "pretrained"}, "require each other"),
        ({"preset": "cpu", "model.pretrained": "owner/name"}, "require each other"),
        ({"model.tuning": "lora"}, "model.tuning needs model.architecture=pretrained"),
        ({"preset": "pretrained", "subwords.size": 500}, "subwords.size does not apply"),
        ({"preset": "pretrained", "variants": "img_d"}, "img_d has no pretrained form"),
        (ZEROMMT | {"model.fusion.mask_rate": 25}, "mask_rate cannot be 25: .* equal to 1"),
        (ZEROMMT | {"model.fusion.kl_weight": -1.0}, "kl_weight cannot be -1.0: .* equal to 0"),
    ],
)
def test_inconsistent_settings_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        build_settings(overrides)


@pytest.mark.parametrize("flag", ["", "--dry-run"])
def test_an_unsuitable_model_is_refused_before_training(mmtlab, corpus, tmp_path, flag):
    def edit_config(name, **values):
        file = Path(name, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | values))

    def get_error_message():
        options = ["--data", corpus, "--out", tmp_path / "out", flag]
        return mmtlab("train --variant text", *options, f"--set model.pretrained={name}", status=2)

    name = save_tiny_translator("t5", tmp_path / "base")
    (table := tmp_path / "hindi.tsv").write_text(
        "split\ten\tde\ntrain\tA cat\tबिल्ली\nval\tA dog\tएक कुत्ता\n"
    )
    options = f"--data {table} --pair en-de --out {tmp_path / 'out'} --set model.pretrained={name}"
    error_message = mmtlab("train --variant text", options, flag, status=2)
    assert "cannot encode the de text of val: 50% of its tokens" in error_message
    edit_config(name, max_position_embeddings=8)
    assert "In the split val, the row that begins" in get_error_message()
    edit_config(name, vocab_size=10**12)  # 64 TB of embeddings, which must not be allocated
    assert "needs at least 64000.0 GB per worker" in get_error_message()
    edit_config(name, task_specific_params={"translation_en_to_fr": {"prefix": "to French: "}})
    assert "lists no task for en-de, only en-fr" in get_error_message()
    edit_config(name, is_encoder_decoder=False)
    assert "is not an encoder-decoder" in get_error_message()
    assert not (tmp_path / "out" / "runs").exists()


def test_concurrent_runs_that_exceed_the_memory_are_refused(base_model, monkeypatch):
    settings = build_settings({"model.pretrained": base_model})
    arguments = (resolve_base_model(settings.model, Pair("en", "de")), settings.model)
    # A worker needs a little over 4 bytes × 512 tokens × 4 layers × 16 × a width of 16 = 2 MiB.
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 7 << 20)
    memory.check_training_memory(*arguments, settings.training, 1, 3)
    with pytest.raises(InputError, match=r"Use --max-workers 3\."):
        memory.check_training_memory(*arguments, settings.training, 1, 4)


@pytest.mark.slow
def test_a_sweep_searches_ensembles_and_publishes_trained_weights(
    mmtlab, corpus, base_model, tmp_path, monkeypatch
):
    out = tmp_path / "sweep"
    options = f"--set model.pretrained={base_model} model.tuning=lora decoding.beam=2"
    options += " backbone.pooled=resnet18.a1_in1k:pooled training.batch_size=2048"
    mmtlab(
        "sweep --variants text gated --trials 2 --seeds 2", options, "--data", corpus, "--out", out
    )

    results = load_results(out)
    assert [verdict.variant for verdict in results.verdicts] == ["gated"]
    assert base_model not in (out / "results.json").read_text()
    directory = out / "models" / "text_greedy_ensemble"
    assert not (directory / "subwords.model").exists()
    names = read_weights(directory / "member-0.safetensors").keys() - {"image_mean", "image_scale"}
    assert names
    assert all(".lora_" in name for name in names)

    bundle, sources = Bundle.load(directory), ["A red Circle.", "Two squares"]
    translations = bundle.translate(sources)
    assert Bundle.load(directory, directory).translate(sources) == translations
    assert all(score < 0 for score in bundle.score(sources, ["Ein Kreis.", "Zwei"]))
    logged_models = [file.parent for file in out.rglob("MLmodel")]
    assert all("peft==" in (path / "requirements.txt").read_text() for path in logged_models)
    manifest = (directory / "bundle.json").read_text()
    logged = next(x for x in logged_models if next(x.rglob("bundle.json")).read_text() == manifest)
    script = (
        "import json, mlflow.pyfunc, pandas\n"
        f"model = mlflow.pyfunc.load_model({str(logged)!r})\n"
        f"print(json.dumps(list(model.predict(pandas.DataFrame({{'source': {sources!r}}})))))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == translations

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{out / 'mlflow.db'}")
    run_id = bundle.manifest.members[0].run
    plan = mmtlab("train --dry-run --from-run", run_id, "--out", tmp_path / "repeated")
    assert f"pretrained={base_model}, prefix=None, codes=None, tuning=lora" in plan
