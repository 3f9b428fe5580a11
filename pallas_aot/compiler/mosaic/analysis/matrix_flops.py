"""The FLOPs of the operations that run on the matrix units. A multiply-add is two FLOPs."""

import json
import math

from pallas_aot.compiler.mosaic.analysis.work import Interval, Quantity, Work
from pallas_aot.compiler.mosaic.ir.nodes import Operation, to_integers

# These operations multiply an M x N operand by the N x N operand that an earlier operation loaded into the unit.
_STAGED_OPS = ("tpu.matmul_acc_lhs", "tpu.matmul_lhs_fifo")
MATRIX_OPS = ("tpu.matmul", "tpu.conv", *_STAGED_OPS)
_KERNEL_OUTPUT_FEATURE_FIELD = 4  # The index of that dimension among the fields of `#tpu.conv_dimension_numbers`.


def count_matrix_flops(operation: Operation) -> Work:
    """Return the FLOPs of one of `MATRIX_OPS`, under the element type of its wider operand."""
    operand_types = [operand.type for operand in operation.operands[:2]]
    left_shape = operand_types[0].static_shape
    if operation.name in _STAGED_OPS:
        multiply_count = math.prod(left_shape) * left_shape[-1]
    elif operation.name == "tpu.conv":
        kernel_shape = operand_types[1].static_shape
        fields = json.loads(f"[{operation.get_attribute('dimension_numbers', str)}]")
        feature_count = kernel_shape[fields[_KERNEL_OUTPUT_FEATURE_FIELD]]
        multiply_count = math.prod(operation.type.static_shape) * math.prod(kernel_shape) // feature_count
    else:
        contracted_size = math.prod(left_shape[axis] for axis in _get_left_contracting_axes(operation))
        multiply_count = math.prod(operation.type.static_shape) * contracted_size
    element = max((operand_type.element for operand_type in operand_types), key=lambda element: element.bits)
    return {Quantity("flops", element.name.lower()): Interval.from_count(2 * multiply_count)}


def _get_left_contracting_axes(matmul: Operation) -> tuple[int, ...]:
    if "dimension_numbers" in matmul.attributes:
        return to_integers(matmul.get_attribute("dimension_numbers", tuple)[0])
    return (0,) if matmul.attributes.get("transpose_lhs") else (1,)
