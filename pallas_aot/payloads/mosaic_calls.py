"""The stored metadata of each Mosaic custom call in a program."""

import base64
import json
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pallas_aot.payloads.serialization import Json, to_json_without_defaults

BufferRole = Literal["prefetch", "input", "output", "scratch"]


class BufferInfo(NamedTuple):
    """One memory argument of a Mosaic kernel.

    Attributes:
        role: Whether the buffer is a scalar prefetch operand, an input, an output or scratch memory.
        array: The shape of the entire operand or result. None for scratch memory.
        block: The shape of the block that the kernel body receives.
        space: The memory space, such as "vmem", "smem" or "any".
        bytes: The size of one block.
        copies: The number of blocks allocated. A block that moves with the grid is double-buffered.
    """

    role: BufferRole
    array: str | None
    block: str
    space: str
    bytes: int
    copies: int


class MosaicCall(NamedTuple):
    """The metadata of one `tpu_custom_call`, which lets `inspect` and `verify` work without JAX.

    Attributes:
        name: The kernel's name.
        start: The byte offset of the payload in the serialized HLO module.
        end: The byte offset just past the payload.
        version: The Mosaic serialization version.
        sparsecore: Whether the kernel runs on a SparseCore.
        grid: The size of each grid dimension, with None for a size that is passed as an operand.
        semantics: The dimension semantics of each grid dimension.
        buffers: The kernel's memory arguments.
        aliases: Pairs of an operand index and the index of the output that shares its memory.
        cost: The kernel's cost estimate, if it has one.
        vmem_limit: The VMEM limit in bytes, if the kernel sets one.
        scoped_vmem: The size in bytes of the largest `run_scoped` allocation.
        rules: The names of the rewrite patterns that downgraded the kernel for the target's libtpu.
        hints: The names of the compiler hints that the downgrade dropped.
    """

    name: str
    start: int
    end: int
    version: int
    sparsecore: bool
    grid: tuple[int | None, ...]
    semantics: tuple[str, ...]
    buffers: tuple[BufferInfo, ...]
    aliases: tuple[tuple[int, int], ...]
    cost: Mapping[str, int | float] | None
    vmem_limit: int | None
    scoped_vmem: int
    rules: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()

    def to_json(self) -> Json:
        """Return the JSON form, omitting `rules` and `hints` if they are empty."""
        return to_json_without_defaults(self, "rules", "hints")


def extract_mosaic_bytecode(payload: str | bytes) -> bytes:
    """Return the MLIR bytecode of the Mosaic module in the `backend_config` JSON `payload`."""
    return base64.b64decode(json.loads(payload)["custom_call_config"]["body"])
