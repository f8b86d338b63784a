"""The subcommands of `mmtlab data`."""
