"""The `fedunlearn` command, one file for each subcommand."""
