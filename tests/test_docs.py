"""The manual's commands and links."""

import re
import shlex
from pathlib import Path

import pytest

from mmtlab.cli.overrides import parse_overrides
from mmtlab.cli.parser import build_parser
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import list_pretraining_names
from mmtlab.text import english
from mmtlab.utils.errors import InputError
from mmtlab.utils.setting_tags import index_fields, is_setting_group

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            line = re.sub(r"\[.*?]| > \S+", "", line).replace("SUBSET", "--data DIR --images DIR")
            words = shlex.split(line, comments=True)
            if script := next((x for x in words if re.fullmatch(r"experiments/\w+\.py", x)), None):
                name = re.search(r'run_script\("(\w+)"', (ROOT / script).read_text())[1]
                yield [name, *words[words.index(script) + 1 :]]
            elif "mmtlab" in words and "…" not in words:
                yield words[words.index("mmtlab") + 1 :]


def build_command_settings(words):
    options = build_parser().parse_args(words)
    assert options.handler
    if "set" in options:
        options.set = [text for text in options.set if text != "training.SETTING=VALUE"]
        build_settings(parse_overrides(options))


@pytest.fixture
def repository_root(monkeypatch, isolated_plugins):
    """Resolve paths as the docs do, and validate settings without the English parser."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(english, "require_resource", lambda name: None)


@pytest.mark.parametrize(
    "words", [x for page in PAGES for x in extract_commands(page)], ids=" ".join
)
def test_command_has_valid_settings(words, repository_root):
    build_command_settings(words)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep --preset laptop", "Unknown preset"),
        ("sweep --variants text img_x", "Unknown variant"),
        ("train --variant text --set training.rate=0.1", "Unknown setting"),
        ("sweep --variants text --set model.fusion.gate_bias=1", "no model.fusion.gate_bias"),
        ("data check --missing-images skip", "missing_images cannot be"),
    ],
)
def test_command_check_detects_invalid_settings(command, message, repository_root):
    with pytest.raises(InputError, match=message):
        build_command_settings(command.split())


def test_example_config_is_valid(tmp_path):
    configs = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)
    assert configs
    for config in configs:
        (tmp_path / "study.yaml").write_text(config)
        build_settings({}, tmp_path / "study.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_inline_setting_names_exist(page):
    names = index_fields(StudySettings).keys()
    valid_names = names | {f"pretraining.{name}" for name in list_pretraining_names()}
    groups = "|".join(name for name in names if is_setting_group(StudySettings, name))
    documented = re.findall(rf"`(?:--set )?((?:{groups})\.\w+)[`=]", page.read_text())
    file_names = {name for name in documented if name.endswith((".py", ".json", ".model"))}
    placeholders = {name for name in documented if name.rpartition(".")[2].isupper()}
    options = {name for name in documented if name.startswith("model.fusion.")}
    assert {*documented} - file_names - placeholders - options <= valid_names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
