"""Checks for the forms of a Mosaic call that an older libtpu rejects, and that the payload alone does not show."""

import json
import math

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade import TooNewError
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_operand_aliases
from pallas_aot.compiler.toolchain import xla_features
from pallas_aot.compiler.toolchain.backend_config import CUSTOM_CALL_CONFIG_KEY
from pallas_aot.compiler.toolchain.releases import parse_version
from pallas_aot.compiler.worker.lowering.call_metadata import KernelLayout

_RANK_1_TILE_SIZE = 1024  # XLA's layout tile size, in elements, for a 1-D array of at least this length.
_SMEM_COLOR = 4  # XLA's number for the SMEM memory space.


def check_call_restrictions(call: ir.Operation, config: str, layout: KernelLayout, libtpu: str) -> None:
    """Raise TooNewError if `libtpu` cannot pass arrays as `call` does. `config` is the downgraded payload."""
    size_count = layout.dynamic_size_count
    arrays = [*call.operands, *call.results][size_count:]
    has_small_block = any(
        buffer.space == "vmem" and _is_smaller_than_tile(buffer.block, array.type.shape)
        for buffer, array in zip(layout.buffers, arrays)
    )
    has_smem_alias = any(
        layout.buffers[alias.operand_index - size_count].space == "smem" for alias in get_operand_aliases(call)
    )
    has_smem_output = _SMEM_COLOR in json.loads(config)[CUSTOM_CALL_CONFIG_KEY].get("output_memory_colors", ())
    restrictions = (
        (has_smem_alias, "input_output_aliases for an array in SMEM", xla_features.MIN_LIBTPU_FOR_SMEM_ALIAS),
        (
            has_smem_output and size_count > 0,
            "a pltpu.SMEM output of a kernel with a dynamic grid",
            xla_features.MIN_LIBTPU_FOR_SMEM_OUTPUT_WITH_DYNAMIC_GRID,
        ),
        (
            has_small_block,
            f"a 1-D block that is not a multiple of {_RANK_1_TILE_SIZE} elements",
            xla_features.MIN_LIBTPU_FOR_SMALL_RANK_1_BLOCK,
        ),
    )
    for is_present, feature, supported_since in restrictions:
        if is_present and parse_version(libtpu) < parse_version(supported_since):
            raise TooNewError(feature, supported_since)


def _is_smaller_than_tile(block: str, array_shape: list[int]) -> bool:
    if len(array_shape) != 1 or array_shape[0] < _RANK_1_TILE_SIZE:
        return False
    block_size = math.prod(json.loads(block[block.index("[") :]))
    return block_size != array_shape[0] and block_size % _RANK_1_TILE_SIZE != 0
