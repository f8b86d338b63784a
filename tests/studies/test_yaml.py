import time

import pytest

from mmtlab.studies.config.loader import build_settings, parse_assignment
from mmtlab.studies.config.yaml_loader import parse_yaml
from mmtlab.utils.errors import InputError

ALIAS_LEVELS = (f"&a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 10))
MERGE_LEVELS = (f"&a{level} {{<<: [*a{level - 1}, *a{level - 1}]}}" for level in range(1, 14))
CHAIN_LEVELS = (f"&a{level} [*a{level - 1}]" for level in range(1, 2000))


@pytest.fixture(params=["--config", "--set"])
def load_settings(request, tmp_path):
    def load(name, value):
        if request.param == "--set":
            return build_settings(dict([parse_assignment(f"{name}={value}")]))
        (tmp_path / "config.yaml").write_text(f"{name}: {value}")
        return build_settings({}, tmp_path / "config.yaml")

    return load


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (f"[&a0 [x], {', '.join(ALIAS_LEVELS)}]", "limit of 1,000,000 characters"),
        (f"[&a0 {{k: {'v' * 200}}}, {', '.join(MERGE_LEVELS)}]", "limit of 1,000,000 characters"),
        ("x" * 1_000_001, "limit of 1,000,000 characters"),
        ("[" * 1000 + "]" * 1000, "limit of 32 levels"),
        (f"[&a0 [x], {', '.join(CHAIN_LEVELS)}]", "limit of 32 levels"),
        ("&a [*a]", "limit of 32 levels"),
        ("&a {k: *a}", "limit of 32 levels"),
        ("9" * 5000, "not a valid int"),
        ("!!timestamp 2026-13-45", "not a valid timestamp"),
        ("!!timestamp x", "not a valid timestamp"),
        ("!!bool maybe", "not a valid bool"),
        ("!!map x", "not valid YAML"),
        ("1:30", "trials cannot be '1:30'"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_yaml_is_rejected_quickly(load_settings, value, message):
    start_time = time.process_time()
    with pytest.raises(InputError, match=message) as raised:
        load_settings("trials", value)
    assert time.process_time() - start_time < 2
    assert len(str(raised.value)) < 400


def test_leading_zero_is_not_octal(load_settings):
    assert load_settings("training", "{epochs: 010}").training.epochs == 10
    assert load_settings("training.epochs", "009").training.epochs == 9
    assert load_settings("space", "{model.hidden: [064, 128]}").spaces["text"]["model.hidden"] == (
        64,
        128,
    )


@pytest.mark.parametrize("name", ["2026-13-45", "2026-01-05", "007", "no", "12:30"])
def test_ambiguous_scalar_names_a_directory(load_settings, name):
    assert load_settings("out", name).out.name == name


def test_boolean_setting_accepts_yes_and_no(load_settings):
    assert load_settings("model.tied_output", "no").model.tied_output is False
    assert load_settings("model.tied_output", "Yes").model.tied_output is True


def test_aliases_and_merge_keys_are_expanded():
    assert parse_yaml("a: &x {b: [1, 2.5, true, null]}\nc: {<<: *x, d: 0}", "text") == {
        "a": {"b": [1, 2.5, True, None]},
        "c": {"b": [1, 2.5, True, None], "d": 0},
    }
