"""Transfers an edit of a lowercased, tokenised sentence to its raw form."""

import html
import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from mmtlab.text.normalise import detokenise_lines


def apply_edit(raw: str, tokenised: str, edited: str, language: str) -> str:
    """Change `raw` as `tokenised` was changed to `edited`, and keep its case and spacing."""
    if edited == tokenised:
        return raw
    if raw == tokenised:
        return edited
    old_tokens, new_tokens = tokenised.split(), edited.split()
    if (spans := _locate_tokens(raw, old_tokens)) is None:
        return _match_initial_case(detokenise_lines([edited], language)[0], raw)
    result = raw
    operations = SequenceMatcher(None, old_tokens, new_tokens, autojunk=False).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in reversed(operations):
        if tag == "equal":
            continue
        # The replaced text includes the spaces around it, which are then restored.
        start = spans[old_start - 1][1] if old_start else 0
        end = spans[old_end][0] if old_end < len(spans) else len(raw)
        words = html.unescape(" ".join(new_tokens[new_start:new_end]))
        is_attached = end < len(raw) and not (raw[end].isalnum() or raw[end - 1].isspace())
        replacement = f" {words}".rstrip() + " " * (not is_attached)
        result = result[:start] + replacement + result[end:]
    return _match_initial_case(result.strip(), raw)


def _locate_tokens(raw: str, tokens: Sequence[str]) -> list[tuple[int, int]] | None:
    """Return each token's span in `raw`, or None if normalisation changed more than the case."""
    pattern = r"\s*".join(f"({re.escape(html.unescape(token))})" for token in tokens)
    match = re.fullmatch(pattern, raw, re.IGNORECASE)
    return [match.span(group) for group in range(1, len(tokens) + 1)] if match else None


def _match_initial_case(text: str, original: str) -> str:
    return text[:1].upper() + text[1:] if original[:1].isupper() else text
