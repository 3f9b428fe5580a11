"""`pallas_aot.load`, and the `Kernels` mapping that it returns."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import UnknownKernelError, UsageError
from pallas_aot.payloads.formatting import format_suggestion, quote_name
from pallas_aot.payloads.serialization import decode_json
from pallas_aot.payloads.tables import Table
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.pointers import read_head, read_lockfile
from pallas_aot.registry.revisions import Revision, apply_to_revision
from pallas_aot.registry.stores import CacheStore, DirectoryStore, Location, Store, open_store
from pallas_aot.runtime.backends import get_current_backend
from pallas_aot.runtime.dispatch.executable import NAMESPACE
from pallas_aot.runtime.dispatch.executable_table import ExecutableTable, preload_tables
from pallas_aot.runtime.host import check_framework_modules, select_target
from pallas_aot.runtime.kernel import Kernel, get_kernel_impl
from pallas_aot.runtime.kernel_impl import KernelImpl
from pallas_aot.runtime.old_pickles import register_moved_classes

if TYPE_CHECKING:
    from pallas_aot.ipc.messages import Sources
    from pallas_aot.registry.stores.providers import StorageOptions
    from pallas_aot.runtime.build_client import BuildClient
    from pallas_aot.runtime.pickling import Reduction, State
    from pallas_aot.runtime.torch_ops.internals import OpOverloadPacket

StrPath = str | os.PathLike[str]
# The latest `Kernels` of each (revision, target), kept alive for a program that only runs a saved graph.
_latest_loads: dict[tuple[str, str], Kernels] = {}

register_moved_classes()


def load(
    registry: Location = "payloads",
    *,
    target: str | None = None,
    lock: Location | None = None,
    on_miss: Literal["error", "build"] = "error",
    manifest: StrPath | None = None,
    python: StrPath | None = None,
    storage_options: StorageOptions | None = None,
) -> Kernels:
    """Load the kernels of a registry for this host.

    Loading runs no code from the registry. It opens the device only if the PCI bus does not identify the chip, so it
    may precede `torch_xla.launch` and `use_spmd`. Each signature is read at its first call, or by `Kernels.preload`.

    Args:
        registry: A directory, a `.zip` file, an fsspec URL, or a resource from `importlib.resources.files`.
        target: A built target, such as "v6e" or "v6e/libtpu-0.0.21". The default is the target that matches this
            host's device and libtpu version.
        lock: A lockfile, as a path or a package resource. The revision that it pins is loaded instead of the
            registry's current revision.
        on_miss: The handling of a call whose signature is not built. "error" raises `UndeclaredCallError`. "build"
            builds the signature in a child process, and stores it in the build cache.
        manifest: The manifest for `on_miss="build"`. The default is `kernels.yaml`.
        python: An interpreter that has JAX, for `on_miss="build"`. The default is the manifest's builder.
        storage_options: Options that are passed to fsspec if `registry` is a URL.

    Returns:
        A read-only mapping from kernel name to `Kernel`.

    Raises:
        UsageError: An option is invalid, or conflicts with another.
        RegistryError: The registry is missing, unreachable, corrupt or in a newer format.
        LockError: The lockfile is missing or invalid, or the registry lacks the revision that it pins.
        TargetError: No built target matches this host or `target`.
        DeviceError: `XLA_USE_BF16` or another variable that makes torch_xla downcast tensors is set.
        MissingDependencyError: Neither torch_xla nor torch_tpu is usable, or the URL needs another package.
        ManifestError: `on_miss` is "build", and the manifest is missing or invalid.
    """
    if on_miss not in ("error", "build"):
        raise UsageError(f'Invalid on_miss {on_miss!r}. Expected "error" or "build".')
    if on_miss == "error" and (manifest or python):
        raise UsageError('`manifest` and `python` require on_miss="build", but on_miss is "error".')
    store = open_store(registry, storage_options, cached=True)
    build_sources = _resolve_build_sources(store, on_miss == "build", manifest, python)
    if build_sources and lock is not None:
        conflicting_option = "`pallas-aot record`" if build_sources.journal else 'on_miss="build"'
        raise UsageError(
            f"`lock` cannot be combined with {conflicting_option}, because a load that is pinned to a lockfile builds "
            "nothing. Remove one of the two."
        )
    if on_miss == "build" and (import_watcher := sys.modules.get("_pallas_aot_import_watcher")):
        import_watcher.log_build_on_miss()  # `pallas-aot record` reports each line of the program that needs JAX.
    revision_ref = None if lock is None else read_lockfile(lock).revision
    return Kernels(store, revision_ref, target, build_sources)


def _look_up_operator(name: str) -> OpOverloadPacket:
    """Return the operator `name` after registering it. This is the `__getattr__` of `torch.ops.pallas_aot`."""
    from pallas_aot.runtime.torch_ops.export_lookup import resolve_operator

    return resolve_operator(_latest_loads, name)


def _resolve_build_sources(
    store: Store, builds_on_miss: bool, manifest: StrPath | None, python: StrPath | None
) -> Sources | None:
    """Return the sources that this load builds from on a miss, or None if it does not build.

    If `pallas-aot record` is recording this registry, its sources take precedence over the caller's.
    """
    recording_setting = os.environ.get("PALLAS_AOT_RECORDING")
    if not builds_on_miss and not recording_setting:
        return None
    from pallas_aot.ipc.messages import RecordingConfig, Sources
    from pallas_aot.registry.redaction import is_url_like

    if any(is_url_like(os.fspath(path)) for path in (manifest, python) if path):
        raise UsageError("`manifest` or `python` is a URL. Both must be paths of local files.")
    recording = decode_json(RecordingConfig, recording_setting) if recording_setting else None
    if recording and isinstance(store, DirectoryStore) and os.path.realpath(store.path) == recording.registry:
        return recording.sources
    if not builds_on_miss:
        return None
    return Sources(os.path.abspath(manifest or "kernels.yaml"), os.fspath(python) if python else None)


class Kernels(Mapping[str, Kernel]):
    """A read-only mapping from kernel name to `Kernel`, as `load` returns it.

    The mapping keeps its revision whatever is published later. It can be deep-copied and pickled. A pickle names the
    registry and the revision, and contains no payload and no credentials.

    Attributes:
        target: The selected target, such as "v6e/libtpu-0.0.21" or "cpu".
        device: The device type of the tensors that the kernels take: "xla" for torch_xla, or "tpu" for torch_tpu.
        revision: The digest of the loaded revision, or None if a load that builds on a miss has read no registry.
    """

    # The pickles of 0.1.0 and 0.2.0 call this constructor, so the order of its parameters is fixed.
    def __init__(
        self, store: Store, revision_ref: BlobRef | None, requested_target: str | None, build_sources: Sources | None
    ) -> None:
        self._backend = get_current_backend()
        self._backend.prepare_runtime()
        self._host = self._backend.detect_host()
        self._store = store
        self._requested_target = requested_target
        self._build_sources = build_sources
        self._build_client: BuildClient | None = None
        self._tables: dict[str, tuple[Table, BlobRef]] = {}
        self._kernels: dict[str, Kernel] = {}
        if build_sources:
            from pallas_aot.runtime.build_client import BuildClient

            self._build_client = BuildClient(build_sources._replace(runtime=self._host.framework))
            # Registered operators keep the build client alive until the process exits, for graphs that outlive this
            # mapping. So the build server must be stopped explicitly when the mapping is collected.
            weakref.finalize(self, self._build_client.stop_idle_server)
        # `pallas-aot record` must see every call as a miss, so it ignores the registry. `on_miss="build"` also works if
        # there is no registry.
        if build_sources and not revision_ref and (build_sources.journal or read_head(store) is None):
            self._target = self._select_target([])
        else:
            revision_ref = apply_to_revision(store, revision_ref, self._open_revision)
        self._revision_ref = revision_ref
        self.target = str(self._target)
        self.device = self._backend.DEVICE
        self.revision = revision_ref.digest if revision_ref else None
        names = set(self._tables)
        self._skipped_names: Collection[str] = ()
        if self._build_client:
            names.update(self._build_client.manifest_summary.kernels)
            if self._target == CPU:
                self._skipped_names = self._build_client.manifest_summary.skipped_on_cpu
        self._names = sorted(names.difference(self._skipped_names))
        if self.revision and not build_sources:
            _latest_loads[self.revision, self.target] = self
            # The operator namespace is a module, so Python calls its `__getattr__` only if normal lookup fails.
            getattr(torch.ops, NAMESPACE).__getattr__ = _look_up_operator

    def _open_revision(self, revision: Revision) -> BlobRef:
        """Select a target of `revision`, read the tables of its kernels, and return the revision's reference."""
        self._target = self._select_target(revision.targets)
        refs = revision.tables[self._target] if self._target in revision.targets else {}
        self._store.prefetch_blobs(refs.values())
        self._tables = {name: (revision.read_table(self._target, name), ref) for name, ref in refs.items()}
        # With a build server, modules missing for this framework are built on demand, so they need no check.
        if self._build_client is None:
            check_framework_modules(
                self._host, self._target, {name: table.header for name, (table, _) in self._tables.items()}
            )
        return revision.ref

    def _select_target(self, built_targets: list[Target]) -> Target:
        if self._build_client is None:
            candidates = built_targets
        elif self._requested_target:
            candidates = sorted({*built_targets, *self._build_client.manifest_summary.targets})
        else:
            candidates = [self._host.get_native_target()]
        return select_target(self._host, candidates, self._requested_target)

    def __getitem__(self, name: str) -> Kernel:
        """Return a kernel by name.

        Args:
            name: The kernel's name in the manifest.

        Returns:
            The kernel. Each name returns the same object every time.

        Raises:
            UnknownKernelError: No kernel of that name is built for this target. The error is also a `KeyError`.
        """
        if name not in self._kernels:
            if self._build_client and self._can_build(name):
                table = self._create_build_on_miss_table(name, self._build_client)
            elif name in self._tables:
                table = ExecutableTable(name, self._target, self._backend, self._store, *self._tables[name])
            else:
                raise UnknownKernelError(
                    f"{self._store.name} has no kernel {quote_name(str(name))} for {self.target}. "
                    f"{format_suggestion(str(name), self._names)}"
                )
            self._kernels.setdefault(name, Kernel(self, KernelImpl(table)))
        return self._kernels[name]

    def _create_build_on_miss_table(self, name: str, build_client: BuildClient) -> ExecutableTable:
        from pallas_aot.runtime.dispatch.deferred import DeferredExecutableTable

        response = build_client.build_signatures(name, self._target, [])
        store = CacheStore(Path(response.cache_directory))
        table_type = DeferredExecutableTable if build_client.is_recording and self._target == CPU else ExecutableTable
        return table_type(
            name, self._target, self._backend, store, response.table, None, build_client, response.declared_keys
        )

    def get(self, key: str, default: Any = None) -> Any:
        """Return a kernel by name, or a default if it is not built for this target.

        Args:
            key: The kernel's name in the manifest.
            default: The value to return if there is no such kernel.

        Returns:
            The `Kernel`, or `default`.
        """
        # Test membership first: under `pallas-aot record`, `self[key]` also returns a kernel with `cpu: skip`, for
        # calls on meta tensors.
        return self[key] if key in self else default

    def _can_build(self, name: object) -> bool:
        """Return whether the build server has sources for the kernel `name`.

        The registry may be older than the sources, so it serves only the kernels that have no sources.
        """
        if self._build_client is None or not isinstance(name, str):
            return False
        summary = self._build_client.manifest_summary
        if name in summary.kernels:
            return True
        if name in self._tables:
            table, _ = self._tables[name]
            if table.header.stock != name:  # A user's kernel in the registry shadows the stock kernel of that name.
                return False
        return name in summary.stock

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name not in self._skipped_names and (name in self._tables or self._can_build(name))

    def preload(self) -> Kernels:
        """Read and verify every kernel now, so that no later call reads the registry.

        For a URL, this also fills the disk cache.

        Returns:
            This mapping.

        Raises:
            RegistryError: A blob is missing or corrupt, or the registry is unreachable.
            BuildError: The load builds on a miss, and building a declared signature failed.
        """
        preload_tables([get_kernel_impl(kernel).table for kernel in self.values()])
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Kernels:
        return self

    def __reduce__(self) -> Reduction:
        from pallas_aot.runtime.pickling import create_reduction, serialize_store

        state: dict[str, object] = {
            "store": serialize_store(self._store),
            "revision": str(self._revision_ref) if self._revision_ref else None,
            "target": self._requested_target,
            "build": None,
        }
        if sources := self._build_sources:
            state["build"] = {"manifest": sources.manifest, "python": sources.python, "journal": sources.journal}
        return create_reduction("kernels", state)

    def __repr__(self) -> str:
        return f"<pallas_aot.Kernels for {self.target}: {', '.join(map(quote_name, self._names))}>"


def restore_kernels(state: State) -> Kernels:
    """Load the registry and revision of the `Kernels` whose `__reduce__` returned `state`."""
    from pallas_aot.runtime.pickling import deserialize_store

    build_sources = None
    if build := state["build"]:
        from pallas_aot.ipc.messages import Sources

        build_sources = Sources(build["manifest"], build["python"], build["journal"])
    revision_ref = BlobRef.parse(state["revision"]) if state["revision"] else None
    return Kernels(deserialize_store(state["store"]), revision_ref, state["target"], build_sources)


def index_kernels_by_stock_name(kernels: Kernels) -> dict[str, Kernel]:
    """Map the name of each stock function to a kernel that implements it, preferring a kernel of that name."""
    stock_names_by_kernel = {name: table.header.stock for name, (table, _) in kernels._tables.items()}
    if kernels._build_client:
        stock_names_by_kernel.update(kernels._build_client.manifest_summary.kernels)
    kernels_by_stock_name = {}
    for name, stock_name in sorted(stock_names_by_kernel.items()):
        if stock_name and name in kernels and stock_name not in kernels_by_stock_name:
            kernels_by_stock_name[stock_name] = kernels[stock_name if stock_name in stock_names_by_kernel else name]
    return kernels_by_stock_name
