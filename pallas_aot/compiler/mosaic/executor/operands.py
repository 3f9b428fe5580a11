"""The inputs and outputs of a kernel call: the arrays that back them, and how the kernel accesses each."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
from jax import lax

from pallas_aot.compiler.mosaic.executor.alias_analysis import AliasAnalysis
from pallas_aot.compiler.mosaic.executor.memory import Memory
from pallas_aot.compiler.mosaic.executor.memref import Allocation, View
from pallas_aot.compiler.mosaic.executor.storage_types import Array, from_array, make_uninitialized
from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel, Value, Window

_FULL_ARRAY_WINDOW = Window(index_map=None, padding=None, reloads_output=False)


class AccessMode(enum.Enum):
    """Whether a kernel's memref argument is its operand's array itself, a copy of it, or one block of it."""

    DIRECT = enum.auto()  # The kernel's memref argument is the operand's entire array, not a copy.
    COPY = enum.auto()  # The argument is a per-core copy of the entire input.
    SLIDING = enum.auto()  # The argument is a view of the current block of a read-only input.
    BUFFERED = enum.auto()  # The argument is a buffer that the current block is copied into or out of.


@dataclass(frozen=True, eq=False)
class Operand:
    """An input or output of a kernel call.

    Attributes:
        base: The memref argument of the kernel.
        label: The name in reports, such as "input 2".
        is_output: Whether the operand is an output.
        initial_contents: The input's values in their storage dtype. None for an output that aliases no input.
        array: A view of the entire array, without its margins.
        access: How the kernel accesses the array.
        window: The block of the array that each grid step accesses.
    """

    base: Value
    label: str
    is_output: bool
    initial_contents: Array | None
    array: View
    access: AccessMode
    window: Window


def allocate_operands(
    kernel: MosaicKernel,
    alias_analysis: AliasAnalysis,
    memory: Memory,
    inputs: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
) -> list[Operand]:
    """Allocate the arrays of a call, and return its inputs followed by its outputs.

    `aliases` maps an output index to an input index. An aliased pair shares one array.
    """
    bases = kernel.memref_arguments[: len(inputs) + len(results)]
    alias_groups = {index: [index] for index in range(len(bases)) if index - len(inputs) not in aliases}
    for output, index in aliases.items():
        alias_groups[index].append(len(inputs) + output)
    operands = {}
    for first_index, indices in alias_groups.items():
        group = [bases[index] for index in indices]
        element = bases[first_index].type.element
        shape = tuple([*inputs, *results][first_index].shape)
        if len(shape) != len(group[0].type.shape):
            shape = group[0].type.static_shape
        is_input = first_index < len(inputs)
        initial_contents = from_array(inputs[first_index], element).reshape(shape) if is_input else None
        access_modes = _select_access_modes(kernel, alias_analysis, group, shape, is_input=is_input)
        margins = _compute_margins(kernel, group, shape)
        padded_shape = tuple(low + size + high for size, (low, high) in zip(shape, margins))
        array = View.from_allocation(Allocation(f"array {first_index}", element, padded_shape))
        if not element.is_semaphore:
            contents = initial_contents
            if initial_contents is not None and padded_shape != shape:
                contents = lax.pad(
                    initial_contents, make_uninitialized(element), [(low, high, 0) for low, high in margins]
                )
            direct_bases = [base for base, access in zip(group, access_modes) if access is AccessMode.DIRECT]
            layouts = [alias_analysis.layouts[base] for base in direct_bases if base in alias_analysis.layouts]
            layout = layouts[0] if layouts and padded_shape == shape else None
            receives_dmas = not alias_analysis.dma_targets.isdisjoint(direct_bases)
            memory.allocate(array.allocation, contents, receives_dmas=receives_dmas, layout=layout)
        array = array.slice([low for low, _ in margins], shape).drop_bounds()
        for index, base, access in zip(indices, group, access_modes):
            is_output = index >= len(inputs)
            label = f"output {index - len(inputs)}" if is_output else f"input {index}"
            operands[index] = Operand(
                base, label, is_output, initial_contents, array, access, kernel.windows.get(base, _FULL_ARRAY_WINDOW)
            )
    return [operands[index] for index in range(len(bases))]


def _select_access_modes(
    kernel: MosaicKernel,
    alias_analysis: AliasAnalysis,
    group: Sequence[Value],
    shape: tuple[int, ...],
    *,
    is_input: bool,
) -> list[AccessMode]:
    """Return the access mode of each argument in `group`: one argument, or an input and the output that aliases it."""
    on_chip_flags = [base in kernel.windows or base.type.memory_space in ("vmem", "smem") for base in group]
    covers_array = all(
        base.type.shape == shape and _is_fixed_at_origin(kernel.windows.get(base, _FULL_ARRAY_WINDOW)) for base in group
    )
    input_is_written = is_input and group[0] in alias_analysis.written
    if len(group) == 1 and on_chip_flags[0]:
        if covers_array:
            return [AccessMode.COPY if input_is_written else AccessMode.DIRECT]
        return [AccessMode.SLIDING if is_input and not input_is_written else AccessMode.BUFFERED]
    if all(on_chip_flags) and covers_array:
        # `core_map` passes an on-chip reference as an input and an output that aliases it, and writes to the input.
        if input_is_written:
            return [AccessMode.DIRECT, AccessMode.DIRECT]
        if kernel.windows.get(group[1], _FULL_ARRAY_WINDOW).index_map is None:
            return [AccessMode.COPY, AccessMode.DIRECT]
    return [AccessMode.BUFFERED if is_on_chip else AccessMode.DIRECT for is_on_chip in on_chip_flags]


def _is_fixed_at_origin(window: Window) -> bool:
    """Return whether `window` statically selects the block at the origin in every grid step."""
    if window.index_map is None:
        return True
    constants = (operation for operation in window.index_map.operations if operation.name == "arith.constant")
    zero_constants = {operation.results[0] for operation in constants if operation.attributes["value"] == 0}
    return zero_constants.issuperset(window.index_map.yielded) and not any(map(any, window.padding or ()))


def _compute_margins(kernel: MosaicKernel, group: Sequence[Value], shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return the low and high padding of each dimension that keeps a block at a ragged edge in the allocation."""
    margins = [(0, 0)] * len(shape)
    for base in group:
        window = kernel.windows.get(base)
        if window:
            for axis, (size, block_size) in enumerate(zip(shape, base.type.static_shape)):
                if window.padding:
                    low, high = window.padding[axis]
                    high += block_size - 1
                else:
                    low = 0
                    high = -size % block_size
                margins[axis] = max(low, margins[axis][0]), max(high, margins[axis][1])
    return margins
