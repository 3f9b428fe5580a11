"""The result types of `pallas-aot verify`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pallas_aot.compiler.protocol import FAILED, NOT_RUN, PASSED, UNDECIDED, CheckResult, CheckStatus, Job, RunResult
from pallas_aot.payloads.artifacts import ProgramKind


def get_worst_status(check_results: Iterable[CheckResult]) -> CheckStatus:
    """Return the most severe status, in the order failed, undecided, not run, passed."""
    statuses = {check_result.status for check_result in check_results}
    by_severity: tuple[CheckStatus, ...] = FAILED, UNDECIDED, NOT_RUN
    return next((status for status in by_severity if status in statuses), PASSED)


class StaticCheckResults(NamedTuple):
    """The result of each static check of one payload. The field names are also the check names in the output."""

    read: CheckResult
    compile: CheckResult
    memory: CheckResult


class PayloadId(NamedTuple):
    """The identifier of a payload within a revision.

    Attributes:
        job: The kernel, target and signature.
        program: The kind of program that contains the payload.
        call_index: The index of the payload among the program's Mosaic calls.
    """

    job: Job
    program: ProgramKind
    call_index: int


class PayloadReport(NamedTuple):
    """The static check results of one payload, with the name of its Mosaic call."""

    payload_id: PayloadId
    call_name: str
    check_results: StaticCheckResults


class VerificationReport(NamedTuple):
    """All results of one `pallas-aot verify` command.

    Attributes:
        payload_reports: The static check results of each payload.
        runs: The result of each entry that `--run` executed.
        is_complete: False if a proxy jaxlib could not be installed, or a run did not finish.
    """

    payload_reports: tuple[PayloadReport, ...]
    runs: Mapping[Job, RunResult]
    is_complete: bool

    @property
    def has_passed(self) -> bool:
        """Whether the report is complete and no check failed."""
        check_results = [check_result for report in self.payload_reports for check_result in report.check_results]
        check_results += [run.check_result for run in self.runs.values()]
        return self.is_complete and get_worst_status(check_results) != FAILED

    @property
    def is_conclusive(self) -> bool:
        """Whether no check is undecided and every run took place.

        A static check that was not run does not count: no jaxlib has Mosaic's passes for a recent libtpu.
        """
        static_statuses = {result.status for report in self.payload_reports for result in report.check_results}
        run_statuses = {run.check_result.status for run in self.runs.values()}
        return UNDECIDED not in static_statuses | run_statuses and NOT_RUN not in run_statuses
