"""The peak size of the arrays that are live at once in a serialized HLO module. It needs no jaxlib."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pallas_aot.payloads.protobuf import read_fields

# The field numbers of XLA's HloModuleProto, HloComputationProto, HloInstructionProto and ShapeProto.
_MODULE_COMPUTATIONS, _MODULE_ENTRY_ID = 3, 6
_COMPUTATION_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_OPCODE, _SHAPE, _INSTRUCTION_ID, _OPERAND_IDS, _CALLED_IDS = 2, 3, 35, 36, 38
_ELEMENT_TYPE, _DIMENSIONS, _TUPLE_SHAPES = 2, 3, 4
# The size of each PrimitiveType that is wider than a byte: S16, U16, F16, BF16; S32, U32, F32; S64, U64, F64, C64.
_ELEMENT_SIZES = dict.fromkeys((3, 7, 10, 16), 2) | dict.fromkeys((4, 8, 11), 4) | dict.fromkeys((5, 9, 12, 15), 8)
# The instructions that allocate nothing, because they alias their operands or XLA fuses them into their users.
_VIEW_OPCODES = {b"parameter", b"tuple", b"get-tuple-element", b"reshape", b"bitcast", b"broadcast", b"iota"}


class _Instruction(NamedTuple):
    id: int
    is_view: bool
    byte_count: int
    operand_ids: list[int]
    called_ids: list[int]


def compute_peak_bytes(module: bytes) -> int:
    """Return the largest total size of live arrays if `module` runs one instruction at a time, without its inputs."""
    computations = {
        _read_integer(computation, _COMPUTATION_ID): computation
        for computation in read_fields(module, _MODULE_COMPUTATIONS)
    }

    @functools.cache
    def compute_computation_peak(computation_id: int) -> int:
        messages = read_fields(computations[computation_id], _COMPUTATION_INSTRUCTIONS)
        instructions = list(map(_parse_instruction, messages))
        released_bytes = _compute_released_bytes(instructions)
        live_bytes = peak_bytes = 0
        for instruction, released in zip(instructions, released_bytes):
            callee_peaks = map(compute_computation_peak, instruction.called_ids)  # Each includes the callee's result.
            peak_bytes = max(peak_bytes, live_bytes + max([instruction.byte_count, *callee_peaks]))
            live_bytes += instruction.byte_count - released
        return peak_bytes

    return compute_computation_peak(_read_integer(module, _MODULE_ENTRY_ID))


def count_instructions(module: bytes) -> int:
    """Return the number of instructions in all computations of `module`."""
    computations = read_fields(module, _MODULE_COMPUTATIONS)
    return sum(len(read_fields(computation, _COMPUTATION_INSTRUCTIONS)) for computation in computations)


def _compute_released_bytes(instructions: list[_Instruction]) -> list[int]:
    """Return the bytes of the arrays whose last use is each instruction. A view extends its operands' lifetimes."""
    last_uses: dict[int, int] = {}
    released_bytes = [0] * len(instructions)
    for index, instruction in reversed(list(enumerate(instructions))):
        last_use = last_uses.get(instruction.id, index)
        released_bytes[last_use] += instruction.byte_count
        for operand_id in instruction.operand_ids:
            last_uses[operand_id] = max(last_uses.get(operand_id, 0), last_use if instruction.is_view else index)
    return released_bytes


def _parse_instruction(message: bytes) -> _Instruction:
    is_view = read_fields(message, _OPCODE)[0] in _VIEW_OPCODES
    return _Instruction(
        id=_read_integer(message, _INSTRUCTION_ID),
        is_view=is_view,
        byte_count=0 if is_view else _compute_shape_bytes(read_fields(message, _SHAPE)[0]),
        operand_ids=list(_iter_integers(message, _OPERAND_IDS)),
        called_ids=list(_iter_integers(message, _CALLED_IDS)),
    )


def _compute_shape_bytes(shape: bytes) -> int:
    if tuple_shapes := read_fields(shape, _TUPLE_SHAPES):
        return sum(map(_compute_shape_bytes, tuple_shapes))
    return math.prod(_iter_integers(shape, _DIMENSIONS)) * _ELEMENT_SIZES.get(_read_integer(shape, _ELEMENT_TYPE), 1)


def _read_integer(message: bytes, number: int) -> int:
    """Return the integer field `number`. Protobuf omits a field whose value is 0."""
    return next(_iter_integers(message, number), 0)


def _iter_integers(message: bytes, number: int) -> Iterator[int]:
    """Yield the varints of the field `number`, which may be packed."""
    value = shift = 0
    for byte in b"".join(read_fields(message, number)):
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0
