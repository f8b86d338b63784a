"""Finds translations that differ from the best one in a word, such as the sense of a noun.

A beam's hypotheses mostly differ in function words and word order. Here each alternative instead
follows the best translation up to one position, takes one or two other tokens there, and is
completed greedily. The second token lets a noun follow an article that agrees with it.
The alternatives of a sentence share its encoder output and their prefixes' states.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmtlab.decoding.search_rules import create_search_rule
from mmtlab.decoding.translate import EnsembleMember, TokenIds, translate_tokens
from mmtlab.models.translator import pad_sequences

_MIN_BRANCH_COUNT, _MAX_BRANCH_COUNT = 12, 144  # per sentence
_BRANCH_BUDGET = 4_000_000  # a sentence's branch count times its token count to the fourth power
_MAX_DEFICIT = 12.0  # of an alternative's log-probability, below that of the best translation
_CONTENT_WORD_BRANCH_COUNT, _FUNCTION_WORD_BRANCH_COUNT = 128, 3  # per prefix
_MAX_FORK_DEFICIT, _FORKS_PER_POSITION = 4.0, 3  # of the branches that can branch again
_FUNCTION_WORD_FRACTION = 0.02  # of the vocabulary, whose ids are in order of frequency
_SENTENCES_PER_BATCH = 4


class Alternative(NamedTuple):
    text: str
    log_probability: float  # summed over its tokens, including the end token


class _Sequence(NamedTuple):
    tokens: list[int]
    log_probability: float


class _Branch(NamedTuple):
    deficit: float  # below the best translation's prefix of the same length
    tokens: tuple[int, ...]  # from the start of the translation
    log_probability: float


@torch.inference_mode()
def search_alternatives(
    members: Sequence[EnsembleMember],
    sources: TokenIds,
    beam: int,
    decode: Callable[[TokenIds], list[str]],
    encode: Callable[[Sequence[str]], list[list[int]]],
) -> list[list[Alternative]]:
    """Return each source's beam-search translation, then its alternatives, most probable first.

    An alternative is omitted unless `encode` maps its text back to its tokens, since forced scoring
    of that text would give another log-probability. An empty source has no translations.
    """
    best = translate_tokens(members, sources, beam)
    results: list[list[Alternative]] = [[] for _ in sources]
    by_length = sorted(
        (x for x, source in enumerate(sources) if source), key=lambda x: len(best[x])
    )
    for rows in batched(by_length, _SENTENCES_PER_BATCH):
        decoder = _StepDecoder(members, sources, list(rows))
        batch_best = [best[row] for row in rows]
        totals, branches = _find_branches(decoder, batch_best, decode)
        completions = _complete_branches(decoder, totals, branches)
        for row, total, sequences in zip(rows, totals, completions, strict=True):
            sequences.sort(key=lambda sequence: -sequence.log_probability)
            best_text, *texts = decode([best[row], *(x.tokens for x in sequences)])
            results[row] = [Alternative(best_text, total)] + [
                Alternative(text, sequence.log_probability)
                for text, tokens, sequence in zip(texts, encode(texts), sequences, strict=True)
                if tokens == sequence.tokens
            ]
    return results


class _Prefixes(NamedTuple):
    """Decoded prefixes of equal length. Each is a row of the states, with a beam of one."""

    sentences: Tensor  # (rows,), indices into the batch
    tokens: Tensor  # (rows, time), with the start token
    states: list[Any]  # of each member, before the last of `tokens`

    def extend_rows(self, rows: Sequence[int], tokens: Sequence[int]) -> _Prefixes:
        """Append one of `tokens` to each of `rows`, which may repeat."""
        indices, next_tokens = self.tokens.new_tensor(rows), self.tokens.new_tensor(tokens)
        states = self.states
        if list(rows) != list(range(len(self.tokens))):
            states = [state.select_sentences(indices) for state in states]
        extended = torch.cat([self.tokens[indices], next_tokens[:, None]], 1)
        return _Prefixes(self.sentences[indices], extended, states)


class _StepDecoder:
    def __init__(self, members: Sequence[EnsembleMember], sources: TokenIds, rows: list[int]):
        self._models = [member.model for member in members]
        pad_id, _, start_id, self.end_id = self._models[0].special_tokens
        device = self._models[0].device
        self._source = pad_sequences([sources[row] for row in rows], pad_id).to(device)
        # With a width above 1, no rule renormalises the probabilities after banning tokens.
        self._rule = create_search_rule(self._models[0], beam_width=2, n_best=1)
        self.banned_ids = [x for x in self._rule.banned_ids if x != self.end_id]
        lengths = torch.tensor([len(sources[row]) for row in rows])
        self.length_limits: list[int] = self._rule.compute_length_limits(lengths).tolist()
        self.initial_prefixes = _Prefixes(
            torch.arange(len(rows), device=device),
            self._source.new_full((len(rows), 1), start_id),
            [x.model.encode_source(self._source, x.get_feature_batch(rows)) for x in members],
        )

    def decode_step(self, prefixes: _Prefixes) -> tuple[Tensor, _Prefixes]:
        """Return the next token's log-probabilities (rows, vocabulary), and the advanced states."""
        steps = [
            model.decode_step(state, prefixes.tokens[:, -1:])
            for model, state in zip(self._models, prefixes.states, strict=True)
        ]
        log_probabilities = self._rule.compute_log_probabilities(
            [logits for logits, _ in steps],
            self._source[prefixes.sentences],
            prefixes.tokens[:, None],
            torch.zeros_like(prefixes.sentences, dtype=torch.bool),
        )
        return log_probabilities[:, 0], prefixes._replace(states=[state for _, state in steps])


def _find_branches(
    decoder: _StepDecoder, best: TokenIds, decode: Callable[[TokenIds], list[str]]
) -> tuple[list[float], list[list[_Branch]]]:
    """Return the log-probability of each of `best`, and its most probable branches."""
    targets = [(*tokens, decoder.end_id) for tokens in best]
    word_tokens = [_find_word_tokens(tokens, decode) | {decoder.end_id} for tokens in best]
    totals = [0.0] * len(best)
    branches: list[list[_Branch]] = [[] for _ in best]
    # Each sentence has a row that follows `best`, and then rows that left it at the last token.
    prefixes, parents = decoder.initial_prefixes, [_Branch(0.0, (), 0.0)] * len(best)
    for position in range(max(map(len, targets))):
        log_probabilities, prefixes = decoder.decode_step(prefixes)
        max_function_id = _FUNCTION_WORD_FRACTION * log_probabilities.shape[1]
        extensions: list[tuple[int, _Branch]] = []
        for row, sentence in enumerate(prefixes.sentences.tolist()):
            parent, target, scores = parents[row], targets[sentence], log_probabilities[row]
            token, follows_best = target[position], parent.tokens == target[:position]
            if follows_best:
                totals[sentence] += float(scores[token])
            scores[decoder.banned_ids] = -torch.inf
            scores[[token if follows_best else int(scores.argmax()), decoder.end_id]] = -torch.inf
            is_function_word = token in word_tokens[sentence] and token < max_function_id
            count = _FUNCTION_WORD_BRANCH_COUNT if is_function_word else _CONTENT_WORD_BRANCH_COUNT
            children = _create_branches(parent, scores, count, totals[sentence])
            branches[sentence] += children
            if follows_best and position + 1 < len(target):
                forks = [x for x in children[:_FORKS_PER_POSITION] if x.deficit < _MAX_FORK_DEFICIT]
                extended = _Branch(0.0, target[: position + 1], totals[sentence])
                extensions += [(row, branch) for branch in (extended, *forks)]
        if parents := [branch for _, branch in extensions]:
            rows = [row for row, _ in extensions]
            prefixes = prefixes.extend_rows(rows, [branch.tokens[-1] for branch in parents])
    return totals, [
        sorted(row)[: _compute_branch_count(len(target))]
        for row, target in zip(branches, targets, strict=True)
    ]


def _find_word_tokens(tokens: Sequence[int], decode: Callable[[TokenIds], list[str]]) -> set[int]:
    """Return those of `tokens` that are a whole word or a punctuation mark of their text."""
    text, *pieces = decode([tokens, *([token] for token in tokens)])
    words = set(re.findall(r"\w+|\S", text))
    return {token for token, piece in zip(tokens, pieces, strict=True) if piece.strip() in words}


def _create_branches(
    parent: _Branch, log_probabilities: Tensor, count: int, best_total: float
) -> list[_Branch]:
    """Extend `parent` with each of the `count` most probable tokens, within `_MAX_DEFICIT`."""
    values, tokens = log_probabilities.topk(min(count, len(log_probabilities)))
    return [
        _Branch(best_total - total, (*parent.tokens, token), total)
        for value, token in zip(values.tolist(), tokens.tolist(), strict=True)
        if (total := parent.log_probability + value) > best_total - _MAX_DEFICIT
    ]


def _compute_branch_count(length: int) -> int:
    """A long sentence has fewer: its branches cost more, and its context resolves more senses."""
    return max(_MIN_BRANCH_COUNT, min(_MAX_BRANCH_COUNT, _BRANCH_BUDGET // length**4))


def _complete_branches(
    decoder: _StepDecoder, best_totals: Sequence[float], branches: Sequence[Sequence[_Branch]]
) -> list[list[_Sequence]]:
    """Decode each shared prefix of `branches` once, and complete each branch greedily."""
    # By sentence and prefix: the next tokens, with a log-probability if they end a branch.
    trie: dict[tuple[int, tuple[int, ...]], dict[int, float | None]] = defaultdict(dict)
    for sentence, sentence_branches in enumerate(branches):
        for _, path, log_probability in sentence_branches:
            for index, token in enumerate(path):
                trie[sentence, path[:index]].setdefault(token, None)
            trie[sentence, path[:-1]][path[-1]] = log_probability
    completions: list[list[_Sequence]] = [[] for _ in branches]
    prefixes = decoder.initial_prefixes
    totals: list[float | None] = [None] * len(branches)  # None: the row only leads to branches
    while totals:
        log_probabilities, prefixes = decoder.decode_step(prefixes)
        log_probabilities[:, decoder.banned_ids] = -torch.inf
        values, tokens = (x.tolist() for x in log_probabilities.max(1))
        extensions: list[tuple[int, int, float | None]] = []
        rows = zip(prefixes.sentences.tolist(), prefixes.tokens[:, 1:].tolist(), strict=True)
        for row, (sentence, prefix) in enumerate(rows):
            extensions += [(row, *x) for x in trie.get((sentence, tuple(prefix)), {}).items()]
            if (total := totals[row]) is None:
                continue
            if (total := total + values[row]) < best_totals[sentence] - _MAX_DEFICIT:
                continue
            if tokens[row] == decoder.end_id:
                completions[sentence].append(_Sequence(prefix, total))
            elif len(prefix) < decoder.length_limits[sentence]:
                extensions.append((row, tokens[row], total))
        if totals := [total for _, _, total in extensions]:
            prefixes = prefixes.extend_rows([x[0] for x in extensions], [x[1] for x in extensions])
    return completions
