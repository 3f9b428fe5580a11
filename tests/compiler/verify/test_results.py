"""Tests of which verification reports satisfy `verify --strict`."""

import pytest

from pallas_aot.compiler.protocol import NOT_RUN, PASSED, UNDECIDED, CheckResult, RunResult
from pallas_aot.compiler.verify.results import PayloadReport, StaticCheckResults, VerificationReport


@pytest.mark.parametrize(
    ("compile_status", "run_status", "expected"),
    [
        (PASSED, PASSED, True),
        (NOT_RUN, PASSED, True),
        (UNDECIDED, PASSED, False),
        (PASSED, UNDECIDED, False),
        (PASSED, NOT_RUN, False),
    ],
)
def test_report_is_conclusive_unless_undecided_or_run_was_skipped(compile_status, run_status, expected):
    static_results = StaticCheckResults(CheckResult(PASSED), CheckResult(compile_status), CheckResult(PASSED))
    runs = {None: RunResult(CheckResult(run_status))}

    report = VerificationReport((PayloadReport(None, "kernel", static_results),), runs, is_complete=True)

    assert report.is_conclusive == expected
