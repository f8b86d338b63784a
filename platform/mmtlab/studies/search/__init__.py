"""Hyperparameter search, and the scheduling of trials and final runs."""
