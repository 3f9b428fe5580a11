"""Disassembly of stored modules and payloads to text, in a worker process that has jaxlib."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from pallas_aot.compiler.environment.discovery import find_ambient_python, find_interpreter, log_to_stderr
from pallas_aot.compiler.protocol import ReadConfig, ReadReply, ReadRequest, ReadSuccess
from pallas_aot.compiler.scheduling.pool import Task, WorkerPool
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES
from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.errors import BuildError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.payloads.mosaic_calls import MosaicCall
from pallas_aot.registry.layout import get_blob_name
from pallas_aot.registry.stores import CacheStore, DirectoryStore, Store


class ModuleSlice(NamedTuple):
    """A program's entire module, or the payload of one of its Mosaic calls.

    Attributes:
        store: The store that contains the module.
        program: The program that refers to the module.
        call: The call whose payload to select, or None for the entire module.
        stablehlo: Select the StableHLO module instead of the HLO. Only valid without `call`.
    """

    store: Store
    program: Program
    call: MosaicCall | None = None
    stablehlo: bool = False

    def make_request(self) -> ReadRequest:
        """Return the worker request that disassembles this slice.

        Workers read local files, so this verifies the module's digest and copies a non-local module to the cache.
        """
        ref = self.program.hlo
        if self.stablehlo and self.program.stablehlo:
            ref = self.program.stablehlo
        store = self.store
        module = store.read_blob(ref)
        if not isinstance(store, DirectoryStore):
            store = CacheStore()
            store.write_blob(module)
        path = str(store.path / get_blob_name(ref))
        if self.call:
            return ReadRequest("mlir", path, (self.call.start, self.call.end))
        return ReadRequest("stablehlo" if self.stablehlo else "hlo", path)


def disassemble(module_slices: Sequence[ModuleSlice], jax_version: str, python: str | None) -> list[str]:
    """Return the text of each module, or the MLIR of each payload.

    The interpreter is `python` if it is set. Otherwise it is the ambient one, with a fallback to an installation of the
    release `jax_version`, which must be the newest JAX that built any of the slices.
    """
    if python:
        return _disassemble_with_interpreter(module_slices, find_interpreter(python))
    if ambient_python := find_ambient_python():
        with contextlib.suppress(BuildError):  # The ambient JAX may be too old to read the payload.
            return _disassemble_with_interpreter(module_slices, ambient_python)
    from pallas_aot.compiler.environment.installer import provision_jaxlib

    if jax_version not in JAX_RELEASES:
        raise BuildError(
            f"The registry was built with jax {escape_control_characters(jax_version)}, which this pallas-aot cannot "
            "install. Pass --python with an interpreter that has that version."
        )
    return _disassemble_with_interpreter(module_slices, provision_jaxlib(jax_version, log_to_stderr))


def _disassemble_with_interpreter(module_slices: Sequence[ModuleSlice], python: str) -> list[str]:
    texts = {}
    with WorkerPool[int, ReadReply](python, "jaxlib_session", env={}, jobs=None) as pool:
        pool.add_tasks(
            Task(ReadConfig(), module_slice.make_request(), index) for index, module_slice in enumerate(module_slices)
        )
        for result in pool.iter_results():
            if not isinstance(result.reply, ReadSuccess):
                raise BuildError(
                    f"The jaxlib of {escape_control_characters(python)} cannot read the payload: "
                    f"{escape_control_characters(getattr(result.reply, 'message', ''))}\n"
                    "Pass --python with an interpreter that has the JAX version that built the payload."
                )
            texts[result.context] = result.reply.text
    return [texts[index] for index in range(len(texts))]
