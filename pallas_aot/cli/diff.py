"""The `pallas-aot diff` command, which formats the changes between two revisions as text or Markdown."""

import collections
import html
import re

import click

from pallas_aot.cli.options import (
    python_option,
)
from pallas_aot.cli.output import print_to_stderr
from pallas_aot.payloads.formatting import join_with_and
from pallas_aot.registry.lockfile import ListingChange

_MAX_COMMENT_LENGTH = 60_000  # GitHub rejects a comment of over 65,536 characters.


@click.command()
@click.argument("old", type=click.Path(readable=False))
@click.argument("new", type=click.Path(readable=False))
@click.option(
    "--registry", multiple=True, type=click.Path(readable=False), help="Another registry to search for a revision."
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@click.option("--brief", is_flag=True, help="Omit the MLIR of changed payloads.")
@python_option
def diff(old: str, new: str, registry: tuple[str, ...], markdown: bool, brief: bool, python: str | None) -> None:
    """Show what changed between two registries or lockfiles."""
    from pallas_aot.compiler.diff import compute_diff

    changes, patches, note = compute_diff(old, new, registry, python, brief=brief)
    if note:
        print_to_stderr(note)
    click.echo(_format_markdown(changes, patches) if markdown else _format_text(changes, patches))


def _format_summary(changes: list[ListingChange]) -> str:
    if not changes:
        return "No changes."
    counts = collections.Counter(change.kind for change in changes)
    return join_with_and(f"{change_count:,} {kind}" for kind, change_count in sorted(counts.items())) + "."


def _format_text(changes: list[ListingChange], patches: dict[ListingChange, str]) -> str:
    lines = [line for change in changes for line in (str(change), patches.get(change)) if line]
    return "\n".join([*lines, _format_summary(changes)])


def _format_markdown(changes: list[ListingChange], patches: dict[ListingChange, str]) -> str:
    """Return a table of `changes` and a collapsed diff for each patch, truncated to fit a GitHub comment."""
    blocks = [f"**Kernels:** {_format_summary(changes)}\n"]
    if changes:
        blocks.append("| change | kernel | target | signature | detail |\n|---|---|---|---|---|")
    blocks += [
        f"| {row.kind} | {_format_inline_code(row.kernel)} | {_format_inline_code(row.target)} | "
        f"{_format_inline_code(row.signature)} | {_escape_markdown(row.reason)} |"
        for row in changes
    ]
    for change, patch in patches.items():
        fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", patch))])
        title = html.escape(f"{change.kernel} on {change.target}: {change.signature}")
        blocks.append(
            f"\n<details><summary><code>{title}</code></summary>\n\n{fence}diff\n{patch}\n{fence}\n\n</details>"
        )
    remaining_length = _MAX_COMMENT_LENGTH
    included_blocks = []
    for block in blocks:
        remaining_length -= len(block) + len("\n")
        if remaining_length < 0:
            included_blocks.append("\nThe remaining changes are too long for a comment. `pallas-aot diff` prints them.")
            break
        included_blocks.append(block)
    return "\n".join(included_blocks)


def _format_inline_code(text: str) -> str:
    return f"<code>{_escape_markdown(text)}</code>" if text else ""


def _escape_markdown(text: str) -> str:
    """Replace Markdown syntax with HTML entities, so `text` cannot end a table cell or form a link or mention."""
    return re.sub(r"[&<>|\\`*_~@$!#\[]", lambda match: f"&#{ord(match[0])};", text)
