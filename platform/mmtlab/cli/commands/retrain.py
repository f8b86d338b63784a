"""`mmtlab retrain`."""

from argparse import Namespace

from mmtlab.api.arguments import parse_optional_path
from mmtlab.api.studies import describe_study
from mmtlab.cli.diagnostics import print_diagnostic
from mmtlab.cli.display import display_progress
from mmtlab.cli.overrides import parse_overrides
from mmtlab.retraining.fingerprint import load_retraining_settings
from mmtlab.retraining.history import Outcome
from mmtlab.retraining.retrain import PromotionPolicy, roll_back_champion, run_retraining
from mmtlab.studies.study_types import RETRAIN
from mmtlab.utils.errors import BusyError, InputError
from mmtlab.utils.settings import override_settings

_EXIT_REFUSED, _EXIT_BUSY = 3, 4


def run_command(options: Namespace) -> int:
    changes = {name: value for name in ("gate", "margin") if (value := getattr(options, name))}
    policy = override_settings(PromotionPolicy(options.name), changes)
    settings = load_retraining_settings(
        policy.name,
        parse_overrides(options),
        parse_optional_path(options.config),
        parse_optional_path(options.sweep),
    )
    if options.dry_run:
        if options.rollback is not None:
            raise InputError("--rollback and --dry-run do not go together.")
        print(describe_study(settings, RETRAIN))
        return 0
    try:
        if options.rollback is not None:
            event = roll_back_champion(settings.output_directory, policy.name, options.rollback)
        else:
            with display_progress() as listener:
                event = run_retraining(settings, policy, listener)
    except BusyError as error:
        print_diagnostic(error)
        return _EXIT_BUSY
    print(event.message)
    return _EXIT_REFUSED if event.outcome is Outcome.REFUSED else 0
