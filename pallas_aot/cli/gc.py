"""The `pallas-aot gc` command, which deletes unreachable blobs from a registry."""

import click

from pallas_aot.cli.options import (
    registry_argument,
)
from pallas_aot.payloads.formatting import format_byte_size, pluralize


@click.command("gc")
@registry_argument
@click.option(
    "--lock",
    "lockfiles",
    multiple=True,
    type=click.Path(),
    help="Also keep the revision that this lockfile pins. Repeatable.",
)
@click.option("--dry-run", is_flag=True, help="List the files that would be deleted, and delete nothing.")
def delete_unused_blobs(registry: str, lockfiles: tuple[str, ...], dry_run: bool) -> None:
    """Delete the unused blobs of a registry.

    REGISTRY is a local directory, by default `payloads`. The current revision is kept, and so is each revision that is
    pinned by a --lock file or by a manifest's lockfile in an ancestor or sibling directory of REGISTRY. Temporary files
    of interrupted writes are deleted too.
    """
    from pallas_aot.registry.gc import collect_garbage
    from pallas_aot.registry.pointers import read_lockfile
    from pallas_aot.registry.stores import open_store

    pinned_revisions = [read_lockfile(lockfile).revision for lockfile in lockfiles]
    sizes = collect_garbage(open_store(registry), pinned_revisions, dry_run=dry_run)
    summary = f"{pluralize(len(sizes), 'file')}, {format_byte_size(sum(sizes.values()))}"
    if dry_run:
        click.echo("\n".join([*sizes, f"Would delete {summary}."]))
    else:
        click.echo(f"Deleted {summary}.")
