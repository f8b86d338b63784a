import pytest

from mmtlab.cli import stamp_code_keys
from mmtlab.models.spec import ModelSettings
from mmtlab.storage import code_keys
from mmtlab.storage.code_keys import compute_code_key, compute_source_digest
from mmtlab.training.run import compute_training_code_key

SOURCE = b'''
import math

def scale(values, *, factor=0):
    """A docstring."""
    try:
        return [x * factor for x in values] or f"{values['key']!r:>{math.pi}}"
    except KeyError, TypeError:
        return None
'''


def test_record_matches_the_source():
    """If this fails, run `make code-keys`, which says what to do."""
    stamp_code_keys.main([])


def test_pattern_that_matches_no_file_raises(monkeypatch):
    monkeypatch.setitem(code_keys.SOURCE_PATTERNS, "subwords", ("text/*.py", "text/moved.py"))
    with pytest.raises(FileNotFoundError, match=r"'text/moved\.py' matches no file"):
        compute_code_key("subwords")


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        (b"A docstring.", b"Another docstring.", False),
        (b"return None", b"return (None)  # a comment", False),
        (b"\n", b"\r\n", False),
        (b"factor=0", b"factor=0.0", True),
        (b"factor=0", b"factor=False", True),
        (b"factor=0", b"factor", True),
        (b"x * factor", b"x + factor", True),
        (b"!r", b"", True),
        (b"return None", b"return", True),
    ],
)
def test_source_digest_depends_only_on_code(old, new, is_changed):
    edited_digest = compute_source_digest([SOURCE.replace(old, new)])
    assert (edited_digest != compute_source_digest([SOURCE])) is is_changed


def test_source_digest_is_independent_of_the_python_version():
    # Computed with Python 3.14 and with 3.15, whose syntax trees differ for an import.
    assert compute_source_digest([SOURCE]) == "f406f84ec4590107"


def test_stamping_keeps_or_changes_only_the_requested_keys(monkeypatch, tmp_path, request, capsys):
    monkeypatch.setattr(code_keys, "_RECORD_FILE", tmp_path / "code_keys.json")
    code_keys._RECORD_FILE.write_text("{}")
    code_keys._read_record.cache_clear()
    request.addfinalizer(code_keys._read_record.cache_clear)
    components = ("meteor", "subwords", "training")

    def compute_keys():
        return {component: compute_code_key(component) for component in components}

    stamp_code_keys.main(["all"])
    released_keys = compute_keys()
    for component in ("meteor", "subwords"):
        monkeypatch.setitem(code_keys.SOURCE_PATTERNS, component, ("utils/errors.py",))
    edited_keys = compute_keys()
    assert [edited_keys[x] != released_keys[x] for x in components] == [True, True, False]

    for arguments, message in ([], "stale for: meteor subwords\n"), (["training"], "not among"):
        with pytest.raises(SystemExit, match=r"[12]"):
            stamp_code_keys.main(arguments)
        assert message in capsys.readouterr().err
    stamp_code_keys.main(["meteor"])
    stamp_code_keys.main([])
    assert compute_keys() == released_keys | {"meteor": edited_keys["meteor"]}


def test_a_new_pretrained_key_retrains_only_that_architecture(monkeypatch):
    models = [ModelSettings(), ModelSettings(architecture="pretrained", pretrained="a/b")]
    before = [compute_training_code_key("text", model) for model in models]
    monkeypatch.setitem(code_keys._read_record()["pretrained"], "key", "0" * 16)
    gru_key, pretrained_key = (compute_training_code_key("text", model) for model in models)
    assert (gru_key == before[0], pretrained_key == before[1]) == (True, False)
