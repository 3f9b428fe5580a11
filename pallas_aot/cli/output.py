"""Output functions that several commands share."""

import json
from collections.abc import Sequence

import click

from pallas_aot.payloads.serialization import Json


def print_to_stderr(message: str) -> None:
    """Print a status message, keeping stdout free for the command's result."""
    click.echo(message, err=True)


def print_json(value: Json) -> None:
    """Print `value` to stdout as indented JSON."""
    click.echo(json.dumps(value, indent=2))


def format_table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Return `rows` as left-aligned columns. Lines are never wrapped, so that grep finds whole rows."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)
