"""torch_xla's `shard_as` without JAX.

Under SPMD, the backward pass of torch_xla 2.9's `scan` imports JAX only to tell XLA that each gradient is
sharded like its tensor. This module writes the same two annotations directly.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch

from pallas_aot.payloads.protobuf import MessageEncoder
from pallas_aot.runtime.torch_ops.internals import flatten_pytree

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import LoadedModule, TensorFunction

Tree = TypeVar("Tree")  # A pytree of tensors.

# These are the fields and enum values of XLA's hlo.proto and xla_data.proto that this module encodes.
_LAYOUT = MessageEncoder(minor_to_major=1)
_SHAPE = MessageEncoder(element_type=2, dimensions=3, tuple_shapes=4, layout=5, is_dynamic_dimension=6)
_PROGRAM_SHAPE = MessageEncoder(parameters=1, result=2, parameter_names=3)
_SHARDING = MessageEncoder(type=1, is_shard_group=11, shard_group_id=12)
_INSTRUCTION = MessageEncoder(
    name=1,
    opcode=2,
    shape=3,
    parameter_number=9,
    custom_call_target=28,
    id=35,
    operand_ids=36,
    sharding=40,
    custom_call_has_side_effect=65,
    custom_call_api_version=77,
)
_COMPUTATION = MessageEncoder(name=1, instructions=2, program_shape=4, id=5, root_id=6)
_MODULE = MessageEncoder(name=1, entry_computation_name=2, computations=3, host_program_shape=4, entry_computation_id=6)
# XLA's PrimitiveType value for each dtype that a gradient can have.
_PRIMITIVE_TYPES = {torch.float16: 10, torch.float32: 11, torch.float64: 12, torch.complex64: 15, torch.bfloat16: 16}
_TUPLE_TYPE = 13
_UNKNOWN_SHARDING = 5
_API_VERSION_ORIGINAL = 1


def shard_as(
    first: Tree, second: Tree, load_hlo: Callable[[bytes], LoadedModule], cast_to_logical_dtype: TensorFunction
) -> tuple[Tree, Tree]:
    """Return the pytrees `first` and `second`, annotated so that XLA gives corresponding leaves the same sharding."""
    first_leaves, unflatten = flatten_pytree(first)
    second_leaves, _ = flatten_pytree(second)
    first_results = []
    second_results = []
    for first_leaf, second_leaf in zip(first_leaves, second_leaves, strict=True):
        if first_leaf is not None and first_leaf.dtype in _PRIMITIVE_TYPES and first_leaf.dtype == second_leaf.dtype:
            module = load_hlo(_build_shard_group_hlo(_PRIMITIVE_TYPES[first_leaf.dtype], tuple(first_leaf.shape)))
            first_leaf, second_leaf = module([cast_to_logical_dtype(first_leaf), cast_to_logical_dtype(second_leaf)])
        first_results.append(first_leaf)
        second_results.append(second_leaf)
    return unflatten(first_results), unflatten(second_results)


@functools.cache
def _build_shard_group_hlo(element_type: int, sizes: tuple[int, ...]) -> bytes:
    """Encode an HloModuleProto for `(x, y) -> (Sharding(x), Sharding(y))`, with both results in one shard group."""
    layout = _LAYOUT(minor_to_major=list(reversed(range(len(sizes)))))
    shape = _SHAPE(element_type=element_type, dimensions=sizes, is_dynamic_dimension=[0] * len(sizes), layout=layout)
    tuple_shape = _SHAPE(element_type=_TUPLE_TYPE, tuple_shapes=[shape, shape])
    # As in torch_xla, each shape has one shard group. The group id must be the same in every step, or XLA recompiles.
    sharding = _SHARDING(type=_UNKNOWN_SHARDING, is_shard_group=True, shard_group_id=zlib.crc32(shape) >> 1)
    annotation = _INSTRUCTION(
        custom_call_target="Sharding",
        sharding=sharding,
        custom_call_has_side_effect=True,
        custom_call_api_version=_API_VERSION_ORIGINAL,
    )

    def encode_instruction(instruction_id: int, opcode: str, result: bytes, *operands: int) -> bytes:
        return _INSTRUCTION(
            name=f"{opcode}.{instruction_id}", opcode=opcode, shape=result, id=instruction_id, operand_ids=operands
        )

    body = [
        encode_instruction(parameter_id, "parameter", shape) + _INSTRUCTION(parameter_number=parameter_id - 1)
        for parameter_id in (1, 2)
    ]
    body += [
        encode_instruction(parameter_id + 2, "custom-call", shape, parameter_id) + annotation for parameter_id in (1, 2)
    ]
    body += [encode_instruction(5, "tuple", tuple_shape, 3, 4)]
    program_shape = _PROGRAM_SHAPE(parameters=[shape, shape], result=tuple_shape, parameter_names=["x", "y"])
    main = _COMPUTATION(name="main.6", instructions=body, program_shape=program_shape, id=6, root_id=5)
    return _MODULE(
        name="shard_as",
        entry_computation_name="main.6",
        computations=main,
        host_program_shape=program_shape,
        entry_computation_id=6,
    )
