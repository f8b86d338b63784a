"""A cluster on one machine, for tests: real servers on hosts made of Linux namespaces."""
