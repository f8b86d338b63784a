"""Errors, retries, validated settings and hardware, which every package may use."""
