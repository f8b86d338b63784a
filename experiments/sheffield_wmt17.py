"""Madhyastha et al. (2017): are class posteriors a better input than pooled features?

Trains three fusions on each kind of features, and the text-only baseline, for German and French or
for one `--pair`, and prints the paper's tables. It takes the options of `mmtlab sheffield`, and
with none it runs on a generated corpus. docs/api.md describes the functions.
"""

import sys
from argparse import Namespace

import mmtlab

FUSIONS, FEATURES = ("proj", "init_enc", "init_dec"), ("pooled", "posteriors")
# Any setting, by dotted name. Values here override the preset; --config and options override them.
DEFAULTS = {
    "variants": ["text", *(f"{fusion}@{features}" for features in FEATURES for fusion in FUSIONS)],
    "trials": 0,  # no hyperparameter search
}


def run_experiment(options: Namespace) -> int:
    sweeps = mmtlab.load_sheffield_settings(options.config, options.overrides, defaults=DEFAULTS)
    if options.dry_run:
        plans = (mmtlab.describe_study(settings, "sheffield") for settings in sweeps.values())
        print("\n\n".join(plans))
        return 0
    with mmtlab.display_progress() as listener:
        results_by_pair = mmtlab.run_sheffield_study(sweeps, listener=listener)
    mmtlab.print_sheffield_summary(results_by_pair, sweeps)
    return 1 if any(results.failures for results in results_by_pair.values()) else 0


if __name__ == "__main__":
    sys.exit(mmtlab.run_script("sheffield", run_experiment))
