"""The messages between the compiler and its workers. They are sent over an `ipc.channel.Channel`.

A session is a forked worker process that serves the requests for one `SessionConfig`.

compiler                         worker
SessionModule        ──▶
                     ◀──         Handshake, or ImportFailure
SessionConfig        ──▶         (forks the session)
                     ◀──         SessionReady, or SessionExit
RequestEnvelope      ──▶
                     ◀──         a reply, or SessionExit if the session crashed
...
None                 ──▶
                     ◀──         SessionExit
"""

from collections.abc import Mapping
from typing import Final, Literal, NamedTuple

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.manifest.types import FunctionRole, KernelSettings
from pallas_aot.compiler.toolchain.releases import LoweringOptions
from pallas_aot.ipc.dependency import Dependency
from pallas_aot.payloads.artifacts import Origin
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.parameters import Parameter
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import DeviceGeometry, Target

# The name of the module in `compiler.worker` that handles a worker's requests.
SessionModule = Literal["trace_session", "jaxlib_session"]


class Handshake(NamedTuple):
    """A worker's first message, sent after it has imported its session module.

    Attributes:
        jax: The worker's JAX version.
        jaxlib: The worker's jaxlib version.
        dependencies: The cache dependencies that identify the interpreter and its packages.
    """

    jax: str = ""
    jaxlib: str = ""
    dependencies: tuple[Dependency, ...] = ()


class ImportFailure(NamedTuple):
    """The message that replaces `Handshake` if the worker cannot import its session module.

    Attributes:
        reason: The text of the import error.
        jax: The JAX version, if JAX was imported but its internals are incompatible.
    """

    reason: str
    jax: str | None


class SessionReady(NamedTuple):
    """The message that a forked session is ready for requests."""


class SessionExit(NamedTuple):
    """The message that a session's process has exited.

    Attributes:
        status: The exit status, or the negated number of the signal that killed it.
    """

    status: int


class Failure(NamedTuple):
    """The result of a request that failed.

    Attributes:
        message: The error message for the user.
        frame: The source line that caused the error, if known.
        is_out_of_memory: Whether an allocation failed. Such a failure depends on the machine, so results that are
            derived from it are not cached.
    """

    message: str
    frame: SourceLocation | None = None
    is_out_of_memory: bool = False


CheckStatus = Literal["passed", "failed", "undecided", "not run"]
PASSED: Final = "passed"
FAILED: Final = "failed"
UNDECIDED: Final = "undecided"
NOT_RUN: Final = "not run"


class CheckResult(NamedTuple):
    """The result of one check of `pallas-aot verify`.

    Attributes:
        status: Whether the check passed, failed, was undecided or was not run.
        detail: The explanation for the user.
        frame: The source line that the result refers to, if known.
    """

    status: CheckStatus
    detail: str = ""
    frame: SourceLocation | None = None


# The messages of a trace session

# What a session is for. "build" traces the entries to store, "locate" keeps source locations in payloads to explain a
# failed check, and "run" serves `verify --run`. Each purpose has a separate cache, because a reference that runs
# eagerly may read files that no trace reads.
TracePurpose = Literal["build", "locate", "run"]


class TraceConfig(NamedTuple):
    """The configuration of a trace session, which serves one kernel on one TPU target.

    Attributes:
        settings: The kernel's settings from the manifest.
        manifest_directory: The directory that contains the manifest.
        env: The environment variables for the kernel's code.
        cache_directory: The store to which the session writes blobs.
        torch_xla: The path of torch_xla's `__init__.py`, for stock kernels that load its files in a builder that does
            not have it installed.
        purpose: What the session's results are used for.
        stablehlo: The StableHLO version in which to also store each program, or None for HLO only.
        chip: The name of the target's TPU generation.
        lowering_options: The options for each JAX release. The worker uses the options for its own JAX.
    """

    settings: KernelSettings
    manifest_directory: str
    env: tuple[tuple[str, str], ...]
    cache_directory: str
    torch_xla: str | None
    purpose: TracePurpose
    stablehlo: str | None
    chip: str
    lowering_options: tuple[LoweringOptions, ...]


# How much of a signature to trace. A build on a miss traces only what the caller runs: "call", or "gradient" for the
# forward and backward programs. A full build uses "all": all three programs, the sample and the reference.
TraceScope = Literal["call", "gradient", "all"]


class KernelTarget(NamedTuple):
    """A kernel's name and a target, which together select a trace session and a registry table."""

    kernel: str
    target: Target


class Job(NamedTuple):
    """One signature of a kernel on one target: the unit that is traced, cached and run.

    Attributes:
        kernel: The kernel's name.
        target: The target to build for.
        key: The signature key.
        scope: How much of the signature to trace.
    """

    kernel: str
    target: Target
    key: str
    scope: TraceScope = "all"

    @property
    def kernel_target(self) -> KernelTarget:
        """The job's kernel and target."""
        return KernelTarget(self.kernel, self.target)


class InspectRequest(NamedTuple):
    """A request to import the session's kernel and return its `KernelInfo`."""


class TraceRequest(NamedTuple):
    """A request to trace one signature on the session's target.

    Attributes:
        key: The signature key.
        scope: How much of the signature to trace.
        dump_directory: The absolute directory for IR dumps, or None to write none.
    """

    key: str
    scope: TraceScope = "all"
    dump_directory: str | None = None


class TracedEntry(NamedTuple):
    """The result of tracing or translating one signature.

    Attributes:
        entry: The table entry, whose blobs are in the cache.
        origin: How the entry's programs were produced.
        reference_failure: The error that kept the kernel's reference out of the entry's check, if any.
    """

    entry: Entry
    origin: Origin
    reference_failure: Failure | None = None


class TranslateRequest(NamedTuple):
    """A request to derive a signature's entry for the cpu target.

    Attributes:
        key: The signature key.
        source: The signature's entry on the session's TPU target.
        use_reference: Build the entry from the kernel's reference instead of its payloads.
        dump_directory: The absolute directory for IR dumps, or None to write none.
    """

    key: str
    source: TracedEntry
    use_reference: bool
    dump_directory: str | None = None


class RunRequest(NamedTuple):
    """A request to run a stored entry on the CPU, and compare its outputs with the reference.

    Attributes:
        key: The signature key.
        registry: The directory that contains the entry's blobs.
        entry: The entry to run.
        geometry: The device geometry of the target.
        cpu_model: For an entry of the cpu target, the TPU target that it was translated from.
        failure_path: The absolute path of the `.npz` file for the arrays of a failed run, or None to write none.
    """

    key: str
    registry: str
    entry: Entry
    geometry: DeviceGeometry
    cpu_model: Target | None = None
    failure_path: str | None = None


class RunResult(NamedTuple):
    """The result of a `RunRequest`.

    Attributes:
        check_result: The status and detail of the run.
        printed_lines: The output of `pl.debug_print`.
        is_reference_missing: Whether the run passed without a comparison, because the kernel has no reference.
    """

    check_result: CheckResult
    printed_lines: tuple[str, ...] = ()
    is_reference_missing: bool = False


class KernelInfo(NamedTuple):
    """The metadata that a worker obtains by importing a kernel.

    Attributes:
        parameters: The parameters of the kernel's function.
        stock: The stock kernel's name, or None for a user's kernel.
        jax: The worker's JAX version.
        frame: The location of the function's definition.
        roles: Which of "function", "reference" and "sample" the manifest or the stock kernel defines.
        grad: The names of the parameters for which gradients are built.
        tolerance: The tolerance of the comparison with the reference, or None for the default.
        candidates: The tuning candidates of a stock kernel.
        stablehlo: The StableHLO version in which programs are also stored, or None for HLO only.
    """

    parameters: tuple[Parameter, ...]
    stock: str | None
    jax: str
    frame: SourceLocation | None
    roles: tuple[FunctionRole, ...]
    grad: tuple[str, ...]
    tolerance: float | None
    candidates: tuple[Mapping[str, int | tuple[int, ...]], ...] = ()
    stablehlo: str | None = None


class MissingFunctions(NamedTuple):
    """The result of inspecting a kernel whose manifest entry names functions that do not exist.

    Attributes:
        messages: The error message for each missing function.
        parameters: The kernel's parameters, or None if the kernel's function itself is missing.
    """

    messages: Mapping[FunctionRole, str]
    parameters: tuple[Parameter, ...] | None

    def to_failure(self) -> Failure:
        """Return one `Failure` that contains all the messages."""
        return Failure("\n".join(self.messages.values()))


TraceSessionRequest = InspectRequest | TraceRequest | TranslateRequest | RunRequest
TraceResult = KernelInfo | MissingFunctions | TracedEntry | RunResult | Failure


class TraceReply(NamedTuple):
    """A trace session's reply to any request.

    Attributes:
        result: The result of the request, or the error from reading or writing a store.
        fingerprints: The fingerprints of the dependencies that the session has read.
        depends_on_chip: Whether the result may differ on another TPU generation.
        warnings: The warnings to show to the user.
    """

    result: TraceResult | RegistryError
    fingerprints: Mapping[Dependency, str]
    depends_on_chip: bool
    warnings: tuple[str, ...]


# The messages of a jaxlib session


class ReadConfig(NamedTuple):
    """The configuration of a jaxlib session, which has no settings."""


class ReadRequest(NamedTuple):
    """A request to disassemble or check a stored module.

    Attributes:
        step: "hlo" and "stablehlo" disassemble the module, and "mlir" the payload. "read" and "compile" check the
            payload.
        path: The file that contains the module.
        span: The start and end offsets of the payload in the module.
        generation: The TPU generation to compile for.
    """

    step: Literal["hlo", "stablehlo", "mlir", "read", "compile"]
    path: str
    span: tuple[int, int] = (0, 0)
    generation: int = 0


class ReadSuccess(NamedTuple):
    """The reply to a `ReadRequest` that succeeded. `text` is the disassembly, if the step produces one."""

    text: str = ""


class ReadFailure(NamedTuple):
    """The reply when jaxlib cannot parse or compile the input.

    Attributes:
        message: The error message from jaxlib.
        frame: The source line that the error refers to, if known.
        feature: The user-facing name of the unsupported feature, if it was recognized.
    """

    message: str
    frame: SourceLocation | None
    feature: str | None


class MalformedPayload(NamedTuple):
    """The reply for a payload that jaxlib can parse but no libtpu can compile."""

    message: str


class PassesUnavailable(NamedTuple):
    """The reply of a jaxlib that does not include the Mosaic compiler passes."""


ReadReply = ReadSuccess | ReadFailure | MalformedPayload | PassesUnavailable


WorkerRequest = TraceSessionRequest | ReadRequest


class RequestEnvelope(NamedTuple):
    """A request for the current session, with its timeout in seconds."""

    request: WorkerRequest
    timeout: int


SessionConfig = TraceConfig | ReadConfig
