"""`mmtlab data check`."""

import json
from argparse import Namespace

from mmtlab.api.data import check_data
from mmtlab.api.studies import load_settings
from mmtlab.cli.display import print_table
from mmtlab.cli.overrides import parse_overrides
from mmtlab.studies.data.summary import (
    audit_inputs,
    build_audit_table,
    describe_splits,
    summarise_inputs,
)
from mmtlab.utils.hardware import configure_memory_management


def run_command(options: Namespace) -> None:
    configure_memory_management()
    inputs = check_data(load_settings(options.config, parse_overrides(options)))
    if options.json:
        print(json.dumps(summarise_inputs(inputs), indent=1))
        return
    corpus = inputs.corpus
    print(f"{corpus.root} ({corpus.pair}{', generated' * corpus.generated})")
    print("\n".join(describe_splits(inputs)))
    audits, data_warnings = audit_inputs(inputs)
    print_table(build_audit_table(audits))
    if data_warnings:
        print(*data_warnings, sep="\n")
    elif inputs.feature_files:
        print("The text and its features are usable.")
    elif inputs.images:
        print(f"The text and its {len(inputs.images):,} images are usable.")
    else:
        print("The text is usable. Give --images or --features to check those too.")
