"""The numeric checks of `pallas-aot doctor --run`, which compare each signature's outputs with a reference."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from pallas_aot.numerics.comparison import compare_outputs
from pallas_aot.numerics.evaluation import NamedArrays, evaluate_artifact, make_inputs
from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.revisions import Revision, read_artifact
from pallas_aot.registry.stores import Store
from pallas_aot.registry.traversal import SignatureRow, iter_signature_rows, read_check
from pallas_aot.runtime.backends import get_current_backend
from pallas_aot.runtime.device.runner import XLA_ERRORS, DeviceRunner, format_error_summary
from pallas_aot.runtime.dispatch.binding import get_mesh_mismatch_reason


class NumericCheckResult(NamedTuple):
    """The result of checking the signature `row`, with an explanation for the user in `detail`."""

    row: SignatureRow
    status: Literal["passed", "failed", "not checked"]
    detail: str


def run_numeric_checks(revision: Revision, target: Target, kernel: str | None = None) -> Iterator[NumericCheckResult]:
    """Run each signature of `target` on this host, and yield its result. `kernel` limits this to one kernel."""
    store = revision.store
    cpu_rows = {}
    if target != CPU and CPU in revision.targets:
        cpu_rows = {(row.kernel, row.key): row for row in iter_signature_rows(revision, [CPU])}
    with _CpuProcess() as cpu_process:
        for row in iter_signature_rows(revision, [target], kernel):
            yield _run_check(store, row, cpu_rows.get((row.kernel, row.key)), cpu_process)


def _run_check(
    store: Store, row: SignatureRow, cpu_row: SignatureRow | None, cpu_process: "_CpuProcess"
) -> NumericCheckResult:
    """Compare one signature's outputs and gradients with its reference, or else with its `cpu` build.

    `cpu_row` is the `cpu` build of the same signature, if `row` belongs to a TPU target.
    """
    runner = DeviceRunner(store)
    signature = Signature.from_key(row.key)
    artifact = read_artifact(store, row.entry.artifact)
    check = read_check(store, row.entry.check)
    if artifact.call.devices:
        mismatch_reason = get_mesh_mismatch_reason(artifact.call.devices, get_current_backend())
        if mismatch_reason:
            return NumericCheckResult(row, "not checked", mismatch_reason)
    try:
        inputs = make_inputs(runner, signature, check)
    except XLA_ERRORS as error:
        return NumericCheckResult(
            row, "failed", f"input generation failed, so the kernel did not run: {format_error_summary(error)}"
        )
    try:
        actual = evaluate_artifact(runner, artifact, signature, inputs)
    except XLA_ERRORS as error:
        return NumericCheckResult(row, "failed", format_error_summary(error))
    run_summary = f"the kernel ran {'forward and backward' if artifact.gradient else 'forward'}"
    baseline_label = "its reference" if check.reference else "its cpu build"
    try:
        if check.reference:
            expected = evaluate_artifact(runner, check.reference, signature, inputs)
        elif cpu_row:
            expected = cpu_process.evaluate_artifact(
                runner, read_artifact(store, cpu_row.entry.artifact), signature, inputs
            )
        else:
            return NumericCheckResult(
                row, "not checked", f"{run_summary}, but {_describe_missing_baseline(artifact, row.target)}"
            )
    except XLA_ERRORS as error:
        return NumericCheckResult(
            row, "not checked", f"{run_summary}, but {baseline_label} did not: {format_error_summary(error)}"
        )
    comparison = compare_outputs(actual, expected, baseline_label, signature, check, on_tpu=row.target != CPU)
    return NumericCheckResult(row, "passed" if comparison.is_match else "failed", comparison.detail)


def _describe_missing_baseline(artifact: Artifact, target: Target) -> str:
    """Return why there is nothing to compare the outputs of `artifact` with."""
    cause = "it is built from its reference" if artifact.origin == "reference" else "no reference was built for it"
    return cause if target == CPU else f"{cause}, nor a cpu build"


class _CpuProcess(contextlib.ExitStack):
    """A child process that runs `cpu` builds, started on first use. One process can have only one XLA device type."""

    _pool: ProcessPoolExecutor | None = None

    def evaluate_artifact(
        self, runner: DeviceRunner, artifact: Artifact, signature: Signature, inputs: list[np.ndarray]
    ) -> NamedArrays:
        """Run the `cpu` build `artifact` on `inputs`, and return its outputs and gradients."""
        if not get_current_backend().HAS_CPU_DEVICE:  # A `cpu` build has no Mosaic calls, so the TPU can run it too.
            return evaluate_artifact(runner, artifact, signature, inputs)
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = self.enter_context(ProcessPoolExecutor(1, context, initializer=_select_cpu_device))
        try:
            return self._pool.submit(evaluate_artifact, runner, artifact, signature, inputs).result()
        except BrokenExecutor:  # The process died, perhaps for lack of memory. The next signature gets a new one.
            self._pool = None
            raise


def _select_cpu_device() -> None:
    os.environ["PJRT_DEVICE"] = "CPU"
