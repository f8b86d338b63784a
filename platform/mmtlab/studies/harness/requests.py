"""Plans the requests that one system must answer on one test set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from mmtlab.evaluation.wrong_images import SHUFFLE_COUNT
from mmtlab.studies.harness.test_sets import EvaluationSet
from mmtlab.systems.protocols import Image
from mmtlab.utils.settings import validated_dataclass

MAX_SHUFFLES = 100

type Answer = str | float  # a translation, or a mean log-probability per token


@validated_dataclass
class ShuffleSettings:
    shuffles: Annotated[int, Field(ge=0, le=MAX_SHUFFLES)] = SHUFFLE_COUNT  # 0: no wrong images
    seed: Annotated[int, Field(ge=0)] = 0


@dataclass(frozen=True)
class Request:
    """Translate `source`, or score `target`. Requests with equal content are equal."""

    source: str
    target: str | None = None
    image_key: str = ""  # empty for a system that reads no image
    image: Image | None = field(default=None, compare=False)


class Condition(NamedTuple):
    task: Literal["translate", "score_reference", "score_incorrect"]
    shuffle: int | None = None  # the index of a derangement; None: each row's own image


TRANSLATION, WRONG_IMAGE_TRANSLATION = Condition("translate"), Condition("translate", 0)

type RequestPlan = Mapping[Condition, Sequence[Request]]  # a request per row
type SystemOutputs = Mapping[Condition, Sequence[Any]]  # an `Answer` per row


@dataclass(frozen=True, kw_only=True)
class SystemTraits:
    """What planning and scoring need to know of one system and seed."""

    name: str
    description: str
    seed: int | None = None
    reads_images: bool = False
    can_score: bool = False
    is_tokenised: bool = False  # it reads and writes lowercased, tokenised text
    baseline: str | None = None  # its text-only counterpart
    control: str | None = None
    is_control: bool = False
    is_variant: bool = False  # a seed of a study's variant, which can be retrained

    @property
    def label(self) -> str:
        return self.name if self.seed is None else f"{self.name}-seed{self.seed}"


class SystemRun(NamedTuple):
    traits: SystemTraits
    outputs: Mapping[str, SystemOutputs]  # by test set


def plan_requests(
    traits: SystemTraits,
    test_set: EvaluationSet,
    image_keys: Sequence[str],
    settings: ShuffleSettings,
) -> RequestPlan:
    """`image_keys` identify each row's image, and are empty if the system gets none.

    Only the first derangement is translated, since search costs several times as much as scoring.
    """
    text = (traits.is_tokenised and test_set.tokenised_text) or test_set.text
    own_rows: Sequence[int] = range(len(test_set))
    derangements = []
    if has_images := traits.reads_images and any(image_keys):
        derangements = test_set.create_derangements(settings.shuffles, settings.seed)
    if has_images and traits.is_control:  # it was trained on wrong images
        own_rows, derangements = [*test_set.create_derangements(1, settings.seed), own_rows][0], []

    conditions = [TRANSLATION, *[WRONG_IMAGE_TRANSLATION] * bool(derangements)]
    needs_scores = text.incorrect_targets or (derangements and not test_set.edit_of)
    if traits.can_score and text.targets and needs_scores:
        shuffles = [None, *range(len(derangements))]
        conditions += [Condition("score_reference", shuffle) for shuffle in shuffles]
        if text.incorrect_targets:
            conditions += [Condition("score_incorrect", shuffle) for shuffle in shuffles[:2]]
    targets = {"score_reference": text.targets, "score_incorrect": text.incorrect_targets}

    def create_request(condition: Condition, row: int) -> Request:
        target = targets[condition.task][row] if condition.task in targets else None
        if not has_images:
            return Request(text.sources[row], target)
        image_row = (own_rows if condition.shuffle is None else derangements[condition.shuffle])[
            row
        ]
        image = test_set.images[image_row] if test_set.images else None
        return Request(text.sources[row], target, image_keys[image_row], image)

    return {x: [create_request(x, row) for row in range(len(test_set))] for x in conditions}


def list_distinct_requests(plans: Iterable[RequestPlan]) -> list[Request]:
    return list(dict.fromkeys(x for plan in plans for rows in plan.values() for x in rows))


def collect_outputs(plan: RequestPlan, answers: Mapping[Request, Answer]) -> SystemOutputs:
    return {condition: [answers[x] for x in requests] for condition, requests in plan.items()}
