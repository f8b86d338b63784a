import pytest

from helpers import ALL_MODELS, FULL_STUDY_TIMEOUT_SECONDS, run_mmtlab
from mmtlab.studies.scoring.loss_term import LossTermResult
from mmtlab.studies.selftest import SelftestResult


def test_gain_with_shuffled_images_fails():
    assert "keeps its gain" in SelftestResult("spurious", "GRU", 55, 80, 75).failure_reason
    assert not SelftestResult("multimodal", "GRU", 55, 80, 57).failure_reason


def test_training_only_variant_needs_no_gain_but_must_still_translate():
    loss_term = LossTermResult(1.0, 2.0, 0.001, trains_translator=True)
    assert not SelftestResult("a", "GRU", 55, 52, 52, loss_term=loss_term).failure_reason
    assert "loses more" in SelftestResult("a", "GRU", 55, 9, 9, loss_term=loss_term).failure_reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--variants hierattn --architectures lstm transformer", "hierattn has no LSTM form"),
        ("--variants zerommt --architectures gru", "zerommt has no GRU form"),
        ("--variants TEXT", "text reads no image"),
        ("--architectures cnn", "Unknown architecture"),
        ("--set data=elsewhere", "selftest sets data itself"),
    ],
)
def test_invalid_options_exit_with_status_2(mmtlab, options, message):
    assert message in mmtlab("selftest", options, status=2)


@pytest.mark.slow
def test_every_variant_passes_in_every_compatible_architecture():
    model_count = sum(not name.startswith(("text", "explicit")) for name in ALL_MODELS)
    model_count += 3 + 1  # imagination and zerommt
    output = run_mmtlab("selftest", timeout=FULL_STUDY_TIMEOUT_SECONDS).stdout
    assert f"{model_count} of {model_count} see." in output


@pytest.mark.slow
def test_explicit_variant_passes(parser):
    assert "3 of 3 see." in run_mmtlab("selftest --variants explicit").stdout
