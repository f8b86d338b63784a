"""Chapter 3 of Dutta Chowdhury (2019): does the image help when aligned data is plentiful?

Searches `text`, `img_d`, `img_e` and `img_2w`, trains each over several seeds, and compares the
ensembles of Table 3.3 with text-only ensembles of the same size. It takes the options of
`mmtlab sweep`, and with none it runs on a generated corpus. docs/api.md describes the functions.
"""

import sys
from argparse import Namespace

import mmtlab

# Any setting, by dotted name. Values here override the preset; --config and options override them.
DEFAULTS = {
    # "variants": ["text", "img_d", "img_e", "img_2w"],
    # "trials": 12,
    # "seeds": 5,
    "verdict.metric": "bleu",
}


def run_experiment(options: Namespace) -> int:
    settings = mmtlab.load_settings(options.config, options.overrides, defaults=DEFAULTS)
    if options.dry_run:
        print(mmtlab.describe_study(settings))
        return 0
    with mmtlab.display_progress() as listener:
        results = mmtlab.run_study(settings, listener=listener)
    mmtlab.print_summary(results, settings.output_directory)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(mmtlab.run_script("sweep", run_experiment))
