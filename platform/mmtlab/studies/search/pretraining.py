"""The text-only runs that a study's models start from. All variants share them."""

from dataclasses import replace

from mmtlab.corpus.parallel import VALIDATION
from mmtlab.models.fusion.registry import BASELINE, PRETRAINING
from mmtlab.models.spec import ModelSettings
from mmtlab.studies.config.variant_settings import Hyperparameters
from mmtlab.studies.data.preparation import PreparedStudy
from mmtlab.training.data import SplitFiles
from mmtlab.training.run import Run, RunSpec, compute_training_code_key
from mmtlab.utils.setting_tags import SettingTag, select_settings


class PretrainingRuns:
    def __init__(self, hyperparameters: Hyperparameters, prepared: PreparedStudy) -> None:
        self._hyperparameters, self._prepared = hyperparameters, prepared
        self._code_digest = compute_training_code_key(BASELINE, hyperparameters.model)
        self._registered_runs: dict[str, Run] = {}
        self.runs: dict[str, Run] = {}  # by name: those that a trial or a final run starts from

    def register_run(self, model: ModelSettings, seed: int) -> str | None:
        """Return the name of the run with `model`'s shape and `seed`, if the study pretrains."""
        hyperparameters, prepared = self._hyperparameters, self._prepared
        if prepared.pretraining_text_key is None:
            return None
        model = replace(hyperparameters.model, **select_settings(model, SettingTag.SHAPE))
        spec = RunSpec(
            blueprint=prepared.create_model_spec(BASELINE, model, None),
            training=hyperparameters.training,
            subwords=prepared.subwords_key,
            train=SplitFiles(prepared.pretraining_text_key, None),
            validation=prepared.get_split_files(None, VALIDATION),
            precision=prepared.precision,
            workers=prepared.workers,
            code=self._code_digest,
            seed=seed,
            bleu_tokeniser=prepared.bleu_tokeniser,
            label=PRETRAINING,
        )
        run = prepared.create_run(spec)
        return self._registered_runs.setdefault(run.name, run).name

    def require_run(self, name: str | None) -> None:
        """Add the registered run `name` to those that the schedule trains."""
        if name and name not in self.runs:
            run = self.runs[name] = self._registered_runs[name]
            run.reset_if_weights_invalid()
