"""The table from a signature to its executable."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import BuildError, UndeclaredCallError
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.tables import Table
from pallas_aot.payloads.targets import Target
from pallas_aot.registry.revisions import read_artifact
from pallas_aot.registry.stores import Store
from pallas_aot.runtime.dispatch.executable import Executable

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import Backend
    from pallas_aot.runtime.build_client import BuildClient


def erase_sizes(signature: Signature) -> Signature:
    """Return `signature` with every size set to zero. Signatures that differ only in sizes give equal results."""
    return signature.map_tensors(lambda spec: spec._replace(shape=(0,) * len(spec.shape)))


class ExecutableTable:
    """The executables of one kernel and target, by signature. Each is read or built on first use."""

    is_sharded = False
    device_count = 1

    def __init__(
        self,
        name: str,
        target: Target,
        backend: Backend,
        store: Store,
        table: Table,
        table_ref: BlobRef | None,
        build_client: BuildClient | None = None,
        declared_keys: Iterable[str] = (),
    ) -> None:
        """With `build_client`, any signature that `table` lacks, declared or not, is built at its first call."""
        self.name = name
        self.target = target
        self.backend = backend
        self.store = store
        self.build_client = build_client
        self.parameters = ParameterList(table.header.parameters)
        # A table that builds on a miss has no fixed contents. Its identity is random, so that no compilation cache
        # mistakes it for an earlier table.
        self.identity = table_ref.digest if table_ref and not build_client else os.urandom(32).hex()
        self._table = table
        self._declared_keys = set(declared_keys)
        self._executables: dict[str, Executable] = {}
        self._has_needed_gradient = False  # Whether a signature that was built on a miss has needed its gradient.
        self._size_variants: dict[str, list[Signature]] | None = None
        self._declared_size_variants: dict[str, list[Signature]] | None = None

    def get_updated_indices(self, signature: Signature) -> tuple[int, ...]:
        """Return no indices, because this table updates no tensor in place."""
        return ()

    def to_local_signature(self, signature: Signature) -> Signature:
        """Return `signature` unchanged, because this table is not sharded."""
        return signature

    def find_executable(self, key: str) -> Executable | None:
        """Return the executable for the signature `key`, or None if it is not built. This never builds."""
        if key not in self._executables and (entry := self._table.find_entry(key)):
            self._add_executable(key, read_artifact(self.store, entry.artifact))
        return self._executables.get(key)

    def get_executable(self, signature: Signature) -> Executable:
        """Return the executable for `signature`. On a miss, build it if possible, or raise UndeclaredCallError."""
        key = signature.key
        if not self.find_executable(key):
            if self.build_client is None:
                raise self.create_miss_error(signature, signature)
            self._build_signatures([key], gradient=self._has_needed_gradient and torch.is_grad_enabled())
        return self._executables[key]

    def create_miss_error(self, signature: Signature, suggestion: Signature) -> UndeclaredCallError:
        """Return the error for a call of the unbuilt `signature`, with `suggestion` as the manifest entry to add."""
        from pallas_aot.runtime.dispatch.miss_message import format_miss_message

        return UndeclaredCallError(
            format_miss_message(self.name, self.target, signature, self.get_signatures(), suggestion)
        )

    def has_signature(self, key: str) -> bool:
        """Return whether the signature `key` is declared or built."""
        return key in self._declared_keys or self.find_executable(key) is not None

    def _add_executable(
        self, key: str, artifact: Artifact, build_remainder: Callable[[], Artifact] | None = None
    ) -> None:
        self._executables[key] = Executable(self.name, self.backend, self.store, artifact, build_remainder)

    def _build_signatures(self, keys: list[str], *, gradient: bool) -> None:
        assert self.build_client
        response = self.build_client.build_signatures(self.name, self.target, keys, gradient=gradient)
        for key, entry in response.table.parse_entries().items():
            artifact = read_artifact(self.store, entry.artifact)
            build_remainder = None
            if response.is_partial and gradient == bool(artifact.gradient):
                build_remainder = functools.partial(self._complete_artifact, key, artifact)
            self._add_executable(key, artifact, build_remainder)
        self._size_variants = None

    def _complete_artifact(self, key: str, partial_artifact: Artifact) -> Artifact:
        """Build the call or gradient programs that `partial_artifact` lacks, and return the complete artifact."""
        assert self.build_client
        is_gradient_missing = not partial_artifact.gradient
        self._has_needed_gradient |= is_gradient_missing
        response = self.build_client.build_signatures(self.name, self.target, [key], gradient=is_gradient_missing)
        (entry,) = response.table.parse_entries().values()
        remainder = read_artifact(self.store, entry.artifact)
        if remainder.outputs != partial_artifact.outputs:
            raise BuildError(
                f"{quote_name(self.name)} and its forward rule return different shapes or dtypes: "
                f"({', '.join(map(str, partial_artifact.outputs))}) and ({', '.join(map(str, remainder.outputs))}). "
                "Make the forward rule of its `custom_vjp` return the same outputs as the function."
            )
        if is_gradient_missing:
            return partial_artifact._replace(gradient=remainder.gradient)
        return partial_artifact._replace(call=remainder.call)

    def get_artifact_refs(self) -> list[BlobRef]:
        """Return the reference of every artifact in the stored table."""
        return [entry.artifact for entry in self._table.parse_entries().values()]

    def get_all_executables(self) -> list[Executable]:
        """Return the executable of every signature, after building any missing declared ones in parallel."""
        missing_keys = sorted(key for key in self._declared_keys if not self.find_executable(key))
        if self.build_client and missing_keys:
            # Build the gradients into the build cache now, so that each executable's later request is a cache hit.
            self.build_client.build_signatures(self.name, self.target, missing_keys, gradient=True)
            self._build_signatures(missing_keys, gradient=False)
        return [executable for key in self.get_signature_keys() if (executable := self.find_executable(key))]

    def get_signature_keys(self) -> list[str]:
        """Return the key of every signature that is stored, or has been built on a miss."""
        return list(dict.fromkeys([*self._table.parse_entries(), *self._executables]))

    def get_signatures(self) -> list[Signature]:
        """Return every signature that is stored, or has been built on a miss."""
        return [Signature.from_key(key) for key in self.get_signature_keys()]

    def get_size_variants(self, signature: Signature) -> list[Signature]:
        """Return the built signatures that differ from `signature` only in sizes."""
        size_variants = self._size_variants
        if size_variants is None:
            size_variants = self._size_variants = _group_size_variants(self.get_signature_keys())
        return size_variants.get(erase_sizes(signature).key, [])

    def get_declared_size_variants(self, signature: Signature) -> list[Signature]:
        """Return the declared signatures, not those built on a miss, that differ from `signature` only in sizes."""
        if self._declared_size_variants is None:
            self._declared_size_variants = _group_size_variants(
                self._declared_keys if self.build_client else self._table.parse_entries()
            )
        return self._declared_size_variants.get(erase_sizes(signature).key, [])


def preload_tables(tables: Sequence[ExecutableTable]) -> None:
    """Load every signature of every table, fetching all artifacts in one batch and then all modules in another."""
    for store in {table.store for table in tables}:
        store_tables = [table for table in tables if table.store is store]
        store.prefetch_blobs(ref for table in store_tables for ref in table.get_artifact_refs())
        executables = [executable for table in store_tables for executable in table.get_all_executables()]
        store.prefetch_blobs(ref for executable in executables for ref in executable.get_module_refs())
        for executable in executables:
            executable.preload_modules()


def _group_size_variants(keys: Iterable[str]) -> dict[str, list[Signature]]:
    size_variants: dict[str, list[Signature]] = {}
    for signature in map(Signature.from_key, keys):
        size_variants.setdefault(erase_sizes(signature).key, []).append(signature)
    return size_variants
