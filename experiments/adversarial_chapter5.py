"""Chapter 5 of Dutta Chowdhury (2019): does the image repair a caption that contradicts it?

Trains each variant, scores it under four text adversaries and under wrong images, and prints
Tables 5.3 to 5.5. It needs `make probes`. It takes the options of `mmtlab adversarial`, and with
none it runs on a generated corpus. docs/api.md describes the functions.
"""

import sys
from argparse import Namespace

import mmtlab

# Any setting, by dotted name. Values here override the preset; --config and options override them.
DEFAULTS = {
    "variants": ["text", "decinit", "trgmul", "hierattn", "explicit"],
    "trials": 0,  # no hyperparameter search
}


def run_experiment(options: Namespace) -> int:
    settings = mmtlab.load_settings(
        options.config, options.overrides, defaults=DEFAULTS, study_type="adversarial"
    )
    if options.dry_run:
        print(mmtlab.describe_study(settings))
        return 0
    with mmtlab.display_progress() as listener:
        results = mmtlab.run_study(settings, listener=listener)
    mmtlab.print_summary(results, settings.output_directory)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(mmtlab.run_script("adversarial", run_experiment))
