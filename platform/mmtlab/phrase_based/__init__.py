"""Phrase-based statistical translation, on the Thot library of the extra `phrases`."""
