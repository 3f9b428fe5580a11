"""The `pallas-aot copy` command, which copies a revision from one store to another."""

import click

from pallas_aot.cli.options import (
    lock_option,
    open_registry,
    select_targets,
)
from pallas_aot.payloads.formatting import format_byte_size, join_with_and, pluralize


@click.command("copy")
@click.argument("source", type=click.Path(readable=False))
@click.argument("dest", type=click.Path(readable=False))
@lock_option
@click.option(
    "--target",
    "targets",
    multiple=True,
    metavar="TARGET",
    help="Copy only this target, specified as a chip (v6e) or a full name (v6e/libtpu-0.0.21). Repeatable. "
    "[default: all targets]",
)
@click.option(
    "--repair",
    is_flag=True,
    help="Verify the existing blobs at a DEST URL, and replace corrupt ones. A local DEST is always verified.",
)
def copy_revision(source: str, dest: str, lock: str | None, targets: tuple[str, ...], repair: bool) -> None:
    """Copy a revision from one registry to another.

    SOURCE and DEST are each a directory, a zip file or a URL. Only the blobs that DEST is missing are transferred. The
    revision then becomes the current one in DEST, and its earlier revisions remain available through their lockfiles.
    """
    from pallas_aot.registry.publishing import open_store_for_writing, publish_revision
    from pallas_aot.registry.stores import is_url, open_store

    revision = open_registry(source, lock)
    store = open_store(dest)
    selected_targets = select_targets(revision, targets)
    with open_store_for_writing(store):
        blob_count, sent_refs = publish_revision(revision, store, selected_targets, repair=repair or not is_url(dest))
    click.echo(
        f"Revision {revision.ref.digest[:12]} for {join_with_and(map(str, selected_targets))} "
        f"is current in {store.name}: sent {len(sent_refs):,} of {pluralize(blob_count, 'blob')}, "
        f"{format_byte_size(sum(ref.size for ref in sent_refs))}."
    )
