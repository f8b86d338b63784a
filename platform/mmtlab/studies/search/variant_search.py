"""One variant's search and final runs, with the journal from which they resume."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from mmtlab.corpus.parallel import VALIDATION
from mmtlab.models.hook_checks import check_hook_outputs
from mmtlab.storage import compute_digest, is_absent, list_files, read_record, write_record
from mmtlab.studies.config.variant_settings import VariantSettings
from mmtlab.studies.data.conditions import UNMODIFIED, WRONG_IMAGES
from mmtlab.studies.data.preparation import PreparedStudy
from mmtlab.studies.search.pretraining import PretrainingRuns
from mmtlab.training.progress import Progress, RunState
from mmtlab.training.run import Run, RunSpec, compute_training_code_key
from mmtlab.utils.setting_tags import omit_added_defaults
from mmtlab.utils.settings import flatten_settings

_MAX_PRUNING_REFERENCES = 20  # earlier trials whose progress a trial reads for pruning
# How messages name the fields of a RunSpec.
_IDENTITY_DESCRIPTIONS = {
    "code": "source code",
    "subwords": "subwords",
    "train.text": "training text",
    "train.features": "training features",
    "train.order": "training features",
    "train.masked": "training text",
    "train.negatives": "training text",
    "validation.order": "validation features",
    "validation.text": "validation text",
    "validation.features": "validation features",
    "blueprint.source_vocabulary": "subwords",
    "blueprint.target_vocabulary": "subwords",
    "blueprint.image_shape": "training features",
    "blueprint.training_image_shape": "training features",
    "blueprint.blank_images": "missing_images",
    "blueprint.writes_unknown": "subwords",
    "start_from": "pretraining",
    "space": "search space",
}


@dataclass(frozen=True)
class Trial:
    params: dict[str, Any]
    run: Run
    informed_by: int  # the number of trials that must have ended before this one starts


class VariantSearch:
    def __init__(
        self,
        settings: VariantSettings,
        prepared: PreparedStudy,
        pretraining: PretrainingRuns,
        seeds: range,
    ) -> None:
        """Resume from the journal, if there is one. There is a final run for each of `seeds`."""
        self.settings, self._prepared, self.pretraining = settings, prepared, pretraining
        self.label, self.space, self.seeds = settings.spec.label, settings.space, seeds
        self.display_name = self.label
        self.budget = settings.trial_budget
        self.trials: list[Trial] = []
        self.is_search_finished = False
        self.best_trial: Trial | None = None
        self.final_runs: list[Run] = []
        self._code_digest = compute_training_code_key(
            settings.spec.name, settings.hyperparameters.model
        )
        self.base_spec = self._create_run_spec({}, seed=0)
        self._special_tokens = (
            self._prepared.create_run(self.base_spec).load_tokenizer().special_tokens
        )
        check_hook_outputs(self.base_spec.blueprint, self._special_tokens)
        keyed_values = omit_added_defaults(RunSpec, flatten_settings(self.base_spec))
        self._identity = {name: compute_digest(value) for name, value in keyed_values.items()}
        self._identity["space"] = compute_digest(self.space)
        self.key = compute_digest(self._identity)
        self._journal_path = (
            prepared.output_directory.searches_directory / f"{self.label}-{self.key}.json"
        )
        self.changed_inputs = self._find_changed_inputs()
        self._journal_entries = (
            [] if is_absent(self._journal_path) else read_record(self._journal_path)["trials"]
        )
        self._write_journal()
        for entry in self._journal_entries[: self.budget]:
            self._add_trial(**entry)

    def propose_trial(self, informed_by: int) -> None:
        """Add a trial sampled from the first `informed_by` results, or end an exhausted search."""
        defaults = flatten_settings(self.settings.hyperparameters)
        params: dict[str, Any] | None = {name: defaults[name] for name in self.space}
        if self.trials:
            # Imported lazily, since a finished sweep does not need Optuna.
            from mmtlab.studies.search.sampling import propose_params

            history = [
                (trial.params, trial.run.read_progress() if index < informed_by else Progress())
                for index, trial in enumerate(self.trials)
            ]
            params = propose_params(self.space, defaults, history)
        if params is None:
            self.budget = len(self.trials)
            return
        # Fusion options can change the shapes of the hooks' outputs.
        check_hook_outputs(self._create_run_spec(params, seed=0).blueprint, self._special_tokens)
        self._journal_entries.append({"params": params, "informed_by": informed_by})
        self._write_journal()
        self._add_trial(params, informed_by)

    def plan_final_runs(self) -> None:
        """Create a run per seed with the best trial's params, or none if no trial finished."""
        finished = [
            trial for trial in self.trials if trial.run.read_progress().state is RunState.FINISHED
        ]
        self.best_trial = max(
            finished, key=lambda trial: trial.run.read_progress().get_best_bleu(), default=None
        )
        if self.best_trial or not self.trials:
            params = self.best_trial.params if self.best_trial else {}
            self.final_runs = [self._create_run(params, seed=seed) for seed in self.seeds]
        for run in self.final_runs:
            run.reset_if_weights_invalid()
        self.is_search_finished = True

    def _add_trial(self, params: dict[str, Any], informed_by: int) -> None:
        rivals = tuple(
            trial.run.name for trial in self.trials[:informed_by][-_MAX_PRUNING_REFERENCES:]
        )
        self.trials.append(Trial(params, self._create_run(params, rivals=rivals), informed_by))

    def _create_run(
        self, params: dict[str, Any], seed: int = 0, rivals: tuple[str, ...] = ()
    ) -> Run:
        spec = replace(self._create_run_spec(params, seed), rivals=rivals)
        self.pretraining.require_run(spec.start_from)
        return self._prepared.create_run(spec)

    def _create_run_spec(self, params: dict[str, Any], seed: int) -> RunSpec:
        settings, prepared = self.settings.apply_params(params), self._prepared
        variant, source = settings.spec, settings.feature_source
        model, training = settings.hyperparameters.model, settings.hyperparameters.training
        condition = WRONG_IMAGES if variant.is_control else UNMODIFIED
        validation_source = None if variant.definition.training_only else source
        return RunSpec(
            blueprint=prepared.create_model_spec(variant.name, model, source),
            training=training,
            subwords=prepared.subwords_key,
            train=prepared.get_training_files(source, training, condition),
            validation=prepared.get_split_files(validation_source, VALIDATION, condition),
            precision=prepared.precision,
            workers=prepared.workers,
            code=self._code_digest,
            seed=seed,
            bleu_tokeniser=prepared.bleu_tokeniser,
            label="" if self.label == variant.name else self.label,
            start_from=self.pretraining.register_run(model, seed),
        )

    def _write_journal(self) -> None:
        write_record(
            self._journal_path, {"identity": self._identity, "trials": self._journal_entries}
        )

    def _find_changed_inputs(self) -> list[str]:
        """Describe how this search differs from the label's latest journal, if it is new."""
        pattern = f"{self.label}-{'?' * len(self.key)}.json"
        journals = [
            entry
            for entry in list_files(self._journal_path.parent)
            if fnmatchcase(entry.path.name, pattern)
        ]
        if not journals or self._journal_path in [entry.path for entry in journals]:
            return []
        previous = read_record(max(journals, key=lambda entry: entry.modified).path)["identity"]
        names = (
            name for name, value in self._identity.items() if previous.get(name, value) != value
        )
        descriptions = (
            _IDENTITY_DESCRIPTIONS.get(name, name.replace("blueprint.settings.", "model."))
            for name in names
        )
        return list(dict.fromkeys(descriptions))
