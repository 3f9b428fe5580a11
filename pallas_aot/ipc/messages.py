"""The messages and records that the runtime and the compiler exchange to tune, record and build on a miss."""

from collections.abc import Mapping
from typing import NamedTuple

from pallas_aot.ipc.dependency import Dependency
from pallas_aot.payloads.parameters import Parameter
from pallas_aot.payloads.tables import Entry, Table
from pallas_aot.payloads.targets import Target


class BenchmarkSetup(NamedTuple):
    """The first request from `pallas-aot tune` to the benchmark server.

    Attributes:
        targets: The manifest's targets.
        requested_target: The target that the user selected, for a host that cannot detect its own.
        cache_directory: The directory that contains the blobs of the entries.
        timeout: The time limit in seconds for each request.
    """

    targets: tuple[Target, ...]
    requested_target: str | None
    cache_directory: str
    timeout: int


class DeviceInfo(NamedTuple):
    """The response to a `BenchmarkSetup`: the device's target, and the framework that drives the device."""

    target: Target
    runtime: str


class BaselineRequest(NamedTuple):
    """A request to generate a signature's inputs, and the expected outputs for subsequent benchmark requests.

    Attributes:
        key: The signature key.
        entry: The entry that computes the expected outputs.
        is_reference: Whether to run the entry's reference implementation rather than its artifact.
    """

    key: str
    entry: Entry
    is_reference: bool


class BenchmarkRequest(NamedTuple):
    """A request to check one candidate against the baseline and time it.

    Attributes:
        entry: The candidate's entry.
        best_seconds: The time of the fastest candidate so far, if any.
    """

    entry: Entry
    best_seconds: float | None


class Measurement(NamedTuple):
    """The timing of one candidate.

    Attributes:
        seconds: The time to run each of the candidate's programs once.
        run_count: The number of timed runs.
        is_stopped_early: Whether timing stopped because the candidate was clearly slower than the best.
    """

    seconds: float
    run_count: int
    is_stopped_early: bool = False


class Rejection(NamedTuple):
    """The reason that a candidate was excluded from autotuning."""

    reason: str
    # Whether the tuning candidate ran and returned no NaN, but its outputs differ from the expected outputs.
    is_mismatch: bool = False


class Sources(NamedTuple):
    """The settings with which a loaded registry builds missing signatures. Pickles depend on the field order.

    Attributes:
        manifest: The path of the manifest.
        python: The interpreter that has JAX, if the user specified one.
        journal: The directory in which `pallas-aot record` collects each `JournalRecord`.
        runtime: The framework of the loading process, "torch_xla" or "torch_tpu".
    """

    manifest: str
    python: str | None
    journal: str | None = None
    runtime: str = "torch_xla"


class RecordingConfig(NamedTuple):
    """The settings that `pallas-aot record` passes to the recorded program, as JSON in PALLAS_AOT_RECORDING.

    Attributes:
        registry: The real path of the registry whose calls are recorded.
        sources: The settings for building the recorded signatures.
    """

    registry: str
    sources: Sources


class JournalRecord(NamedTuple):
    """One line of a recording journal: a called signature, the arguments that needed gradients, or a parameter list.

    Attributes:
        kernel: The kernel's name.
        key: The key of a signature that was called.
        grad: The names of the arguments whose gradients were required.
        parameters: The function's parameters, with which `record` compares signatures without importing the kernel.
    """

    kernel: str
    key: str | None = None
    grad: tuple[str, ...] = ()
    parameters: tuple[Parameter, ...] = ()


class SourceSnapshot(NamedTuple):
    """The dependencies of one load's builds so far. The build server rejects further builds if they change.

    Attributes:
        fingerprints: The fingerprint of each dependency.
        kernel_digests: For each kernel, a digest of its entry in the manifest.
        builder_digest: A digest of the interpreter's path and the settings that all kernels share.
    """

    fingerprints: Mapping[Dependency, str]
    kernel_digests: Mapping[str, str]
    builder_digest: str | None = None

    def merge_with(self, other: "SourceSnapshot") -> "SourceSnapshot":
        """Return the union of both snapshots. `other` takes precedence, except for `builder_digest`."""
        return SourceSnapshot(
            fingerprints={**self.fingerprints, **other.fingerprints},
            kernel_digests={**self.kernel_digests, **other.kernel_digests},
            builder_digest=self.builder_digest or other.builder_digest,
        )


class InitRequest(NamedTuple):
    """The first request to a build server. A restarted server receives the snapshot of its predecessor."""

    sources: Sources
    snapshot: SourceSnapshot


class ManifestSummary(NamedTuple):
    """The response to an `InitRequest`."""

    kernels: Mapping[str, str | None]  # Maps each kernel name to the name of its stock kernel, or None.
    skipped_on_cpu: tuple[str, ...]
    stock: tuple[str, ...]
    targets: tuple[Target, ...]


class BuildRequest(NamedTuple):
    """A request to the build server for signatures of one kernel on one target.

    Attributes:
        kernel: The kernel's name.
        target: The target to build for.
        keys: The signature keys. If empty, the response has the declared signatures that are already cached.
        needs_gradient: Whether the forward and backward programs are needed now, rather than the call program.
        translate: If false, a recording on the cpu target receives the TPU entries, and uses only their shapes.
    """

    kernel: str
    target: Target
    keys: tuple[str, ...]
    needs_gradient: bool
    translate: bool = False


class BuildResponse(NamedTuple):
    """The response to a `BuildRequest`.

    Attributes:
        table: The built entries.
        cache_directory: The directory that contains the table's blobs.
        declared_keys: For a request with no keys, the keys that the manifest declares, whether built or not.
        is_partial: Whether entries may omit programs that were not requested. The forward program then substitutes for
            a missing call program.
        snapshot_delta: The dependencies that earlier responses did not report.
    """

    table: Table
    cache_directory: str
    declared_keys: tuple[str, ...]
    is_partial: bool
    snapshot_delta: SourceSnapshot
