"""Prints the cost and the logit error of guidance's fast text encoders, beside `transformers`.

    python experiments/guidance/measure_errors.py IMAGES

The texts are the translations of ambiguous_pairs.tsv, and the words in which a pair's differ.
"""

import time
from argparse import ArgumentParser
from pathlib import Path

import torch
from choose_weight import GUIDANCE, read_ambiguous_rows

from mmtlab.vision.image_text import ImageTextModel, resolve_image_text_spec


def measure_logits(model, images, texts, approximate=False):
    """Return the logits (rows, 2) of the correct and incorrect texts, and CPU seconds per text."""
    model.embed_images(images)
    model.embed_texts(["warm-up"], approximate)
    start_time = time.process_time()
    logits = model.compute_logits(images, texts, approximate)
    return torch.tensor(logits).view(-1, 2), (time.process_time() - start_time) / len(set(texts))


def find_distinct_word(text, other):
    return max(sorted(set(text.split()) - set(other.split())), key=len).strip(".!?")


def main():
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    rows = read_ambiguous_rows(parser.parse_args().images)
    images = [row[2] for row in rows for _ in range(2)]
    pairs = [pair for row in rows for pair in ((row[1], row[3]), (row[3], row[1]))]
    spec = resolve_image_text_spec(GUIDANCE)
    plain_model, fast_model = ImageTextModel(spec, quantise=False), ImageTextModel(spec)
    print("texts\tplain s\tfast s\terror SD\tsame choice %")
    for name, texts, approximate in (
        ("sentences", [text for text, _ in pairs], False),
        ("words", [find_distinct_word(*pair) for pair in pairs], True),
    ):
        expected, plain_seconds = measure_logits(plain_model, images, texts)
        result, fast_seconds = measure_logits(fast_model, images, texts, approximate)
        agreement = 100 * (result.argmax(1) == expected.argmax(1)).float().mean()
        values = plain_seconds, fast_seconds, (result - expected).std(), agreement
        print(name, *(f"{value:.3g}" for value in values), sep="\t")


if __name__ == "__main__":
    main()
