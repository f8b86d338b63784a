"""Describes what a study would do, for `--dry-run`."""

from collections.abc import Iterator

from mmtlab.corpus.parallel import TRAIN, VALIDATION
from mmtlab.evaluation.significance import MIN_SEEDS
from mmtlab.storage import get_host_cache
from mmtlab.studies.ambiguity import read_ambiguity_sets
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.config.variant_settings import (
    BASELINE_SPEC,
    list_feature_sources,
    resolve_variant,
)
from mmtlab.studies.config.variant_spec import GUIDED_BASELINE, VariantSpec
from mmtlab.studies.data.base_model import prepare_base_model
from mmtlab.studies.data.images import check_feature_values
from mmtlab.studies.data.inputs import StudyInputs
from mmtlab.studies.data.lengths import estimate_long_rows
from mmtlab.studies.data.preparation import resolve_precision
from mmtlab.studies.data.reading import read_inputs
from mmtlab.studies.data.summary import audit_inputs, describe_splits
from mmtlab.studies.execution import create_study_executor
from mmtlab.studies.scoring.guidance import resolve_guidance_model
from mmtlab.studies.study_types import StudyType
from mmtlab.systems.settings import SynthesisSettings
from mmtlab.utils.setting_tags import SettingTag, select_settings
from mmtlab.utils.settings import flatten_settings
from mmtlab.vision.feature_spec import Features, parse_features


def describe_unused_settings(
    settings: StudySettings, study_type: StudyType, inputs: StudyInputs
) -> Iterator[str]:
    """Yield warnings, not errors: one config file can serve several commands and corpora."""
    if not study_type.has_synthesis:
        if settings.sizes:
            yield "sizes does nothing here. It is for `mmtlab sparse`; --train-size takes one."
        if settings.synthesis != SynthesisSettings():
            yield "synthesis.* does nothing here. It is for `mmtlab synthesise` and `sparse`."
    if settings.guidance.model and not study_type.has_guidance:
        yield "guidance.* does nothing here. It is for `mmtlab sweep`."
    if (settings.train_size or 0) > (train := inputs.corpus.splits[TRAIN]).original_count:
        yield f"--train-size does nothing here: there are only {len(train):,} training sentences."


def describe_plan(
    settings: StudySettings, study_type: StudyType, inputs: StudyInputs | None = None
) -> list[str]:
    """Validate the inputs as the study would, leaving nothing in the output directory."""
    data_warnings: list[str] = []
    if inputs is None:
        inputs = estimate_long_rows(read_inputs(settings), settings)
        _, data_warnings = audit_inputs(inputs)
    check_feature_values(inputs)
    corpus = inputs.corpus
    ambiguity_sets = read_ambiguity_sets(settings, corpus)
    with create_study_executor(settings, get_host_cache() / "ray.log") as executor:
        executor.check_resources([settings.output_directory, settings.cache])
        prepare_base_model(settings, corpus, executor)
        precision = resolve_precision(settings, executor)  # waits for a host if there is none
        hardware = (
            f"{executor.describe_devices()}, {precision}; "
            f"{executor.max_concurrent_runs} at a time, "
            f"of {settings.workers} worker{'s' * (settings.workers > 1)} each"
        )
    lines = [f"Corpus    {'generated' if corpus.generated else corpus.root}, {corpus.pair}"]
    lines += [
        *describe_splits(inputs),
        *(f"Test set  {x.name}: {len(x):,} {x.kind} rows" for x in ambiguity_sets),
        *data_warnings,
        *describe_unused_settings(settings, study_type, inputs),
    ]
    for source in list_feature_sources(settings):
        origin: object = (
            settings.categories.file if source.kind is Features.CATEGORIES else settings.features
        )
        if source.network:
            origin = ":".join(parse_features(source.apply_to(settings.backbone), source.kind))
        lines.append(f"Features  {source.kind}, from {origin}")

    lines.append(f"Preset    {settings.preset}")
    unused_tag = SettingTag.FROM_SCRATCH if settings.model.pretrained else SettingTag.PRETRAINED
    unused_names = select_settings(settings, unused_tag)
    for group in ("subwords", "model", "training", "decoding"):
        values = flatten_settings(getattr(settings, group)).items()
        used = [f"{name}={x}" for name, x in values if f"{group}.{name}" not in unused_names]
        lines += [f"  {group}: {', '.join(used)}"] * bool(used)
    if settings.pretrain:
        overrides = "".join(f", {name}={value}" for name, value in settings.pretraining.items())
        lines.append(
            f"Pretrain  a text-only run for each seed and size, besides those below{overrides}"
        )
    run_count = 0
    for label, final_run_count in study_type.count_final_runs(settings).items():
        trial_count = resolve_variant(settings, VariantSpec.parse(label)).trial_budget
        run_count += trial_count + final_run_count
        extra_count = final_run_count - settings.seeds
        ensemble_note = f" ({extra_count} only for ensembles)" * (extra_count > 0)
        lines.append(
            f"Variant   {label}: trials {trial_count}, final runs {final_run_count}{ensemble_note}"
        )
        lines += [f"  {name}: {value}" for name, value in settings.tuned.get(label, {}).items()]
        lines += [
            f"  {name}: {values}" for name, values in settings.spaces[label].items() if trial_count
        ]
    for name, text in inputs.phrase_texts.items():
        lines.append(f"System    {name}: {settings.seeds} runs, on {len(text.train):,} sentences")
    if study_type.has_guidance and (model := resolve_guidance_model(settings, inputs)):
        lines.append(f"System    {GUIDED_BASELINE.label} and its control, with {model.name}")
    if study_type.has_verdicts:
        split = inputs.resolve_verdict_split(settings.verdict.split)
        lines.append(f"Verdicts  by {settings.verdict.metric} on {split}")
        specs = settings.variant_specs
        if split == VALIDATION:
            lines.append("  they will be inconclusive: a verdict needs a test split")
        elif BASELINE_SPEC in specs and settings.seeds >= MIN_SEEDS:
            uncontrolled = [x for x in specs if x != BASELINE_SPEC and x.control not in specs]
            lines.append(
                f"  each variant that beats text adds {settings.seeds} runs on wrong images"
            )
            run_count += settings.seeds * len(uncontrolled)
    return [
        *lines,
        f"Runs      at most {run_count}, of up to {settings.training.epochs} epochs",
        f"Hardware  {hardware}",
        f"Output    {settings.output_directory}",
    ]
