"""Options and readers for tests of `mmtlab evaluate`, on the files of `evaluated_systems`."""

from pathlib import Path

from mmtlab import EvaluationResults

CONTRASTIVE = "--contrastive pairs"
PARALLEL = "--input pairs/en-de/src.en --ref pairs/en-de/correct.de"
IMAGES = "--image-list pairs/en-de/img.order --images pairs/images"
ALL_SETS = f"{PARALLEL} {IMAGES} {CONTRASTIVE} --lexical words.txt"


def read_lines(file):
    return Path(file).read_text().splitlines()


def read_evaluation(directory="out"):
    return EvaluationResults.read(Path(directory, "evaluation.json"))
