"""Reads a study's corpus and images, and prepares the files that runs read."""
