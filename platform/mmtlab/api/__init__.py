"""The operations behind the commands. `mmtlab` exports the public ones; see docs/api.md."""
