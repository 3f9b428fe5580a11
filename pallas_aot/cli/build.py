"""The `pallas-aot build` command, which builds a manifest's kernels and prints a summary."""

import time
from pathlib import Path

import click

from pallas_aot.cli.options import (
    jobs_option,
    manifest_argument,
    python_option,
    timeout_option,
)
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and, pluralize


@click.command()
@manifest_argument
@click.option("--locked", is_flag=True, help="Ignore cached traces, and fail if the lockfile would change.")
@click.option("--only", multiple=True, metavar="KERNEL", help="Build this kernel and keep the others. Repeatable.")
@jobs_option
@python_option
@timeout_option
@click.option("--verbose", is_flag=True, help="Print why each signature is traced instead of taken from the cache.")
@click.option(
    "--dump-ir",
    "dump_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Ignore cached traces, and write the IR after each lowering pass to this directory.",
)
def build_manifest(
    manifest: Path,
    locked: bool,
    only: tuple[str, ...],
    jobs: int | None,
    python: str | None,
    timeout: int,
    verbose: bool,
    dump_directory: Path | None,
) -> None:
    """Build the kernels into the registry, and write the lockfile."""
    start_time = time.monotonic()
    from pallas_aot.cli.progress import ProgressDisplay
    from pallas_aot.cli.verbose import forward_log_records
    from pallas_aot.compiler.build import build_manifest
    from pallas_aot.compiler.scheduling.scheduler import SchedulerOptions

    options = SchedulerOptions(python, jobs, timeout, dump_directory=dump_directory)
    with ProgressDisplay("Tracing") as progress:
        if verbose:
            progress.enter_context(forward_log_records(progress.on_message))
        summary = build_manifest(manifest, options, progress, locked=locked, only=only)
    for note in summary.notes:
        click.echo(note)
    selection = f"{pluralize(summary.kernel_count, 'kernel')} for {join_with_and(map(str, summary.targets))}"
    trace_counts = f"{summary.traced_count:,} traced, {summary.entry_count - summary.traced_count:,} unchanged"
    click.echo(f"Built {selection} in {time.monotonic() - start_time:.1f} s: {trace_counts}.")
    lockfile_status = "matches the lockfile" if locked else "is in the lockfile"
    click.echo(
        f"Revision {summary.revision.digest[:12]} {lockfile_status} and is current in "
        f"{escape_control_characters(str(summary.registry))}."
    )
    if any(target.libtpu for target in summary.targets):
        click.echo("libtpu has not compiled these payloads yet. `pallas-aot verify` checks them without a TPU.")
