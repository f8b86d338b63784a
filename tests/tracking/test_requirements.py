"""The requirements of a logged model."""

import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import grimp
from packaging.utils import canonicalize_name

from mmtlab.decoding.manifest import StoredBundle
from mmtlab.models.spec import BaseModelSpec, ModelSettings
from mmtlab.tracking.models import list_requirements, pin_requirement
from mmtlab.vision.alignment import AlignmentSpec
from mmtlab.vision.feature_spec import FeatureSpec

STORED_BUNDLE = Path(__file__).parents[1] / "stored" / "format-1" / "model"


def list_member_requirements(**member_fields):
    manifest = StoredBundle.read_directory(STORED_BUNDLE).manifest
    member = replace(manifest.members[0], **member_fields)
    return set(list_requirements(replace(manifest, members=(member,))))


def list_pretrained_requirements(tuning):
    [member, *_] = StoredBundle.read_directory(STORED_BUNDLE).manifest.members
    settings = ModelSettings(architecture="pretrained", pretrained="a/b", tuning=tuning)
    base_model = BaseModelSpec("a/b", "0", "0", "", ())
    return list_member_requirements(
        blueprint=replace(member.blueprint, settings=settings, base_model=base_model)
    )


def test_optional_libraries_are_required_only_by_models_that_import_them():
    common = list_member_requirements()
    hub_recipe = FeatureSpec("google/siglip", "pooled", "pretrained", "0", "its own", "float32")
    assert "indic-nlp-library" in common
    assert list_member_requirements(recipe=hub_recipe) - common == {"transformers"}
    explicit = list_member_requirements(alignment=AlignmentSpec("a/b", "0", 0.7))
    assert explicit - common == {"spacy", "transformers"}
    assert list_pretrained_requirements("adapters") - common == {"transformers"}
    assert list_pretrained_requirements("lora") - common == {"peft", "transformers"}


def test_requirements_cover_every_import_reachable_from_the_loader():
    graph = grimp.build_graph("mmtlab", include_external_packages=True, cache_dir=None)
    modules = graph.find_upstream_modules("mmtlab.tracking.pyfunc")
    modules |= graph.find_upstream_modules("mmtlab.models", as_package=True)  # imported by name
    packages = modules - sys.stdlib_module_names - {m for m in modules if m.startswith("mmtlab")}
    providers = metadata.packages_distributions() | {"botocore": ["boto3"]}
    requirements = list_member_requirements(alignment=AlignmentSpec("a/b", "0", 0.7))
    requirements |= list_pretrained_requirements("lora")
    assert {"indicnlp", "peft", "spacy", "transformers"} <= packages
    missing = [p for p in packages if not requirements & set(map(canonicalize_name, providers[p]))]
    assert missing == []


def test_only_installed_requirements_are_pinned():
    assert pin_requirement("grimp") == f"grimp=={grimp.__version__}"
    assert pin_requirement("not-installed-anywhere") == "not-installed-anywhere"
