"""The worker session for one kernel and one TPU target. It runs the kernel's code only in forked processes."""

import os
import random
import sys
import warnings
from pathlib import Path

import jax
import jaxlib
import numpy.random

from pallas_aot.compiler.protocol import (
    Handshake,
    InspectRequest,
    KernelInfo,
    MissingFunctions,
    ReadRequest,
    RequestEnvelope,
    RunRequest,
    TraceConfig,
    TraceReply,
    TraceRequest,
    TraceResult,
    TraceSessionRequest,
    TranslateRequest,
)
from pallas_aot.compiler.worker.entry_builder import EntryBuilder
from pallas_aot.compiler.worker.errors import StepError
from pallas_aot.compiler.worker.frontend.importer import add_fallback_package
from pallas_aot.compiler.worker.isolation.dependency_tracker import (
    DependencyTracker,
    UntrackedStore,
    list_environment_dependencies,
)
from pallas_aot.compiler.worker.isolation.fork_runner import ForkRunner
from pallas_aot.compiler.worker.jax_patches.target import TargetContext, install_common_patches
from pallas_aot.compiler.worker.run.run_check import ExecutionChecker
from pallas_aot.compiler.worker.steps import StepRunner, Steps, TraceSpec
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.targets import CHIPS


def start_worker() -> Handshake:
    """Install the JAX patches that all targets share, and return the handshake."""
    install_common_patches()
    return Handshake(jax.__version__, jaxlib.__version__, list_environment_dependencies())


def _enter_project(config: TraceConfig) -> None:
    """Set the working directory, environment and random seeds, so that they are the same on every machine."""
    os.chdir(config.manifest_directory)
    sys.path.insert(0, config.manifest_directory)
    os.environ.clear()
    os.environ.update(config.env)
    # Code that sets no seed gets the same random numbers in every trace and every build.
    random.seed(0)
    numpy.random.seed(0)
    # `default_rng()` takes its seed from `randbits`.
    numpy.random.bit_generator.randbits = random.Random(1).getrandbits
    if config.torch_xla:
        add_fallback_package("torch_xla", config.torch_xla)
    # Make a 64-bit dtype an error. By default, JAX warns and truncates the dtype to 32 bits.
    warnings.filterwarnings("error", message="Explicitly requested dtype")


def create_session(config: TraceConfig) -> "TraceSession":
    """Return the request handler for a process that `server.py` has just forked."""
    return TraceSession(config)


class TraceSession:
    """The `WorkerSession` that serves inspect, trace, translate and run requests for one kernel and target."""

    def __init__(self, config: TraceConfig) -> None:
        _enter_project(config)
        self._config = config
        self._chip = CHIPS[config.chip]
        (options,) = [options for options in config.lowering_options if options.jax == jax.__version__]
        target_context = TargetContext(self._chip, options)
        self._tracker = DependencyTracker()
        self._cache = UntrackedStore(Path(config.cache_directory), self._tracker)
        self._steps = Steps(config.settings, target_context, self._cache, self._tracker)
        self._fork_runner = ForkRunner(
            self._steps.run_step, self._steps.reset_and_check_state, self._tracker.pause_tracking
        )
        self._kernel_info: KernelInfo | MissingFunctions | None = None
        self._is_preloaded = False
        self._is_chip_dependent = False

    def handle_request(self, envelope: RequestEnvelope) -> TraceReply:
        """Serve one request, and return its result with the dependencies that it added."""
        assert not isinstance(envelope.request, ReadRequest)
        if not self._is_preloaded:
            self._is_preloaded = True
            self._fork_runner.preload_if_fork_safe(self._steps.load_kernel, envelope.timeout)
        run_step = StepRunner(self._fork_runner, envelope.timeout)
        result: TraceResult | RegistryError
        try:
            result = self._dispatch_request(envelope.request, run_step)
        except RegistryError as error:
            result = error
        except StepError as error:
            result = error.failure
        self._is_chip_dependent |= run_step.is_chip_dependent
        return TraceReply(result, run_step.dependencies.fingerprints, self._is_chip_dependent, tuple(run_step.warnings))

    def _dispatch_request(self, request: TraceSessionRequest, run_step: StepRunner) -> TraceResult:
        if self._kernel_info is None:
            self._kernel_info = run_step(Steps.get_kernel_info)
        if isinstance(self._kernel_info, MissingFunctions):
            return self._kernel_info
        kernel_info = self._kernel_info._replace(stablehlo=self._config.stablehlo)
        if isinstance(request, InspectRequest):
            return kernel_info
        if isinstance(request, TraceRequest) and request.scope != "all":
            grad = kernel_info.grad if request.scope == "gradient" else ()
            kernel_info = kernel_info._replace(roles=("function",), tolerance=None, grad=grad)
        entry_builder = EntryBuilder(run_step, self._cache, kernel_info)
        keep_locations = self._config.purpose == "locate"
        trace_spec = TraceSpec("function", request.key, self._config.settings.precision, keep_locations=keep_locations)
        if isinstance(request, RunRequest):
            registry = UntrackedStore(Path(request.registry), self._tracker)
            partial_outputs = self._config.settings.partial_outputs
            checker = ExecutionChecker(entry_builder, registry, request, trace_spec, self._tracker, partial_outputs)
            return checker.run_check()
        trace_spec = trace_spec._replace(dump_directory=request.dump_directory)
        if isinstance(request, TranslateRequest):
            return entry_builder.translate_entry(request, trace_spec, self._chip.geometry)
        if request.scope == "gradient":
            return entry_builder.trace_gradient(trace_spec)
        return entry_builder.trace_entry(trace_spec)
