"""A module per command, whose `run_command` takes the parsed options and prints the result."""
