"""Evaluates any systems on test sets: requests, their cache, scores, verdicts and publication."""
