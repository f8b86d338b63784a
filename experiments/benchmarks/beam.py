"""Times beam search beside CTranslate2, on the same weights and Multi30k's validation sources.

In the first comparison the end of a sentence is forbidden, and both take exactly 15 steps. In the
second each stops by its own rule. The timer covers subword ids in and out.
"""

import json
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from harness import (
    BENCHMARK_DIRECTORY,
    Rows,
    add_ratios,
    get_or_train_bundle,
    main,
    measure_interleaved,
)

from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import VALIDATION, Pair
from mmtlab.decoding.bundle import Bundle
from mmtlab.text.subwords import SentencePieceTokenizer

ROUND_COUNT = 3
PEER = "ctranslate2 float32"


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    bundle = get_or_train_bundle(options, scratch_directory)
    model_spec = Bundle.load(bundle).manifest.members[0].blueprint
    if (model_spec.variant, model_spec.settings.architecture) != ("text", "transformer"):
        sys.exit(f"{bundle} is not a text-only Transformer.")
    sentences = read_multi30k(options.data, Pair("en", "de"), []).splits[VALIDATION].sources
    tokenizer = SentencePieceTokenizer.from_file(bundle / "subwords.model")
    job = {
        "sources": tokenizer.encode(sentences),
        "special_tokens": tokenizer.special_tokens,
        "weights": str(bundle / "member-0.safetensors"),
        "blueprint": asdict(model_spec),
    }
    systems = {PEER: options.peer, "ctranslate2 int8": options.peer, "mmtlab": sys.executable}
    for label, steps in (("15 steps", 15), ("to the end", None)):
        (scratch_directory / "job.json").write_text(json.dumps(job | {"steps": steps}))
        commands = {
            system: [python, BENCHMARK_DIRECTORY / "decoders.py", system, scratch_directory]
            for system, python in systems.items()
        }
        measurements = measure_interleaved(commands, ROUND_COUNT)
        mmtlab_outputs = json.loads((scratch_directory / "mmtlab.json").read_text())
        for system, row in add_ratios(measurements, "sentences/s", [PEER]):
            outputs = json.loads((scratch_directory / f"{system}.json").read_text())
            del row["target tokens/s"]  # the two count a forced ending differently
            if not steps:
                is_equal = map(list.__eq__, mmtlab_outputs, outputs, strict=True)
                row["% the same as mmtlab's"] = 100 * fmean(is_equal)
            yield f"{label}: {system}", row


if __name__ == "__main__":
    main(__doc__, beam=run_benchmark)
