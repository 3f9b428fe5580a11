"""Benchmarks of `pallas-aot verify --run`."""

import functools
import json
import shutil
import signal
import sys
import uuid

import workloads
from harness import BENCHMARKS_DIRECTORY, SMOKE_COUNTS, Harness, ProcessError, Usage
from internals import install_jax_environment
from report import format_duration, print_header, print_row

_JAX_VERSION = "0.12.1"
_LIBTPU_VERSION = "0.0.53"
# A process that used less CPU time than this fraction of its wall time was blocked, so its timeout bounds nothing.
_MIN_BUSY_FRACTION = 0.25


class NoMeasurementError(Exception):
    """A process did not complete the check. The message replaces its time in the table."""


@functools.cache
def _install_jax() -> str:
    return install_jax_environment(f"peers-jax-{_JAX_VERSION}", [f"jax=={_JAX_VERSION}"])[0]


def _time_verify(harness: Harness, workload: workloads.VerifyWorkload) -> Usage:
    """Build `workload`, and time `verify --run` with no cached result. Raise NoMeasurementError unless it passes."""
    manifest = workloads.make_manifest({"kernel": (workload.function, [workload.call])}, ["v6e"])
    manifest["targets"] = {"libtpu": _LIBTPU_VERSION, "tpu": "v6e"}
    if workload.reference:
        manifest["kernels"]["kernel"]["reference"] = workload.reference
    shutil.copy(BENCHMARKS_DIRECTORY / "dma_kernels.py", harness.directory)
    # A new name invalidates the cached run results.
    arguments = harness.write_manifest(f"verify-{uuid.uuid4()}", manifest), "--python", _install_jax()
    harness.time_cli("build", *arguments)
    harness.time_cli("verify", *arguments)  # The first `verify` installs the jaxlib that parses the payloads.
    shutil.rmtree(harness.directory / "cache/verified")
    report_path = harness.directory / "report.json"
    try:
        usage = harness.time_cli("verify", "--run", "--json", *arguments, stdout_path=report_path)
    except ProcessError as error:
        if not report_path.read_text():
            raise
        usage = error.usage
    for item in json.loads(report_path.read_text()):
        run = item["checks"]["run"]
        if run["status"] != "passed":
            raise NoMeasurementError(f"{run['status']}: {run['detail'].splitlines()[0]}")
    return usage


def _time_interpreter(harness: Harness, kernel: str) -> tuple[Usage, bool]:
    """Return the usage of `interpreter_check.py` for `kernel`, and whether it reached the timeout."""
    size = "smoke" if harness.counts == SMOKE_COUNTS else "full"
    command = _install_jax(), BENCHMARKS_DIRECTORY / "interpreter_check.py", kernel, size, harness.interpreter_timeout
    env = {"PYTHONPATH": str(BENCHMARKS_DIRECTORY.parent), "JAX_PLATFORMS": "cpu"}
    try:
        return harness.time_process(*command, env=env), False
    except ProcessError as error:
        if error.status != -signal.SIGALRM:
            print(error, file=sys.stderr)
            raise NoMeasurementError(f"failed with exit status {error.status}") from error
        if error.cpu_seconds < _MIN_BUSY_FRACTION * error.usage.seconds:
            raise NoMeasurementError(f"blocked until the timeout of {harness.interpreter_timeout} s") from error
        return error.usage, True


def _compare_with_interpreter(harness: Harness, kernel: str) -> None:
    workload = workloads.make_verify_workload(kernel, is_smoke=harness.counts == SMOKE_COUNTS)
    usage = None
    try:
        usage = _time_verify(harness, workload)
        verify_cell = format_duration(usage.seconds)
    except NoMeasurementError as error:
        verify_cell = str(error)
    try:
        baseline, is_lower_bound = _time_interpreter(harness, kernel)
    except NoMeasurementError as error:
        print_row(kernel, verify_cell, error, "")
        return
    prefix = "over " if is_lower_bound else ""
    ratio = f"{prefix}{baseline.seconds / usage.seconds:,.1f}x faster" if usage else ""
    print_row(kernel, verify_cell, prefix + format_duration(baseline.seconds), ratio)


def benchmark_interpreter(harness: Harness) -> None:
    """Compare `verify --run` with JAX's TPU interpreter, as one process each."""
    print_header("`verify --run`, against JAX's TPU interpreter", "kernel", "pallas-aot", "interpreter", "ratio")
    for kernel in harness.verify_kernels:
        _compare_with_interpreter(harness, kernel)


def benchmark_unrolled_dmas(harness: Harness) -> None:
    """Measure how `verify --run` scales with the number of unrolled DMAs."""
    counts = harness.counts.unrolled_dmas
    print_header("`verify --run`, by unrolled DMAs", *(f"{count:,} DMAs" for count in counts), "ratio")
    small, large = harness.measure_medians(
        *(functools.partial(_time_verify, harness, workloads.make_dma_workload(count)) for count in counts)
    )
    print_row(format_duration(small.seconds), format_duration(large.seconds), f"{large.seconds / small.seconds:.1f}x")
