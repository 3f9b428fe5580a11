"""The `pallas-aot list` command, which prints a row for each kernel, target and signature of a revision."""

import click

from pallas_aot.cli.options import (
    json_option,
    lock_option,
    open_registry,
    registry_argument,
)
from pallas_aot.cli.output import format_table, print_json
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.serialization import Json
from pallas_aot.payloads.signatures import Signature
from pallas_aot.registry.traversal import SignatureRow, iter_signature_rows


@click.command("list")
@registry_argument
@lock_option
@json_option
def list_signatures(registry: str, lock: str | None, as_json: bool) -> None:
    """List the signatures in a registry.

    Prints one row for each kernel, target and signature, with the digest of its artifact and the runtimes that can load
    it. REGISTRY is a directory, a zip file or a URL, by default `payloads`.
    """
    revision = open_registry(registry, lock)
    rows = list(iter_signature_rows(revision))
    if as_json:
        print_json([_to_json(row) for row in rows])
        return
    columns = ["KERNEL", "TARGET", "DIGEST", "RUNTIMES", "SIGNATURE"]
    # Registry format 1 has only torch_xla modules. Omit the RUNTIMES column, since scripts may parse the table.
    if revision.format == 1:
        columns.remove("RUNTIMES")
    table = [columns]
    for cells in map(_format_cells, rows):
        table.append([cells[column] for column in columns])
    click.echo(format_table(table))


def _to_json(row: SignatureRow) -> Json:
    return {
        "kernel": row.kernel,
        "target": str(row.target),
        "digest": row.entry.artifact.digest,
        "runtimes": row.runtimes,
        "signature": str(Signature.from_key(row.key)),
    }


def _format_cells(row: SignatureRow) -> dict[str, str]:
    """Return the text of each table cell of `row`, by column heading."""
    return {
        "KERNEL": quote_name(row.kernel),
        "TARGET": str(row.target),
        "DIGEST": row.entry.artifact.digest[:12],
        "RUNTIMES": ",".join(row.runtimes),
        "SIGNATURE": str(Signature.from_key(row.key)),
    }
