"""Translates and scores a study's systems, and computes its verdicts."""
