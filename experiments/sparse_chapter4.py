"""Chapter 4 of Dutta Chowdhury (2019): does the image help when parallel text is scarce?

Translates the training captions into the source language with a system trained out of domain,
trains each variant and phrase-based systems on the result, and prints Table 4.3.
`--sizes 1000 3000` also plots the scores against the training set's size. It takes the options of
`mmtlab sparse`, and with none it runs on a generated corpus. docs/api.md describes the functions.
"""

import sys
from argparse import Namespace

import mmtlab

# Any setting, by dotted name. Values here override the preset; --config and options override them.
DEFAULTS = {
    "variants": ["text", "img_d", "img_e"],
    "phrase_based": True,
    "trials": 0,  # no hyperparameter search
    "training.stop_on": "loss",
    "training.patience": 10,
}


def run_experiment(options: Namespace) -> int:
    settings = mmtlab.load_settings(
        options.config, options.overrides, defaults=DEFAULTS, study_type="sparse"
    )
    if options.dry_run:
        print(mmtlab.describe_study(settings))
        return 0
    with mmtlab.display_progress() as listener:
        results = mmtlab.run_study(settings, listener=listener)
    mmtlab.print_summary(results, settings.output_directory)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(mmtlab.run_script("sparse", run_experiment))
