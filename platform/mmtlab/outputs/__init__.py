"""The output directory: its layout, results, status, history and cleanup."""
