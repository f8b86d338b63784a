"""Prints the validation scores that select the default guidance weight and candidate count.

    python experiments/guidance/choose_weight.py MULTI30K IMAGES

It translates the first validation sentences of Multi30k that have an image, and the model-labelled
pairs of ambiguous_pairs.tsv, whose images are from Multi30k's training split.
"""

import csv
import gzip
import json
from argparse import ArgumentParser
from pathlib import Path
from statistics import fmean

import sacrebleu

from mmtlab.studies.systems import resolve_system
from mmtlab.systems.candidates import Candidate, rank_candidates
from mmtlab.systems.guided import create_candidates
from mmtlab.systems.settings import SystemOptions

WEIGHTS, CANDIDATE_COUNTS = (0, 0.5, 1, 1.5, 2, 3, 4, 8), (2, 4)
GUIDANCE = "google/siglip-base-patch16-256-multilingual"


def read_validation_rows(corpus, image_directory):
    task = corpus / "data/task1"
    names = (task / "image_splits/val.txt").read_text().split()
    sources, references = (
        gzip.decompress((task / f"raw/val.{language}.gz").read_bytes()).decode().splitlines()
        for language in ("en", "de")
    )
    rows = zip(sources, references, (image_directory / name for name in names), strict=False)
    return [row for row in rows if row[2].is_file()]


def read_ambiguous_rows(image_directory):
    """Return, for each sense that has an image: source, correct text, image, incorrect text."""
    with Path(__file__).with_name("ambiguous_pairs.tsv").open(encoding="utf-8") as file:
        return [
            (
                row["source"],
                row[f"{correct}_translation"],
                image_directory / f"{row[f'{correct}_image']}.jpg",
                row[f"{incorrect}_translation"],
            )
            for row in csv.DictReader(file, delimiter="\t")
            for correct, incorrect in (("first", "second"), ("second", "first"))
            if row[f"{correct}_image"]
        ]


def search_candidates(system, rows):
    sources = [row[0] for row in rows]
    alternatives = system.base.search_alternatives(sources, None)
    images = [row[2] for row in rows]
    return create_candidates(system.scorer, sources, alternatives, images, max(CANDIDATE_COUNTS))


def score_references(system, rows):
    """Return the correct and the incorrect translation of each row, as candidates."""
    sources = [row[0] for row in rows for _ in range(2)]
    targets = [target for row in rows for target in (row[1], row[3])]
    means, counts = (
        system.base.score(sources, targets, None),
        system.base.count_target_tokens(targets),
    )
    scored = [(x, mean * count) for x, mean, count in zip(targets, means, counts, strict=True)]
    logits = system.scorer.compute_logits([row[2] for row in rows for _ in range(2)], targets)
    candidates = [Candidate(*x, logit) for x, logit in zip(scored, logits, strict=True)]
    return [candidates[index : index + 2] for index in range(0, len(candidates), 2)]


def select_translations(candidate_lists, weight, count):
    return [
        rank_candidates([Candidate(*x) for x in row[:count]], weight)[0].text
        for row in candidate_lists
    ]


def compute_generation_accuracy(translations, rows):
    differences = [
        sacrebleu.sentence_chrf(text, [row[1]]).score
        - sacrebleu.sentence_chrf(text, [row[3]]).score
        for text, row in zip(translations, rows, strict=True)
    ]
    return 100 * fmean(0.5 if x == 0 else x > 0 for x in differences)


def main():
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--sentences", type=int, default=160)
    parser.add_argument("--candidates", type=Path, help="a JSON file that caches the candidates")
    options = parser.parse_args()
    validation = read_validation_rows(options.corpus, options.images)[: options.sentences]
    ambiguous = read_ambiguous_rows(options.images)
    if options.candidates and options.candidates.is_file():
        candidates = json.loads(options.candidates.read_text())
    else:
        system = resolve_system("hf:google-t5/t5-small", SystemOptions(guidance=GUIDANCE))
        system = system.spec.load_system()
        candidates = {
            "ambiguous": search_candidates(system, ambiguous),
            "references": score_references(system, ambiguous),
            "validation": search_candidates(system, validation),
        }
        if options.candidates:
            options.candidates.write_text(json.dumps(candidates))
    references = [[row[1] for row in validation]]
    print("candidates\tweight\tBLEU\tchrF\tcontrastive\tgeneration")
    for count in CANDIDATE_COUNTS:
        for weight in WEIGHTS:
            translations = select_translations(candidates["validation"], weight, count)
            is_correct = (
                Candidate(*correct).compute_score(weight)
                > Candidate(*incorrect).compute_score(weight)
                for correct, incorrect in candidates["references"]
            )
            scores = (
                sacrebleu.corpus_bleu(translations, references).score,
                sacrebleu.corpus_chrf(translations, references).score,
                100 * fmean(is_correct),
                compute_generation_accuracy(
                    select_translations(candidates["ambiguous"], weight, count), ambiguous
                ),
            )
            print(count, weight, *(f"{score:.1f}" for score in scores), sep="\t")


if __name__ == "__main__":
    main()
