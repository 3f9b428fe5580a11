"""An artifact that is loaded into the backend, and the protocols that transforms implement."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch

from pallas_aot.payloads.artifacts import Artifact, Gradient, Program, ProgramKind, ResultTree
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import ShardingError
from pallas_aot.payloads.signatures import Signature, TensorSpec
from pallas_aot.registry.revisions import read_payloads
from pallas_aot.registry.stores import Store
from pallas_aot.runtime.dispatch.binding import get_mesh_mismatch_reason

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import Backend, LoadedModule
    from pallas_aot.runtime.build_client import BuildClient

NAMESPACE = "pallas_aot"  # The namespace of the `torch.library` operators.
_MAX_IDENTIFIER_LENGTH = 40
# A function from a call's tensors, in the signature's order, to its outputs.
FlatFunction: TypeAlias = "Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]"


class Runnable(Protocol):
    """The interface of an executable, whether it is plain, sharded or wrapped in `torch.library` operators."""

    outputs: tuple[TensorSpec, ...]
    result: ResultTree

    @property
    def gradient(self) -> Gradient | None:
        """The gradient metadata, or None if there is none. Call `ensure_built("forward")` before reading it."""

    def ensure_built(self, kind: ProgramKind) -> None:
        """Build the program `kind` if a build on a miss has skipped it. Blocks until the build server responds."""

    def run_program(self, kind: ProgramKind, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the program `kind` on `tensors`, which must have passed through the backend's `cast_to_logical_dtype`."""


class ExecutableResolver(Protocol):
    """The interface of an executable table, with or without the views of `in_place` and `sharded`."""

    name: str
    identity: str  # A digest that changes if any program that the resolver can run changes.
    backend: Backend
    build_client: BuildClient | None
    is_sharded: bool
    device_count: int  # The size of the mesh, or 1 if the resolver is not sharded.

    def get_updated_indices(self, signature: Signature) -> tuple[int, ...]:
        """Return the indices of the tensors of `signature` that are updated in place."""

    def to_local_signature(self, signature: Signature) -> Signature:
        """Return the per-shard signature that the manifest must declare for `signature`."""

    def get_executable(self, signature: Signature) -> Runnable:
        """Return the executable for `signature`, or raise UndeclaredCallError."""

    def get_size_variants(self, signature: Signature) -> list[Signature]:
        """Return the built signatures that differ from `signature` only in sizes."""


class LocalResolver(ExecutableResolver, Protocol):
    """A resolver that is not sharded, so that each of its executables is a loaded artifact."""

    def get_executable(self, signature: Signature) -> Executable:
        """Return the executable for `signature`, or raise UndeclaredCallError."""


def get_output_specs(executable: Runnable, kind: ProgramKind) -> tuple[TensorSpec, ...]:
    """Return the output specs of the "call" or "forward" program. The latter also returns the saved tensors.

    For "forward", the caller must have called `ensure_built`.
    """
    if kind == "forward" and executable.gradient:
        return executable.outputs + executable.gradient.saved
    return executable.outputs


def to_operator_identifier(kernel_name: str) -> str:
    """Return `kernel_name`, reduced to an identifier that is valid in a `torch.library` operator name."""
    identifier = kernel_name
    # Compiling the regular expression would take 5% of the first call, and most names do not need it.
    if not (kernel_name.isascii() and kernel_name.isidentifier() and "__" not in kernel_name):
        identifier = re.sub(r"[^A-Za-z0-9]+", "_", kernel_name)
    identifier = identifier[:_MAX_IDENTIFIER_LENGTH].strip("_")
    return identifier if identifier[:1].isalpha() else f"kernel{identifier}"


class CompositeExecutable:
    """An executable that wraps an operator in torch operations, and so needs no gradient or operator of its own."""

    apply: FlatFunction


class Executable:
    """The programs of one signature. Each is loaded into the backend on first use."""

    def __init__(
        self,
        kernel_name: str,
        backend: Backend,
        store: Store,
        artifact: Artifact,
        build_remainder: Callable[[], Artifact] | None,
    ) -> None:
        """If a build on a miss skipped some programs, `build_remainder` builds them and returns the full artifact."""
        self.outputs = artifact.outputs
        self.result = artifact.result
        self.gradient = artifact.gradient
        self.mesh_device_count = artifact.call.devices
        self._identifier = to_operator_identifier(kernel_name)
        self._operator_name = f"{NAMESPACE}::{self._identifier}"
        self._backend = backend
        self._store = store
        self._programs = artifact.get_programs()
        self._build_remainder = build_remainder
        self._modules: dict[ProgramKind, LoadedModule] = {}
        self._donated_indices: Sequence[int] = ()
        self._is_on_shards = False

    def ensure_built(self, kind: ProgramKind) -> None:
        """Build the program `kind` if a build on a miss has skipped it. Blocks until the build server responds.

        A partial artifact has either the call program or the gradient programs.
        """
        build_remainder = self._build_remainder
        if build_remainder is None:
            return
        has_gradient = self.gradient is not None
        is_missing = has_gradient if kind == "call" else not has_gradient
        if is_missing:
            artifact = build_remainder()
            self._programs = artifact.get_programs()
            self.gradient = artifact.gradient
            self._build_remainder = None

    def _resolve_program(self, kind: ProgramKind) -> Program:
        """Return the stored program `kind`, after building it if necessary."""
        self.ensure_built(kind)
        return self._programs[kind]

    def copy_with_donation(self, donated_indices: Sequence[int]) -> Executable:
        """Return a copy whose "call" program may donate the inputs at `donated_indices`.

        The "forward" program never donates, because the backward pass may need its inputs.
        """
        executable = copy.copy(self)
        executable._donated_indices = donated_indices
        executable._modules = {}
        return executable

    def copy_for_shards(self) -> Executable:
        """Return a copy for a manually sharded region, where side effects need no region of their own."""
        executable = copy.copy(self)
        executable._is_on_shards = True
        executable._modules = {}
        return executable

    def load_module(self, kind: ProgramKind) -> LoadedModule:
        """Return the backend's module for the program `kind`, loading it on first use."""
        if kind in self._modules:
            return self._modules[kind]
        program = self._resolve_program(kind)
        if program.devices and (reason := get_mesh_mismatch_reason(program.devices, self._backend)):
            raise ShardingError(f"{self._identifier} cannot run in this process: {reason}.")
        if program.barriers:
            from pallas_aot.runtime.dispatch.barriers import register_barriers

            register_barriers(program.barriers)
        if self._is_on_shards:
            program = program._replace(has_side_effects=False)
        output_specs = () if kind == "backward" else get_output_specs(self, kind)
        donated_indices = self._donated_indices if kind == "call" else ()
        module = self._backend.load_module(self._operator_name, self._store, program, output_specs, donated_indices)
        self._modules[kind] = module
        return module

    def run_program(self, kind: ProgramKind, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the program `kind` on `tensors`. The inputs of the "backward" program are checked first."""
        module = self.load_module(kind)
        if kind == "backward":
            self._backend.check_inputs(self._operator_name, self._programs[kind], tensors)
        return module(tensors)

    def get_module_refs(self) -> list[BlobRef]:
        """Return the references of the blobs that `preload_modules` reads."""
        return [ref for program in self._programs.values() if (ref := self._backend.get_module_blob(program))]

    def preload_modules(self) -> None:
        """Load the module of every program, after building a skipped gradient."""
        self.ensure_built("forward")
        for kind in self._programs:
            self.load_module(kind)

    def read_call_payloads(self) -> list[str]:
        """Return the `backend_config` of each Mosaic call in the "call" program."""
        return read_payloads(self._store, self._resolve_program("call"))
