"""Summarises a study's data for `data check`, the plan and the results."""

from dataclasses import asdict
from typing import Any

from mmtlab.corpus.audit import SplitAudit, audit_corpus, list_data_warnings
from mmtlab.corpus.parallel import TRAIN
from mmtlab.studies.data.inputs import StudyInputs


def audit_inputs(inputs: StudyInputs) -> tuple[dict[str, SplitAudit], list[str]]:
    """Return each split's audit, and the data warnings."""
    audits = audit_corpus(
        inputs.corpus, {name: image.digest for name, image in inputs.images.items()}
    )
    data_warnings = list_data_warnings(inputs.corpus, audits)
    if inputs.long_row_count:
        data_warnings.append(
            f"{inputs.long_row_count:,} training sentences are longer than training.max_length, "
            "and are left out."
        )
    return audits, data_warnings


def count_rows(inputs: StudyInputs, name: str) -> dict[str, int]:
    """Count the rows of a split that are used and dropped. `left_out` includes the last two."""
    split, is_train = inputs.corpus.splits[name], name == TRAIN
    used_count = len(split) - is_train * inputs.long_row_count
    return {
        "sentences": used_count,
        "left_out": split.original_count - used_count,
        "leaked": is_train * len(inputs.corpus.leaked_rows or ()),
        "too_long": is_train * inputs.long_row_count,
    }


def summarise_inputs(inputs: StudyInputs) -> dict[str, Any]:
    corpus, (audits, data_warnings) = inputs.corpus, audit_inputs(inputs)
    splits = {
        name: {
            **count_rows(inputs, name),
            "blank": inputs.count_blank_images(name),
            "synthetic": sum(sentence.synthetic for sentence in split.sentences),
            "source_words": round(audits[name].source_lengths["mean"] * len(split)),
            "target_words": round(audits[name].target_lengths["mean"] * len(split)),
            "digest": split.digest,
            "drawn": name in corpus.random_splits,
        }
        | asdict(audits[name])
        for name, split in corpus.splits.items()
    }
    return {
        "pair": str(corpus.pair),
        "generated": corpus.generated,
        "splits": splits,
        "doubts": data_warnings,
        "cased": corpus.cased,
        "skipped": corpus.skipped,
        "images": len(inputs.images),
        "phrase_based_sentences": {name: len(x.train) for name, x in inputs.phrase_texts.items()},
        "pretraining_sentences": len(corpus.pretraining or ()),
    }


def describe_splits(inputs: StudyInputs) -> list[str]:
    corpus, lines = inputs.corpus, []
    for name, split in corpus.splits.items():
        counts, blank_count = count_rows(inputs, name), inputs.count_blank_images(name)
        causes = {
            "have no image or no text": counts["left_out"] - counts["leaked"] - counts["too_long"],
            "repeat a held-out pair or image": counts["leaked"],
            "exceed training.max_length": counts["too_long"],
        }
        note = "".join(f" ({count:,} more {cause})" for cause, count in causes.items() if count)
        note += f", {blank_count:,} of them with no image" * (blank_count > 0)
        if synthetic_count := sum(sentence.synthetic for sentence in split.sentences):
            note += f", {synthetic_count:,} of them synthetic"
        if corpus.dropped_synthetic_count and name == TRAIN:
            note += f" ({corpus.dropped_synthetic_count:,} more would leak held-out rows)"
        note += ", from a random split" * (name in corpus.random_splits)
        lines.append(f"  {name}: {counts['sentences']:,} sentences{note}")
    if text := corpus.pretraining:
        dropped_count = text.original_count - len(text)
        note = f" ({dropped_count:,} more lack a side or repeat a held-out sentence)" * (
            dropped_count > 0
        )
        lines.append(f"  pretraining: {len(text):,} sentences{note}")
    return lines + [f"  {name}: skipped, as {reason}" for name, reason in corpus.skipped.items()]


def build_audit_table(audits: dict[str, SplitAudit]) -> list[list[str]]:
    """Return rows of cells, the header first, with a column per split."""
    splits = list(map(asdict, audits.values()))

    def build_row(title: str, name: str) -> list[str]:
        return [title, *(f"{split[name]:,}" for split in splits)]

    lengths = [
        [
            f"{side} {splits[0][f'{side}_unit']}: mean, max",
            *("{mean:.1f}, {most}".format_map(s[f"{side}_lengths"]) for s in splits),
        ]
        for side in ("source", "target")
    ]
    return [
        ["", *audits],
        *lengths,
        build_row("references, max", "references"),
        build_row("images", "named_images"),
        build_row("repeated rows", "duplicates"),
        build_row("translation also in train", "pairs_in_train"),
        build_row("image also in train", "images_in_train"),
    ]
