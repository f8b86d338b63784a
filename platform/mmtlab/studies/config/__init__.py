"""A study's settings: presets, loading and validation."""
