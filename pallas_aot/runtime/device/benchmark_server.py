"""The benchmark server of `pallas-aot tune`, which checks and times candidates on the device.

It is a separate process because a candidate may crash it.
"""

import contextlib
import math
import signal
import statistics
import time

from pallas_aot.ipc.channel import Channel
from pallas_aot.ipc.messages import (
    BaselineRequest,
    BenchmarkRequest,
    BenchmarkSetup,
    DeviceInfo,
    Measurement,
    Rejection,
)
from pallas_aot.numerics.comparison import Comparison, compare_outputs
from pallas_aot.numerics.evaluation import NamedArrays, fetch_named_outputs, make_inputs, run_programs, transfer_inputs
from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.errors import PallasAotError, TargetError
from pallas_aot.payloads.signatures import Signature, TensorSpec
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.revisions import read_artifact
from pallas_aot.registry.stores import Store, open_store
from pallas_aot.registry.traversal import read_check
from pallas_aot.runtime.backends import get_current_backend
from pallas_aot.runtime.device.runner import XLA_ERRORS, DeviceRunner, format_error_summary
from pallas_aot.runtime.host import select_target

# The target duration of a timed batch of launches. They overlap, which hides most of the host overhead.
_BATCH_SECONDS = 0.03
_MAX_BATCH_SIZE = 50
_BATCH_COUNT = 7
# Maps a number of timed batches to a slowdown. Timing stops early if the candidate's fastest batch so far is that many
# times slower than the best candidate.
_EARLY_STOP_SLOWDOWN = {1: 5.0, 2: 2.0, 4: 1.3}


def main() -> None:
    """Serve the parent's baseline and benchmark requests until the channel closes."""
    channel = Channel[
        DeviceInfo | Measurement | Rejection | PallasAotError, BenchmarkSetup | BaselineRequest | BenchmarkRequest
    ].connect_to_parent()
    with contextlib.suppress(EOFError):
        setup = channel.receive()
        assert isinstance(setup, BenchmarkSetup)
        try:
            device_info = _open_device(setup)
        except PallasAotError as error:
            channel.send(error)
            return
        response: DeviceInfo | Measurement | Rejection = device_info
        while request := channel.send_request(response):
            signal.alarm(setup.timeout)
            try:
                if isinstance(request, BaselineRequest):
                    benchmark = _SignatureBenchmark(open_store(setup.cache_directory), device_info.target, request)
                    response = benchmark.baseline_result
                else:
                    assert isinstance(request, BenchmarkRequest)
                    response = benchmark.measure_candidate(request)
            except (*XLA_ERRORS, PallasAotError) as error:
                response = Rejection(f"failed on the device: {format_error_summary(error)}")
            signal.alarm(0)


def _open_device(setup: BenchmarkSetup) -> DeviceInfo:
    backend = get_current_backend()
    backend.prepare_runtime()
    host = backend.detect_host()
    target = select_target(host, list(setup.targets), setup.requested_target)
    if reason := host.get_target_mismatch_reason(target):
        raise TargetError(
            f"{target} cannot be tuned on {host}: the target {reason}. Run `pallas-aot tune` on a matching host."
        )
    return DeviceInfo(target, host.framework)


def _format_types(specs: tuple[TensorSpec, ...]) -> str:
    return f"({', '.join(map(str, specs))})"


class _SignatureBenchmark:
    """The inputs and expected values of one signature, against which candidates are checked and timed."""

    def __init__(self, store: Store, target: Target, request: BaselineRequest) -> None:
        self._store = store
        self._target = target
        self._backend = get_current_backend()
        self._device = DeviceRunner(store)
        self._signature = Signature.from_key(request.key)
        self._check = read_check(store, request.entry.check)
        artifact = read_artifact(store, request.entry.artifact)
        host_inputs = make_inputs(self._device, self._signature, self._check)
        self._inputs = transfer_inputs(self._device, artifact, self._signature, host_inputs)
        if device_tensors := [tensor for tensors in self._inputs for tensor in tensors]:
            self._backend.launch_computation(device_tensors, wait=True)
        if request.is_reference:
            self._baseline_description = "its reference"
            self._mismatch_label = "wrong"
            artifact = self._check.reference or artifact
        else:  # Without a reference, a mismatch does not show which of two candidates is incorrect.
            self._baseline_description = "the first candidate"
            self._mismatch_label = "disagrees"
        self._expected_values = self._compute_values(artifact)
        self._expected_types = artifact.outputs
        self.baseline_result = (
            self._measure_artifact(artifact, None) if request.is_reference else self._check_baseline_candidate()
        )

    def _check_baseline_candidate(self) -> Measurement | Rejection:
        """Reject the baseline candidate if its values contain NaN, so that the next one becomes the baseline."""
        comparison = self._compare_values(self._expected_values)
        return Rejection(f"wrong: {comparison.detail}") if comparison.has_nan else Measurement(0.0, 0)

    def measure_candidate(self, request: BenchmarkRequest) -> Measurement | Rejection:
        """Time a candidate, or reject it if its outputs differ from those of the baseline."""
        artifact = read_artifact(self._store, request.entry.artifact)
        if artifact.outputs != self._expected_types:
            detail = (
                f"the output types are {_format_types(artifact.outputs)}, "
                f"but {self._baseline_description} has {_format_types(self._expected_types)}"
            )
            return Rejection(f"{self._mismatch_label}: {detail}", is_mismatch=True)
        comparison = self._compare_values(self._compute_values(artifact))
        if comparison.has_nan:
            return Rejection(f"wrong: {comparison.detail}")
        if not comparison.is_match:
            return Rejection(f"{self._mismatch_label}: {comparison.detail}", is_mismatch=True)
        return self._measure_artifact(artifact, request.best_seconds)

    def _compare_values(self, actual: NamedArrays) -> Comparison:
        return compare_outputs(
            actual,
            self._expected_values,
            self._baseline_description,
            self._signature,
            self._check,
            on_tpu=self._target != CPU,
        )

    def _compute_values(self, artifact: Artifact) -> NamedArrays:
        outputs = run_programs(self._device, artifact, *self._inputs)
        return fetch_named_outputs(self._device, artifact, self._signature, outputs)

    def _time_batch(self, artifact: Artifact, batch_size: int) -> float:
        """Launch `artifact` `batch_size` times, and return the mean seconds per launch."""
        start_time = time.perf_counter()
        for index in range(batch_size):
            is_last = index == batch_size - 1
            self._backend.launch_computation(run_programs(self._device, artifact, *self._inputs), wait=is_last)
        return (time.perf_counter() - start_time) / batch_size

    def _measure_artifact(self, artifact: Artifact, best_seconds: float | None) -> Measurement:
        """Return the median time of `artifact`. Timing stops early if it is far above `best_seconds`."""
        self._time_batch(artifact, 1)  # The first launch may include compilation, so its time is discarded.
        batch_size = min(_MAX_BATCH_SIZE, math.ceil(_BATCH_SECONDS / self._time_batch(artifact, 1)))
        batch_seconds: list[float] = []
        while len(batch_seconds) < _BATCH_COUNT:
            batch_seconds.append(self._time_batch(artifact, batch_size))
            max_slowdown = _EARLY_STOP_SLOWDOWN.get(len(batch_seconds), math.inf)
            if best_seconds and min(batch_seconds) > best_seconds * max_slowdown:
                break
        return Measurement(
            seconds=statistics.median(batch_seconds),
            run_count=batch_size * len(batch_seconds),
            is_stopped_early=len(batch_seconds) < _BATCH_COUNT,
        )
