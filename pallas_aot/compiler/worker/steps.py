"""The operations that run in a fork of a trace session, and the proxy that calls them.

Each step only prepares its arguments and delegates to `frontend/`, `lowering/` or `run/execution.py`.
"""

import contextlib
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_aot.compiler.cache.dependencies import DependencySet
from pallas_aot.compiler.manifest.types import FunctionRole, KernelSettings
from pallas_aot.compiler.mosaic.executor import use_alternate_fill
from pallas_aot.compiler.protocol import KernelInfo, MissingFunctions
from pallas_aot.compiler.worker.errors import StepError, is_out_of_memory
from pallas_aot.compiler.worker.frontend.kernel_loader import import_kernel
from pallas_aot.compiler.worker.frontend.references import match_outputs
from pallas_aot.compiler.worker.frontend.tracing import Traceable, trace_call, trace_gradient, trace_sample
from pallas_aot.compiler.worker.isolation.dependency_tracker import DependencyTracker, UntrackedStore
from pallas_aot.compiler.worker.isolation.fork_runner import ForkRunner
from pallas_aot.compiler.worker.isolation.module_state import compute_state_digest
from pallas_aot.compiler.worker.jax_patches.target import TargetContext
from pallas_aot.compiler.worker.lowering.cpu_translation import translate_for_cpu
from pallas_aot.compiler.worker.lowering.export_stablehlo import export_stablehlo
from pallas_aot.compiler.worker.lowering.ir_dump import DumpDirectory
from pallas_aot.compiler.worker.lowering.pipeline import Lowerer
from pallas_aot.compiler.worker.run.execution import (
    ArtifactRunResult,
    ExecutorRunner,
    execute_artifact,
    run_reference_eagerly,
)
from pallas_aot.ipc.dependency import Dependency
from pallas_aot.numerics.evaluation import NamedArrays, make_inputs
from pallas_aot.payloads.artifacts import Artifact, Check, Program
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import DeviceGeometry
from pallas_aot.registry.stores import Store

_NO_DERIVATIVE_HINT = (
    "JAX cannot differentiate a Pallas call: give the function a `jax.custom_vjp`, or remove `grad` from the manifest."
)


class TraceSpec(NamedTuple):
    """The function, signature and options of one trace.

    Attributes:
        role: Which of the kernel's functions to trace.
        signature_key: The key of the signature to trace.
        matmul_precision: The default precision of matrix products, or None for JAX's default.
        keep_locations: Whether the payloads keep their MLIR source locations.
        enable_debug_checks: Whether to lower `pl.debug_check` even if the kernel does not enable it.
        kernel_artifact: For a reference, the artifact whose outputs it must match.
        dump_directory: The absolute path of the directory for IR dumps, or None for no dumps. Each program gets a
            subdirectory: `call`, `forward`, `backward` or `sample`, inside `reference` for the reference's programs.
    """

    role: FunctionRole
    signature_key: str
    matmul_precision: str | None
    keep_locations: bool = False
    enable_debug_checks: bool = False
    kernel_artifact: Artifact | None = None
    dump_directory: str | None = None

    def to_reference_spec(self, kernel: Artifact) -> "TraceSpec":
        """Return the spec that traces the reference at the highest precision, with the outputs of `kernel`."""
        return self._replace(role="reference", matmul_precision="highest", kernel_artifact=kernel)


@dataclass(frozen=True)
class StepResult:
    """The return value or error of one step, with the dependencies and warnings that the step added."""

    return_value: Any
    error: StepError | RegistryError | None
    dependencies: dict[Dependency, str]
    is_chip_dependent: bool
    warnings: list[str]


class Steps:
    """The operations that run kernel code. `StepRunner` sends them to a fork by method name."""

    def __init__(
        self, settings: KernelSettings, target_context: TargetContext, store: Store, tracker: DependencyTracker
    ) -> None:
        self._settings = settings
        self._target_context = target_context
        self._store = store
        self._tracker = tracker
        self._preloaded_modules = set(sys.modules)
        self._warnings: list[str] = []
        self._is_loaded = False
        self._import_error: StepError | None = None
        warnings.showwarning = lambda *warning: self._warnings.append(warnings.formatwarning(*warning[:4]))

    def load_kernel(self) -> None:
        """Import the kernel's modules. An import error is saved, and every later step reports it."""
        try:
            self._kernel = import_kernel(self._settings)
        except (Exception, SystemExit) as error:
            self._import_error = StepError.from_exception(error)
        self._is_loaded = True
        self._initial_state_digest = self._compute_state_digest()

    def run_step(self, step: Callable[["Steps"], object]) -> StepResult:
        """Call `step` on this object, and return its value or its error in picklable form."""
        if not self._is_loaded:
            self.load_kernel()
        return_value = None
        reported_error: StepError | RegistryError | None = self._import_error
        try:
            if self._import_error is None:
                return_value = step(self)
        except RegistryError as error:
            reported_error = error
        except (Exception, SystemExit) as error:
            reported_error = StepError.from_exception(error)
            if self._target_context.has_differentiated_pallas_call:
                reported_error = reported_error.prepend_context(_NO_DERIVATIVE_HINT)
        step_result = StepResult(
            return_value,
            reported_error,
            self._tracker.take_new_dependencies(),
            self._target_context.device.is_chip_queried,
            self._warnings,
        )
        self._warnings = []
        return step_result

    def reset_and_check_state(self) -> bool:
        """Clear JAX's caches, and return whether the modules' state is still as it was after the import.

        The fork calls this after it has replied, so that the compiler does not wait for it.
        """
        self._target_context.clear_caches()
        return self._initial_state_digest is not None and self._compute_state_digest() == self._initial_state_digest

    def get_kernel_info(self) -> KernelInfo | MissingFunctions:
        """Return the kernel's parameters and settings, or the functions that could not be found."""
        return self._kernel.info

    def trace_call(self, trace_spec: TraceSpec) -> Artifact:
        """Trace and lower the call program."""
        with self._prepare_trace(trace_spec) as arguments:
            return trace_call(*arguments)

    def trace_gradient(self, trace_spec: TraceSpec) -> Artifact | None:
        """Trace and lower the forward and backward programs. Return None if there is nothing to differentiate."""
        assert isinstance(self._kernel.info, KernelInfo)
        with self._prepare_trace(trace_spec) as arguments:
            return trace_gradient(*arguments, self._kernel.info.grad)

    def trace_gradient_if_differentiable(self, trace_spec: TraceSpec) -> Artifact | None:
        """Return the result of `trace_gradient`, or None if JAX cannot differentiate the function."""
        try:
            return self.trace_gradient(trace_spec)
        # JAX raises any of these errors for a function without a derivative.
        except (ValueError, TypeError, NotImplementedError) as error:
            if is_out_of_memory(error):
                raise
            return None

    def trace_sample(self, trace_spec: TraceSpec) -> Check:
        """Trace and lower the `sample` function, which generates the inputs of a check."""
        with self._prepare_trace(trace_spec) as arguments:
            return trace_sample(*arguments)

    def translate_artifact(
        self, artifact: Artifact, geometry: DeviceGeometry, dump_directory: str | None = None
    ) -> Artifact:
        """Translate every program of `artifact` for the cpu target. IR dumps go to `dump_directory`/KIND."""
        return _map_named_programs(
            artifact, lambda program, name: self.translate_program(program, geometry, dump_directory, name)
        )

    def translate_program(
        self, program: Program, geometry: DeviceGeometry, dump_directory: str | None = None, name: str = "sample"
    ) -> Program:
        """Translate one program for the cpu target. Its IR dumps go to the subdirectory `name` of `dump_directory`."""
        return translate_for_cpu(
            program,
            name,
            target_context=self._target_context,
            store=self._store,
            geometry=geometry,
            dump_directory=self._make_dump_directory(dump_directory),
        )

    def add_stablehlo(
        self, artifact: Artifact, check: Check, version: str, dump_directory: str | None = None
    ) -> tuple[Artifact, Check]:
        """Export every program of `artifact` and `check` as StableHLO of `version`, for torch_tpu."""
        root = self._make_dump_directory(dump_directory)

        def export_program(program: Program, name: str) -> Program:
            return export_stablehlo(program, self._store, version, root.get_subdirectory(name))

        if check.reference:
            reference = _map_named_programs(
                check.reference, lambda program, name: export_program(program, f"reference/{name}")
            )
            check = check._replace(reference=reference)
        if check.sample:
            check = check._replace(sample=export_program(check.sample, "sample"))
        return _map_named_programs(artifact, export_program), check

    def make_inputs(self, directory: Path, key: str, check: Check) -> list[np.ndarray]:
        """Generate the inputs for the signature `key`: random values, and those of the check's `sample`."""
        return make_inputs(ExecutorRunner(UntrackedStore(directory, self._tracker)), Signature.from_key(key), check)

    def execute_artifact(
        self, directory: Path, artifact: Artifact, key: str, inputs: list[np.ndarray], geometry: DeviceGeometry
    ) -> ArtifactRunResult:
        """Run `artifact` on the Mosaic executor, with blobs from the store in `directory`."""
        # Clearing the caches frees the code that JAX compiled for earlier signatures.
        self._target_context.begin_trace()
        runner = ExecutorRunner(UntrackedStore(directory, self._tracker), geometry)
        return execute_artifact(runner, artifact, Signature.from_key(key), inputs)

    def execute_with_alternate_fill(
        self, directory: Path, artifact: Artifact, key: str, inputs: list[np.ndarray], geometry: DeviceGeometry
    ) -> NamedArrays:
        """Return the values of `execute_artifact` when uninitialized memory holds an ordinary value instead of NaN."""
        with use_alternate_fill():
            return self.execute_artifact(directory, artifact, key, inputs, geometry).values

    def run_reference(self, trace_spec: TraceSpec, artifact: Artifact, inputs: list[np.ndarray]) -> NamedArrays:
        """Run the reference eagerly, and return its value for each output and gradient of `artifact`."""
        with self._prepare_trace(trace_spec) as (_, reference, signature):
            return run_reference_eagerly(reference, ExecutorRunner(self._store), artifact, signature, inputs)

    @contextlib.contextmanager
    def _prepare_trace(self, trace_spec: TraceSpec) -> Iterator[tuple[Lowerer, Traceable, Signature]]:
        """Apply the options of `trace_spec`, and yield the lowerer, the function to trace and its signature."""
        self._target_context.begin_trace(keep_locations=trace_spec.keep_locations)
        signature = Signature.from_key(trace_spec.signature_key)
        binder = self._kernel.binders[trace_spec.role]
        # A reference or a sample need not accept the tuned parameters.
        assert isinstance(self._kernel.info, KernelInfo)
        tuned_names = {*self._settings.tuned, *(name for config in self._kernel.info.candidates for name in config)}
        omitted_names = [name for name in tuned_names if not binder.has_parameter(name)]
        call_signature = Signature(
            signature.args, {name: value for name, value in signature.static.items() if name not in omitted_names}
        )
        function: Traceable = functools.partial(binder.call_function, self._kernel.binders["function"], call_signature)
        if trace_spec.kernel_artifact:
            function = match_outputs(function, trace_spec.kernel_artifact)
        dump_directory = self._make_dump_directory(trace_spec.dump_directory)
        if trace_spec.role == "reference":
            dump_directory = dump_directory.get_subdirectory("reference")
        with contextlib.ExitStack() as stack:
            if trace_spec.matmul_precision:
                stack.enter_context(jax.default_matmul_precision(trace_spec.matmul_precision))
            if trace_spec.enable_debug_checks:
                stack.enter_context(pl.enable_debug_checks(True))
            yield Lowerer(self._target_context, self._store, "tpu", dump_directory), function, signature

    def _make_dump_directory(self, path: str | None) -> DumpDirectory:
        return DumpDirectory(Path(path) if path else None, self._tracker.pause_tracking)

    def _compute_state_digest(self) -> bytes | None:
        with self._tracker.pause_tracking():
            return compute_state_digest(self._preloaded_modules)


def _map_named_programs(artifact: Artifact, transform: Callable[[Program, str], Program]) -> Artifact:
    """Map each program of `artifact` to `transform(program, kind)`. A shared program gets the first of its kinds."""
    kinds = {program: kind for kind, program in reversed(artifact.get_programs().items())}
    return artifact.map_programs(lambda program: transform(program, kinds[program]))


T = TypeVar("T")
P = ParamSpec("P")


class StepRunner:
    """A proxy that runs methods of `Steps` in a fork, and accumulates their dependencies and warnings."""

    def __init__(self, fork_runner: ForkRunner[Callable[[Steps], object], StepResult], timeout: int) -> None:
        self._fork_runner = fork_runner
        self._timeout = timeout
        self.dependencies = DependencySet()
        self.is_chip_dependent = False
        self.warnings: list[str] = []

    def __call__(self, step: Callable[Concatenate[Steps, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `step`, a method of `Steps`, in a fork. Raises the step's `StepError` or `RegistryError`."""
        step_result = self._fork_runner.run_task(operator.methodcaller(step.__name__, *args, **kwargs), self._timeout)
        self.dependencies.merge(step_result.dependencies)
        self.is_chip_dependent |= step_result.is_chip_dependent
        self.warnings += step_result.warnings
        if step_result.error:
            raise step_result.error
        return step_result.return_value
