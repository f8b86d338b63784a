"""The generic study types. Those that reproduce a paper are in `papers/`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from mmtlab.outputs.results import StudyResults
from mmtlab.reporting.content import ReportSection
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.data.conditions import InputCondition
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.scoring.ensembles import (
    FinalRuns,
    NeuralSystem,
    ValidationScorer,
    count_final_runs,
    create_greedy_ensembles,
    create_thesis_ensembles,
)
from mmtlab.training.run import RunSpec

EnsembleFactory = Callable[[FinalRuns, ValidationScorer], list[NeuralSystem]]
ConditionFactory = Callable[[StudySettings, StudyInputs], Mapping[str, InputCondition]]
type ResultsHook[T] = Callable[[StudyResults, StudyInputs], T]


@dataclass(frozen=True)
class StudyType:
    """The options and hooks by which a command customises the runner's stages."""

    # An output directory belongs to one command.
    command: str
    create_ensembles: EnsembleFactory = lambda *_: []
    # Train the additional text-only runs that each ensemble's control needs.
    has_ensemble_controls: bool = False
    # Compute verdicts, and train the wrong-image controls that they need.
    has_verdicts: bool = True
    # Read the settings `guidance.*`.
    has_guidance: bool = False
    # Read the settings `sizes` and `synthesis.*`.
    has_synthesis: bool = False
    # Log single models to MLflow, and copy the first to OUT/model.
    is_single_model: bool = False
    # Returns the perturbed inputs on which each system is also scored, by name.
    create_conditions: ConditionFactory = lambda *_: {}
    # Returns messages for the user, or raises InputError.
    check_run_spec: Callable[[RunSpec], list[str]] = lambda _: []
    select_inputs: Callable[[StudyInputs], StudyInputs] = lambda inputs: inputs
    complete_results: ResultsHook[StudyResults] = lambda results, _: results
    create_report_sections: ResultsHook[list[ReportSection]] = lambda *_: []
    # Added to each MLflow run.
    tags: Mapping[str, str] = field(default_factory=dict)

    def count_final_runs(self, settings: StudySettings) -> dict[str, int]:
        return count_final_runs(settings.variants, settings.seeds, self.has_ensemble_controls)


def _create_sweep_ensembles(
    finals: FinalRuns, validation_scorer: ValidationScorer
) -> list[NeuralSystem]:
    return [*create_thesis_ensembles(finals), *create_greedy_ensembles(finals, validation_scorer)]


def _create_full_ensemble(finals: FinalRuns, _: ValidationScorer) -> list[NeuralSystem]:
    return [NeuralSystem("ensemble", tuple(run for runs in finals.values() for run in runs))]


SWEEP = StudyType("sweep", _create_sweep_ensembles, has_ensemble_controls=True, has_guidance=True)
TRAIN = StudyType("train", has_verdicts=False, is_single_model=True)
RETRAIN = StudyType("retrain", _create_full_ensemble, has_verdicts=False)
