"""Times training beside a peer, on the same cores, sentences, subwords, sizes and batches.

Each system trains in processes of its own, on a GPU or else on every core, with dropout, Adam and
gradient clipping. The timer covers batching and training steps.
"""

import sys
from argparse import Namespace
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, Rows, add_ratios, main, measure_interleaved
from trainers import SIZES, SUBWORDS

from mmtlab.corpus.multi30k import read_multi30k
from mmtlab.corpus.parallel import TRAIN, Pair
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings

ROUND_COUNT = 10


def run_benchmark(options: Namespace, scratch_directory: Path) -> Rows:
    write_corpus(options.data, scratch_directory)
    for size in options.size:
        peers = SIZES[size]["peers"]
        commands = {
            system: [
                options.peer if system in peers else sys.executable,
                *(BENCHMARK_DIRECTORY / "trainers.py", *system.split(), size, scratch_directory),
            ]
            for system in (*peers, "mmtlab auto", "mmtlab float32")
        }
        for system, measurements in add_ratios(
            measure_interleaved(commands, ROUND_COUNT), "sentences/s", peers
        ):
            yield f"{size}: {system}", measurements


def write_corpus(data: Path, directory: Path) -> None:
    """Write the training split with subword ids as its words."""
    train = read_multi30k(data, Pair("en", "de"), test_splits=[]).splits[TRAIN]
    tokenizer = SentencePieceTokenizer.from_corpus(
        train.sources, train.targets, SubwordSettings(SUBWORDS)
    )
    (directory / "subwords.model").write_bytes(tokenizer.model)
    for language, sentences in (("en", train.sources), ("de", train.targets)):
        lines = [" ".join(map(str, ids)) for ids in tokenizer.encode(sentences)]
        (directory / language).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(__doc__, training=run_benchmark)
