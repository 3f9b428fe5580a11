"""The oracle, which decides whether a mutant changes a result without consulting `verify` or the kernel's reference.

It runs the `cpu` builds of the mutant and of the original kernel in torch_xla, with its own inputs and comparison.
"""

import functools
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pallas_aot.numerics.evaluation import run_programs
from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.signatures import Signature, TensorSpec
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.revisions import open_revision, read_artifact
from pallas_aot.registry.stores import DirectoryStore
from pallas_aot.registry.traversal import SignatureRow, iter_signature_rows, read_check

_INPUT_SCALES = 0.25, 0.25, 1.0, 4.0  # The standard deviation of the floats in each input set.
_MIN_ROUNDING_ERROR = 1e-5  # An f32 sum in another order can differ by much more than its last bits.


class Output(NamedTuple):
    """The `values` of an output or gradient, and the relative error that rounding to its dtype explains."""

    values: np.ndarray
    rounding_error: float


class BuiltKernel(NamedTuple):
    """The kernel `name` in the directory `registry`."""

    registry: Path
    name: str

    def list_cpu_rows(self) -> list[SignatureRow]:
        """Return the kernel's signatures for the cpu target."""
        return list(iter_signature_rows(open_revision(DirectoryStore(self.registry)), [CPU], self.name))

    def read_cpu_artifacts(self) -> list[Artifact]:
        """Return the kernel's artifacts for the cpu target."""
        return [read_artifact(DirectoryStore(self.registry), row.entry.artifact) for row in self.list_cpu_rows()]


def measure_change(actual: np.ndarray, expected: Output) -> float:
    """Return the largest relative difference of an element, or 0 if rounding explains every difference.

    A difference is relative to the expected element, or to the median nonzero magnitude if that is larger.
    """
    is_finite = np.isfinite(expected.values)
    if actual.shape != is_finite.shape or not np.array_equal(np.isfinite(actual), is_finite):
        return math.inf
    magnitudes = np.abs(expected.values[is_finite])
    median = np.median(magnitudes[magnitudes > 0]) if magnitudes.any() else 1.0
    differences = np.abs(actual[is_finite] - expected.values[is_finite]) / np.maximum(magnitudes, median)
    largest_difference = float(differences.max(initial=0))
    return largest_difference if largest_difference > expected.rounding_error else 0.0


def _draw_array(generator: np.random.Generator, spec: TensorSpec, scale: float) -> np.ndarray:
    if DTYPES[spec.dtype].is_inexact:
        return np.asarray(generator.standard_normal(spec.shape) * scale)
    # Only 8-bit integers are certain to be data. Any other integer may be an index, for which 0 and 1 are safest.
    low, high = {"i8": (-128, 128), "u8": (0, 256)}.get(spec.dtype, (0, 2))
    return np.asarray(generator.integers(low, high, spec.shape))


def _compute_outputs(kernel: BuiltKernel) -> Iterator[Output]:
    """Yield each output and gradient of `kernel`, for each signature and input set."""
    import torch

    from pallas_aot.runtime.device.runner import DeviceRunner

    store = DirectoryStore(kernel.registry)
    runner = DeviceRunner(store)
    for row, artifact in zip(kernel.list_cpu_rows(), kernel.read_cpu_artifacts()):
        specs = list(Signature.from_key(row.key).get_tensor_specs().values())
        cotangent_specs = [artifact.outputs[index] for index in artifact.gradient.outputs] if artifact.gradient else []
        check = read_check(store, row.entry.check)
        sampled_specs = [specs[index] for index in check.sampled]
        sampled = dict(zip(check.sampled, runner.run_program(check.sample, [], sampled_specs))) if check.sample else {}
        for seed, scale in enumerate(_INPUT_SCALES):
            generator = np.random.default_rng(seed)
            tensors = [
                sampled[index]
                if index in sampled
                else runner.to_device(_draw_array(generator, spec, scale), spec.dtype)
                for index, spec in enumerate(specs + cotangent_specs)
            ]
            results = run_programs(runner, artifact, tensors[: len(specs)], tensors[len(specs) :])
            for tensor, values in zip(results, runner.to_host(results)):
                is_inexact = tensor.is_floating_point() or tensor.is_complex()
                yield Output(values, max(2 * torch.finfo(tensor.dtype).eps, _MIN_ROUNDING_ERROR) if is_inexact else 0)


@functools.cache
def _get_original_outputs(kernel: BuiltKernel) -> Sequence[Output]:
    return list(_compute_outputs(kernel))


def _serve_comparisons(connection: Connection) -> None:
    """Reply to each pair of kernels twice: after running the original, and with the change that the mutant causes."""
    os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    while True:
        original, mutant = connection.recv()
        expected_outputs = _get_original_outputs(original)
        connection.send(None)
        pairs = zip(_compute_outputs(mutant), expected_outputs)
        connection.send(max(measure_change(actual.values, expected) for actual, expected in pairs))


class Oracle:
    """The comparison of built kernels. It runs in a child process, because a mutant may never terminate."""

    def __init__(self, timeout: int) -> None:
        self._timeout = timeout
        self._connection: Connection | None = None

    def compare_kernels(self, original: BuiltKernel, mutant: BuiltKernel) -> float:
        """Return the largest `measure_change` of an output of `mutant`, or infinity if it exceeds the timeout."""
        if self._connection is None:
            context = multiprocessing.get_context("spawn")
            self._connection, child_connection = context.Pipe()
            self._process = context.Process(target=_serve_comparisons, args=[child_connection], daemon=True)
            self._process.start()
            child_connection.close()
        self._connection.send((original, mutant))
        self._connection.recv()
        if self._connection.poll(self._timeout):
            return self._connection.recv()
        self.close()
        return math.inf

    def close(self) -> None:
        """Terminate the child process, if there is one."""
        if self._connection:
            self._process.kill()
            self._process.join()
            self._connection = None
