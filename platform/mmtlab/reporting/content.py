"""The types of `report.json`: what a report shows besides the results' own file.

Field names are the stored keys. With both files, rendering needs no corpus, image or training run.
"""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mmtlab.storage import StoragePath, read_record, write_record
from mmtlab.training.progress import Progress
from mmtlab.utils.errors import InputError

_REMEDY = "Run that directory's command again."


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Table(_Record):
    title: str
    note: str = ""
    rows: list[list[str]]  # the header first
    label_column_count: int = 1  # the remaining columns are right-aligned


class Series(_Record):
    label: str
    points: list[tuple[float, float]]


class LineChart(_Record):
    title: str
    x_label: str
    series: list[Series]


class ReportSection(_Record):
    """A section that a study type supplies. Its `charts` share one legend."""

    title: str
    introduction: str = ""
    tables: list[Table] = []
    charts: list[LineChart] = []
    is_appendix: bool = False  # follows the score tables, and is not printed in the terminal


class LearningCurve(_Record):
    """The training loss and validation BLEU of one run, by epoch."""

    label: str
    is_final: bool
    loss: list[float]
    bleu: list[float]


class Example(_Record):
    """One sentence, with the hypothesis of each system by name."""

    index: int  # in the split as it was scored
    source: str
    references: list[str]
    hypotheses: dict[str, str]
    line_number: int | None = None  # in the corpus
    image_name: str = ""
    thumbnail: str | None = None  # base64 JPEG


class ContrastiveOutput(_Record):
    """One system's output for one row. An accuracy is 0, 50 for a tie, or 100."""

    translation: str | None
    contrastive_accuracy: float | None
    generation_accuracy: float | None


class ContrastiveRow(_Record):
    image_name: str
    thumbnail: str | None  # base64 JPEG
    correct_target: str
    outputs: dict[str, ContrastiveOutput]  # by system


class ContrastivePair(_Record):
    """An ambiguous source, with a row for each of its images."""

    source: str
    rows: list[ContrastiveRow]

    @property
    def has_changed_translation(self) -> bool:
        return any(
            output.translation != self.rows[0].outputs[name].translation
            for row in self.rows
            for name, output in row.outputs.items()
        )


class AttentionMap(_Record):
    """The image attention of one model for each word of one sentence."""

    variant: str
    side: str  # "source" or "target"
    image: str  # base64 JPEG
    masks: list[tuple[str, str]]  # each word, and its overlay as a base64 PNG


class Overview(_Record):
    """The heading of a report that summarises one study per language pair."""

    title: str
    subtitle: str = ""
    caveats: list[str] = []


class ReportContent(_Record):
    version: str | None = None  # of the mmtlab that published the results
    overview: Overview | None = None
    sections: list[ReportSection] = []
    curves: dict[str, list[LearningCurve]] = {}  # by variant
    attention_maps: list[AttentionMap] = []
    contrastive_pairs: list[ContrastivePair] = []
    example_split: str = ""
    examples: list[Example] = []
    links: dict[str, str] = {}  # MLflow URLs, by label

    @classmethod
    def read(cls, path: StoragePath) -> Self:
        """Read the file `path`. Raise InputError if it is damaged."""
        try:
            return cls.model_validate(read_record(path, _REMEDY))
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            raise InputError(
                f"{path} is damaged ({key}: {first_error['msg']}). {_REMEDY}"
            ) from None

    def write(self, path: StoragePath) -> None:
        write_record(path, self.model_dump())


def create_learning_curves(
    trials: Sequence[Progress], finals: Sequence[tuple[str, Progress]]
) -> list[LearningCurve]:
    """Create a curve for each of a variant's `trials` and of its labelled `finals`."""
    runs = [(f"trial {number}", progress) for number, progress in enumerate(trials, 1)]
    return [
        LearningCurve(
            label=label,
            is_final=index >= len(trials),
            loss=[epoch.loss for epoch in progress.epochs],
            bleu=[epoch.bleu for epoch in progress.epochs],
        )
        for index, (label, progress) in enumerate([*runs, *finals])
    ]
