"""Scheduled retraining: a new model replaces the champion only if a frozen gate split allows."""
