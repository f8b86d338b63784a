"""Runs mmtlab beside its peers, and times what users wait for. `make peers` installs the peers.

python experiments/benchmarks/everything.py --data MULTI30K --images PHOTOGRAPHS --json FILE
"""

import beam
import empty_trials
import features
import guided_translation
import hub_translator
import large_features
import scaling
import sweep_share
import variants
import waits
from harness import main

import training

main(
    __doc__,
    training=training.run_benchmark,
    beam=beam.run_benchmark,
    hub=hub_translator.run_benchmark,
    guidance=guided_translation.run_benchmark,
    features=features.run_benchmark,
    trials=empty_trials.run_benchmark,
    waits=waits.run_benchmark,
    sweep=sweep_share.run_benchmark,
    scaling=scaling.run_benchmark,
    variants=variants.run_benchmark,
    memory=large_features.run_benchmark,
)
