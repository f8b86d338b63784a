"""The promotion margin is measured from the best champion so far."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmtlab.retraining.history import Outcome
from mmtlab.retraining.retrain import _decide_promotion
from mmtlab.tracking.registry import CHAMPION_ALIAS, ModelVersion

MARGIN = 0.5


class InMemoryRegistry:
    """A registry in which each version's bundle is its BLEU on the gate."""

    name = "model"

    def __init__(self):
        self.versions, self.champion = {}, None

    def register_version(self, bleu):
        number = len(self.versions) + 1
        return self.versions.setdefault(number, ModelVersion(number, bleu, {}))

    def find_version(self, number_or_alias):
        return (
            self.champion
            if number_or_alias == CHAMPION_ALIAS
            else self.versions.get(number_or_alias)
        )

    def set_version_tags(self, version, tags):
        version.tags.update({name: str(value) for name, value in tags.items()})

    def set_champion_alias(self, version):
        self.champion = version

    def download_bundle(self, version):
        return version.source

    def submit_candidate(self, bleu):
        return _decide_promotion(
            self, bleu, SimpleNamespace(split="test"), dict, MARGIN, "key", "id"
        )


def test_losses_within_the_margin_do_not_accumulate():
    registry = InMemoryRegistry()
    events = [registry.submit_candidate(bleu) for bleu in (30, 29.6, 29.2)]
    assert [event.champion for event in events] == [1, 2, 2]
    assert events[-1].message == (
        "Version 3 of model was refused: 29.20 BLEU on the gate, against 29.60 for version 2 and "
        "30.00 for version 1, the best champion so far, and the margin is 0.5."
    )


@given(st.lists(st.integers(0, 16).map(lambda step: 30 + step / 8), max_size=12))
def test_a_candidate_is_promoted_if_it_is_within_the_margin_of_every_champion(scores):
    registry, champion_scores = InMemoryRegistry(), []
    for bleu in scores:
        expected = all(bleu >= earlier - MARGIN for earlier in champion_scores)
        assert (registry.submit_candidate(bleu).outcome is Outcome.PROMOTED) == expected
        champion_scores += [bleu] * expected


def test_a_version_that_was_rolled_back_does_not_set_the_threshold():
    registry = InMemoryRegistry()
    for bleu in (30, 29.75, 40):
        registry.submit_candidate(bleu)
    registry.set_champion_alias(registry.find_version(2))
    assert [registry.submit_candidate(bleu).champion for bleu in (29.25, 29.5)] == [2, 5]


@pytest.mark.parametrize("is_cyclic", [False, True])
def test_the_promotions_of_version_0_7_0_count(is_cyclic):
    registry = InMemoryRegistry()
    for bleu in (29.75, 30, 29.6, 29.2):
        version = registry.register_version(bleu)
        registry.set_version_tags(version, {"gate_bleu.candidate": bleu})
        if previous := registry.champion:
            tags = {"mmtlab.replaced": previous.number, "gate_bleu.champion": previous.source}
            registry.set_version_tags(version, tags)
        registry.set_champion_alias(version)
    if is_cyclic:  # version 1 was promoted a second time, and version 4 then restored
        registry.set_version_tags(
            registry.find_version(1), {"mmtlab.replaced": 4, "gate_bleu.champion": 29.2}
        )
    assert [registry.submit_candidate(bleu).champion for bleu in (29.4, 29.55)] == [4, 6]
