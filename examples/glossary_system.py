"""A system of your own: it translates word by word, and the image selects the sense of "bank".

mmtlab translate examples/glossary_system.py:GlossarySystem --input new.en \
    --image-list new.images --images photos/
"""

import re

from PIL import ImageStat

GLOSSARY = {"a": "ein", "man": "Mann", "at": "an", "the": "der", "bank": "Bank"}


class GlossarySystem:
    pair = "en-de"

    def translate(self, sources, images):
        """Return one string per source. `images` is None if the command was given none."""
        images = images or [None] * len(sources)
        return [translate_words(*row) for row in zip(sources, images, strict=True)]

    def score(self, sources, targets, images):
        """Optional. Return each target's mean log-probability per token: higher is better."""
        scores = []
        for translation, target in zip(self.translate(sources, images), targets, strict=True):
            known_words, words = translation.lower().split(), target.lower().split()
            scores.append(-sum(word not in known_words for word in words) / max(1, len(words)))
        return scores


def translate_words(source, image):
    glossary = GLOSSARY
    if image and (pixels := image.open()):  # a PIL image, or None if it is missing
        red, green, blue = ImageStat.Stat(pixels).mean
        if max(green, blue) > red:
            glossary = GLOSSARY | {"bank": "Böschung"}
    return re.sub(r"\w+", lambda word: glossary.get(word[0].lower(), word[0]), source)
