"""Fast operations from which the architectures are built."""
