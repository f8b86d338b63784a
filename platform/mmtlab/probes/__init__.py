"""Probes of how a translation system depends on its source text and its image."""
