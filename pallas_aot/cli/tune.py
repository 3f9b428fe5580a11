"""The `pallas-aot tune` command, which runs the autotuner and prints the time of each candidate."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from pallas_aot.cli.options import jobs_option, manifest_argument, python_option, timeout_option
from pallas_aot.cli.output import format_table
from pallas_aot.ipc.messages import Measurement, Rejection
from pallas_aot.payloads.formatting import escape_control_characters, pluralize, quote_name
from pallas_aot.payloads.signatures import Signature

if TYPE_CHECKING:
    from pallas_aot.compiler.tune.autotuner import TuningResult


@click.command()
@manifest_argument
@click.option("--only", multiple=True, metavar="KERNEL", help="Tune this kernel only. Repeatable.")
@click.option("--again", is_flag=True, help="Also tune the signatures that have a choice.")
@click.option("--target", metavar="NAME", help="This host's target, if its libtpu version cannot be detected.")
@jobs_option
@python_option
@timeout_option
def tune_manifest(
    manifest: Path,
    only: tuple[str, ...],
    again: bool,
    target: str | None,
    jobs: int | None,
    python: str | None,
    timeout: int,
) -> None:
    """Time each candidate on this host's device, and save the fastest correct one."""
    from pallas_aot.cli.progress import ProgressDisplay
    from pallas_aot.compiler.manifest.model import get_tuned_file_path
    from pallas_aot.compiler.scheduling.scheduler import SchedulerOptions
    from pallas_aot.compiler.tune.driver import tune_manifest

    tuned_count = failed_count = disagreement_count = 0
    options = SchedulerOptions(python, jobs, timeout)
    with ProgressDisplay("Tuning") as progress:
        for tuning_result in tune_manifest(
            manifest, options, progress, only=only, again=again, requested_target=target
        ):
            click.echo(_format_tuning_result(tuning_result))
            if tuning_result.best_index is not None:
                tuned_count += 1
            elif tuning_result.candidates_disagree:
                disagreement_count += 1
            else:
                failed_count += 1
    if tuned_count:
        tuned_path = escape_control_characters(str(get_tuned_file_path(manifest)))
        click.echo(
            f"Wrote {pluralize(tuned_count, 'choice')} to {tuned_path}. "
            "Run `pallas-aot build`, and commit that file and the lockfile."
        )
    if failed_count:
        click.echo(f"Every candidate was rejected for {pluralize(failed_count, 'signature')}.", err=True)
    if disagreement_count:
        click.echo(
            f"The outputs of the candidates disagree for {pluralize(disagreement_count, 'signature')}, "
            "so none was chosen. Add a "
            "`reference` that runs on the device, remove the incorrect candidates, or raise `tolerance`.",
            err=True,
        )
    if failed_count or disagreement_count:
        raise click.exceptions.Exit(1)


def _format_tuning_result(tuning_result: "TuningResult") -> str:
    from pallas_aot.compiler.manifest.tuned_file import format_tuning_config

    # The TIME column comes first, because a candidate's config can be wider than the screen.
    job = tuning_result.job
    rows = [["", "TIME", "", "CANDIDATE", ""]]
    for index, (config, outcome) in enumerate(tuning_result.results):
        duration, note = _format_measurement(outcome)
        name = format_tuning_config(config) if config else "the defaults"
        marker = "chosen" if index == tuning_result.best_index else ""
        rows.append([str(index + 1), duration, marker, name, note])
    if tuning_result.reference:
        duration, note = _format_measurement(tuning_result.reference)
        rows.append(["", duration, "", "the reference", note])
    return f"{quote_name(job.kernel)} on {job.target}: {Signature.from_key(job.key)}\n{format_table(rows, '  ')}"


def _format_measurement(result: Measurement | Rejection) -> tuple[str, str]:
    """Return the table cells for one candidate: its time, and the reason it was rejected or stopped early."""
    if isinstance(result, Rejection):
        return "-", result.reason
    note = f"stopped early after {pluralize(result.run_count, 'run')}" if result.is_stopped_early else ""
    return f"{result.seconds * 1e3:,.3f} ms", note
