"""The `pallas-aot verify` command, which formats a verification report as text or JSON."""

import collections
from pathlib import Path

import click

from pallas_aot.cli.options import (
    jobs_option,
    json_option,
    manifest_argument,
    python_option,
    timeout_option,
)
from pallas_aot.cli.output import format_table, print_json, print_to_stderr
from pallas_aot.compiler.diagnostics import format_frame
from pallas_aot.compiler.protocol import (
    FAILED,
    NOT_RUN,
    PASSED,
    UNDECIDED,
    CheckResult,
    CheckStatus,
    Job,
    KernelTarget,
    RunResult,
)
from pallas_aot.compiler.verify.results import StaticCheckResults, VerificationReport, get_worst_status
from pallas_aot.payloads.errors import UsageError
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and, pluralize, quote_name
from pallas_aot.payloads.serialization import Json
from pallas_aot.payloads.signatures import Signature


@click.command()
@manifest_argument
@click.option("--run", is_flag=True, help="Also run each payload on the CPU, and compare with the reference.")
@click.option("--only", multiple=True, metavar="KERNEL", help="Check only this kernel. Repeatable.")
@click.option(
    "--signature",
    metavar="N|TEXT",
    help="Check only each kernel's Nth signature, counting from 1, or the signatures whose text contains TEXT.",
)
@click.option(
    "--strict",
    is_flag=True,
    help="Also exit with status 1 if a check is undecided, or if --run could not run a kernel.",
)
@click.option(
    "--save-failures",
    "failure_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="With --run, write the inputs, outputs and expected values of each failure to this directory, as .npz files.",
)
@json_option
@click.option(
    "--scoped-vmem-kib",
    type=click.IntRange(min=1),
    metavar="N",
    help="The value of libtpu's --xla_tpu_scoped_vmem_limit_kib, if your jobs set it.",
)
@jobs_option
@python_option
@timeout_option
@click.pass_context
def verify_manifest(
    ctx: click.Context,
    manifest: Path,
    run: bool,
    only: tuple[str, ...],
    signature: str | None,
    strict: bool,
    failure_directory: Path | None,
    as_json: bool,
    scoped_vmem_kib: int | None,
    jobs: int | None,
    python: str | None,
    timeout: int,
) -> None:
    """Check that libtpu would read and compile each payload."""
    if failure_directory and not run:
        raise UsageError("--save-failures saves the arrays of a run, so it requires --run.")
    from pallas_aot.cli.progress import ProgressDisplay
    from pallas_aot.compiler.scheduling.scheduler import SchedulerOptions
    from pallas_aot.compiler.verify.driver import verify_manifest

    vmem_limit = None if scoped_vmem_kib is None else scoped_vmem_kib * 1024
    with ProgressDisplay("Running") as progress:
        report = verify_manifest(
            manifest,
            SchedulerOptions(python, jobs, timeout),
            progress,
            vmem_limit=vmem_limit,
            run=run,
            only=only,
            signature=signature,
            failure_directory=failure_directory,
        )
    if as_json:
        print_json(_report_to_json(report))
    else:
        click.echo(_format_report(report))
    if strict and report.has_passed and not report.is_conclusive:
        print_to_stderr("--strict requires a result from every check, but some were undecided or not run.")
        ctx.exit(1)
    ctx.exit(not report.has_passed)


def _report_to_json(report: VerificationReport) -> Json:
    """Return a JSON object for each payload, and for each signature that was run but has no payload."""

    items = []
    for payload_report in report.payload_reports:
        job, program_kind, call_index = payload_report.payload_id
        static_results = payload_report.check_results._asdict()
        items.append(_make_json_item(job, program_kind, call_index, static_results, report.runs.get(job)))
    jobs_with_payloads = {payload_report.payload_id.job for payload_report in report.payload_reports}
    for job, run_result in report.runs.items():
        if job not in jobs_with_payloads:
            items.append(_make_json_item(job, "call", None, {}, run_result))
    return items


def _make_json_item(
    job: Job,
    program_kind: str,
    call_index: int | None,
    static_results: dict[str, CheckResult],
    run_result: RunResult | None,
) -> Json:
    check_results = list(static_results.values())
    checks = {name: _check_result_to_json(check_result) for name, check_result in static_results.items()}
    if run_result:
        check_results.append(run_result.check_result)
        checks["run"] = {**_check_result_to_json(run_result.check_result), "printed": run_result.printed_lines}
    return {
        "kernel": job.kernel,
        "target": str(job.target),
        "signature": str(Signature.from_key(job.key)),
        "program": program_kind,
        "call": call_index,
        "status": get_worst_status(check_results),
        "checks": checks,
    }


def _check_result_to_json(check_result: CheckResult) -> dict[str, Json]:
    location = None
    if check_result.frame:
        path, line_number = check_result.frame
        location = f"{path}:{line_number}"
    return {"status": check_result.status, "detail": check_result.detail, "location": location}


def _format_report(report: VerificationReport) -> str:
    """Return the details of each check that did not pass, a table of status counts, and a summary line."""
    if not report.payload_reports and not report.runs:
        return "The registry contains no TPU payload, so nothing was checked. `--run` executes the cpu target."
    details = []
    skip_reasons = set()
    for payload_report in report.payload_reports:
        job, program_kind, _ = payload_report.payload_id
        has_read_error = payload_report.check_results.read.status in (FAILED, UNDECIDED)
        for name, check_result in payload_report.check_results._asdict().items():
            if check_result.status in (FAILED, UNDECIDED):
                title = f"{name} {check_result.status} for {quote_name(payload_report.call_name)} ({program_kind})"
                details.append(_format_detail(job, title, check_result))
            elif check_result.status == NOT_RUN and not has_read_error:
                skip_reasons.add(f"Not run: {check_result.detail}")
    for job, run_result in report.runs.items():
        if run_result.printed_lines:
            printed_text = "\n".join(run_result.printed_lines)
            details.append(_format_detail(job, "pl.debug_print", CheckResult(PASSED, printed_text)))
        status = run_result.check_result.status
        if status != PASSED:
            title = NOT_RUN if status == NOT_RUN else f"run {status}"
            details.append(_format_detail(job, title, run_result.check_result))
    return "\n".join([*details, _format_status_table(report), *sorted(skip_reasons), _format_summary(report)])


def _format_status_table(report: VerificationReport) -> str:
    """Return a table with a row for each kernel and target, and a column of status counts for each check."""
    check_names: list[str] = list(StaticCheckResults._fields) if report.payload_reports else []
    if report.runs:
        check_names.append("run")
    statuses: dict[KernelTarget, dict[str, list[CheckStatus]]] = collections.defaultdict(
        lambda: {name: [] for name in check_names}
    )
    for payload_report in report.payload_reports:
        for name, check_result in payload_report.check_results._asdict().items():
            statuses[payload_report.payload_id.job.kernel_target][name].append(check_result.status)
    for job, run_result in report.runs.items():
        statuses[job.kernel_target]["run"].append(run_result.check_result.status)
    rows = [["KERNEL", "TARGET", *map(str.upper, check_names)]]
    for (kernel, target), statuses_by_check in statuses.items():
        rows.append([quote_name(kernel), str(target), *map(_format_status_counts, statuses_by_check.values())])
    return format_table(rows)


def _format_summary(report: VerificationReport) -> str:
    """Return the summary line, which counts payloads (with `--run`, signatures) by their worst check status."""
    if not report.runs:
        statuses = [get_worst_status(payload_report.check_results) for payload_report in report.payload_reports]
        return f"{pluralize(len(statuses), 'payload')}: {_format_status_counts(statuses, 'not fully checked')}."
    check_results: dict[Job, list[CheckResult]] = collections.defaultdict(list)
    for job, run_result in report.runs.items():
        check_results[job].append(run_result.check_result)
    for payload_report in report.payload_reports:
        check_results[payload_report.payload_id.job] += payload_report.check_results
    statuses = [get_worst_status(job_results) for job_results in check_results.values()]
    summary = f"{pluralize(len(statuses), 'signature')}: {_format_status_counts(statuses, 'not fully checked')}."
    uncompared_count = sum(run_result.is_reference_missing for run_result in report.runs.values())
    if uncompared_count:
        summary += f" {uncompared_count:,} had no reference to compare with."
    return summary


def _format_detail(job: Job, title: str, check_result: CheckResult) -> str:
    lines = [f"{quote_name(job.kernel)} on {job.target}: {title}", str(Signature.from_key(job.key))]
    lines += format_frame(check_result.frame)
    lines += map(escape_control_characters, check_result.detail.splitlines())
    return "\n  ".join(lines) + "\n"


def _format_status_counts(statuses: list[CheckStatus], not_run_label: str = NOT_RUN) -> str:
    counts = collections.Counter(statuses)
    labels: dict[CheckStatus, str] = {PASSED: PASSED, FAILED: FAILED, UNDECIDED: UNDECIDED, NOT_RUN: not_run_label}
    return join_with_and(f"{counts[status]:,} {name}" for status, name in labels.items() if counts[status])
