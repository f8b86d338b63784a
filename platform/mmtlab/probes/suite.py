"""Runs the probes on a translation system."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mmtlab.evaluation.metrics import METEOR, Scorer
from mmtlab.evaluation.wrong_images import (
    SHUFFLE_COUNT,
    WrongImageScores,
    can_derange,
    create_derangement,
    score_wrong_images,
)
from mmtlab.probes.adversaries import ADVERSARY_KINDS, AdversaryGenerator
from mmtlab.probes.ambiguity import ContrastiveTestSet, LexicalTestSet
from mmtlab.probes.awareness import compute_awareness
from mmtlab.probes.data import ProbeData
from mmtlab.probes.raw_text import apply_edit
from mmtlab.probes.selection import AWARENESS, log_skipped_probe, select_probes
from mmtlab.storage import StoragePath
from mmtlab.systems.protocols import (
    Image,
    ScoringSystem,
    TranslationSystem,
    cache_images,
    reads_images,
    returns_normalised_text,
)
from mmtlab.text.masking import mask_sentences, needs_english
from mmtlab.text.normalise import normalise_lines

ORIGINAL = "original"
_METRICS = ("bleu", METEOR, "chrf")
_NO_SCORE_METHOD = "The system has no `score` method."

_Shuffle = Sequence[Image] | None


@dataclass(frozen=True)
class ProbeResults:
    findings: dict[str, Any] = field(default_factory=dict)  # the JSON of `mmtlab probe`
    texts: dict[str, Sequence[str]] = field(default_factory=dict)  # by the name of its export file


def run_probes(
    system: TranslationSystem,
    data: ProbeData | None = None,
    names: Sequence[str] | None = None,
    *,
    contrastive: ContrastiveTestSet | None = None,
    lexical: LexicalTestSet | None = None,
    seed: int = 0,
    concreteness: StoragePath | None = None,
) -> ProbeResults:
    """Probe how `system` depends on its source text and its image.

    Args:
        system: The system to probe. Unless it is a `ScoringSystem`, `contrastive` and awareness
            by log-probability are skipped.
        data: The sentences for the probes in `names`. If None, only the test sets are run.
        names: The probes to run on `data`. By default, all that `system` and `data` support.
        contrastive: A test set of correct and incorrect translations.
        lexical: A test set of ambiguous words.
        seed: The seed of the adversaries and the derangements.
        concreteness: A table of concreteness ratings, for the `noun` adversary.

    Raises:
        InputError: If a probe in `names` is unknown or cannot run.
    """
    results = ProbeResults()
    with cache_images(system):
        if data is not None:
            names = select_probes(system, data, names)
            results = _run_sentence_probes(system, data, names, seed, concreteness)
        if contrastive and isinstance(system, ScoringSystem):
            results.findings["contrastive"] = _summarise_accuracy(contrastive.check_rows(system))
        elif contrastive:
            log_skipped_probe("contrastive", _NO_SCORE_METHOD)
        if lexical:
            results.findings["lexical"] = _summarise_accuracy(lexical.check_rows(system))
    return results


def _summarise_accuracy(is_correct: Sequence[bool]) -> dict[str, float]:
    return {"accuracy": 100 * sum(is_correct) / len(is_correct), "rows": len(is_correct)}


def _run_sentence_probes(
    system: TranslationSystem,
    data: ProbeData,
    names: Sequence[str],
    seed: int,
    concreteness: StoragePath | None,
) -> ProbeResults:
    pair, references = data.pair, data.references

    def translate_sources(sources: Sequence[str], images: Sequence[Image] | None) -> list[str]:
        hypotheses = system.translate(sources, images)
        if returns_normalised_text(system):
            return hypotheses
        return normalise_lines(hypotheses, pair.target, references.cased)

    create = _create_raw_conditions if references.cased else create_conditions
    conditions = create(data.sources, names, seed, concreteness)
    shuffles = [
        data.reorder_images(create_derangement(data.image_names, SHUFFLE_COUNT * seed + index))
        for index in range(SHUFFLE_COUNT)
    ]
    outputs = {name: translate_sources(text, data.images) for name, text in conditions.items()}
    wrong_image_outputs, shuffled_outputs = {}, []
    if reads_images(system, default=data.images is not None) and can_derange(data.image_names):
        # The image may compensate for masked words, which a wrong image reveals.
        wrong_image_outputs = {
            name: translate_sources(text, shuffles[0])
            for name, text in conditions.items()
            if name not in ADVERSARY_KINDS
        }
    if AWARENESS in names:
        shuffled_outputs = [wrong_image_outputs[ORIGINAL]]
        shuffled_outputs += [translate_sources(data.sources, images) for images in shuffles[1:]]
    all_outputs = [*outputs.values(), *wrong_image_outputs.values(), *shuffled_outputs]
    _, meteor, _ = scorers = [references.create_scorer(name, all_outputs) for name in _METRICS]

    def compute_scores(hypotheses: Sequence[str]) -> dict[str, float]:
        return {scorer.name: scorer.score_corpus(hypotheses).score for scorer in scorers}

    entries = {
        name: {
            "changed": sum(map(str.__ne__, data.sources, text, strict=True)),
            "scores": compute_scores(outputs[name]),
        }
        for name, text in conditions.items()
    }
    for name, hypotheses in wrong_image_outputs.items():
        entries[name]["with_wrong_images"] = compute_scores(hypotheses)
    findings: dict[str, Any] = {
        "sentences": len(data.sources),
        "signatures": {scorer.name: scorer.signature for scorer in scorers},
        "conditions": entries,
    }
    if AWARENESS in names:
        measures = {meteor.name: _score_hypotheses(meteor, outputs[ORIGINAL], shuffled_outputs)}
        if isinstance(system, ScoringSystem):
            measures["log_probability"] = _score_references(system, data, shuffles)
        else:
            log_skipped_probe("awareness by log-probability", _NO_SCORE_METHOD)
        findings[AWARENESS] = {
            name: asdict(compute_awareness(scores, data.clusters))
            for name, scores in measures.items()
        }
    texts = {f"{name}.{pair.source}": text for name, text in conditions.items()}
    texts |= {f"{name}.{pair.target}": hypotheses for name, hypotheses in outputs.items()}
    texts |= {f"references.{pair.target}": references.sets[0], "images.txt": data.image_names}
    return ProbeResults(findings, texts)


def create_conditions(
    sources: Sequence[str], names: Sequence[str], seed: int, concreteness: StoragePath | None
) -> dict[str, Sequence[str]]:
    """Return `sources` as they are, and as each adversary or mask in `names` edits them."""
    adversaries, conditions = AdversaryGenerator(sources, concreteness), {ORIGINAL: sources}
    for name in names:
        if name in ADVERSARY_KINDS:
            conditions[name] = adversaries.generate_sentences(name, seed)
        elif name != AWARENESS:
            conditions[name] = mask_sentences(sources, name)
    return conditions


def _create_raw_conditions(
    sources: Sequence[str], names: Sequence[str], seed: int, concreteness: StoragePath | None
) -> dict[str, Sequence[str]]:
    """As `create_conditions`, for raw `sources`. An edit of English words is made on tokens."""
    word_edits = [name for name in names if name != AWARENESS and needs_english(name)]
    conditions = create_conditions(sources, [x for x in names if x not in word_edits], seed, None)
    tokenised = normalise_lines(sources, "en") if word_edits else []
    edited = create_conditions(tokenised, word_edits, seed, concreteness)
    for name in word_edits:
        rows = zip(sources, tokenised, edited[name], strict=True)
        conditions[name] = [apply_edit(*row, "en") for row in rows]
    return {name: conditions[name] for name in (ORIGINAL, *names) if name in conditions}


def _score_hypotheses(
    scorer: Scorer, true_output: Sequence[str], shuffled_outputs: Sequence[Sequence[str]]
) -> WrongImageScores:
    def score_sentences(hypotheses: Sequence[str]) -> list[float]:
        return list(map(scorer.score_statistics, scorer.compute_statistics(hypotheses)))

    return score_wrong_images(score_sentences(true_output), score_sentences, shuffled_outputs)


def _score_references(
    system: ScoringSystem, data: ProbeData, shuffles: Sequence[_Shuffle]
) -> WrongImageScores:
    def score_sentences(images: _Shuffle) -> list[float]:
        scores = system.score(data.sources, data.references.sets[0], images)
        return [float(score) for score, source in zip(scores, data.sources, strict=True) if source]

    return score_wrong_images(score_sentences(data.images), score_sentences, shuffles)
