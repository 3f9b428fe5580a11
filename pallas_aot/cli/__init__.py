"""The `pallas-aot` command line. Each subcommand's module parses arguments, calls a driver and prints the result."""

from pallas_aot.cli.group import main

__all__ = ["main"]
