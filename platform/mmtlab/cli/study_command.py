"""The part that `sweep`, `train`, `adversarial` and `sparse` share."""

from mmtlab.api.studies import StudyTypeName, describe_study, run_study
from mmtlab.cli.display import display_progress
from mmtlab.cli.summary import print_summary
from mmtlab.studies.config.settings import StudySettings
from mmtlab.studies.study_types import StudyType


def run_study_command(
    settings: StudySettings, study_type: StudyTypeName | StudyType, dry_run: bool
) -> int:
    """Print the study's plan, or run it and print its summary. Return the exit status."""
    if dry_run:
        print(describe_study(settings, study_type))
        return 0
    with display_progress() as listener:
        results = run_study(settings, study_type, listener=listener)
    print_summary(results, settings.output_directory)
    return 1 if results.failures else 0
