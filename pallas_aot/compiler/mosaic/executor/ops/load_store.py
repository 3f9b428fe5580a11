"""Handlers for scalar and vector loads and stores, including strided and masked ones."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter, OpRegistry
from pallas_aot.compiler.mosaic.executor.memref import View
from pallas_aot.compiler.mosaic.executor.state import Index, to_index
from pallas_aot.compiler.mosaic.executor.storage_types import (
    Array,
    from_f32,
    make_uninitialized,
    to_f32,
    wrap_to_storage,
)
from pallas_aot.compiler.mosaic.ir.nodes import Operation

HANDLERS = OpRegistry()
_HINT_ATTRIBUTES = "nontemporal alignment invariant"


class _VectorAccess:
    """One vector load or store.

    The span of the access is the dense region from its first element to its last. The strides select the accessed
    elements within the span.
    """

    def __init__(
        self,
        interpreter: Interpreter,
        operation: Operation,
        view: View,
        indices: Sequence[Array],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        self._memory = interpreter.memory
        self._operation = operation
        rank = len(view.shape)
        self._shape = (1,) * (rank - len(shape)) + tuple(shape)
        self._strides = tuple(strides) or (1,) * rank
        if min(self._strides, default=1) < 1:
            raise make_unsupported_error(operation, f"the executor requires strides of at least 1, not {self._strides}")
        self._view = view
        self._starts = [to_index(index) for index in indices]
        self._span = tuple((size - 1) * stride + 1 for size, stride in zip(self._shape, self._strides))

    def load(self, mask: Array | None) -> Array:
        """Return the accessed elements. Elements that `mask` excludes have the value of uninitialized memory."""
        if mask is None:
            span_view = self._slice_span()
            is_dense = self._span == self._shape
            self._memory.check_no_pending_dma(
                self._operation, span_view, None if is_dense else self._scatter_mask(np.True_)
            )
            return self._gather_strided(self._memory.load_unchecked(span_view))
        span_mask = self._scatter_mask(mask)
        span_view, shifts = self._slice_masked_span(span_mask)
        self._memory.check_no_pending_dma(self._operation, span_view, _shift_array(span_mask, shifts, span_view.shape))
        loaded = self._gather_strided(
            _shift_array(self._memory.load_unchecked(span_view), [-shift for shift in shifts], self._span)
        )
        return jnp.where(mask, loaded, make_uninitialized(span_view.element))

    def store(self, vector: Array, mask: Array | None) -> None:
        """Write `vector` to the accessed elements, except for those that `mask` excludes."""
        contents = self._scatter_strided(vector.reshape(self._shape))
        if mask is None:
            span_view = self._slice_span()
            if self._span != self._shape:
                contents = lax.select(self._scatter_mask(np.True_), contents, self._memory.load_unchecked(span_view))
        else:
            span_mask = self._scatter_mask(mask)
            span_view, shifts = self._slice_masked_span(span_mask)
            span_mask, contents = (_shift_array(array, shifts, span_view.shape) for array in (span_mask, contents))
            contents = lax.select(span_mask, contents, self._memory.load_unchecked(span_view))
        self._memory.store_unchecked(span_view, contents)
        self._memory.mark_written(span_view.allocation, True if mask is None else mask.any())

    def _slice_span(self) -> View:
        """Return a bounds-checked view of the dense region from the first accessed element to the last."""
        span_view = self._view.slice(self._starts, self._span)
        self._memory.check_bounds(self._operation, span_view.iter_bounds())
        return span_view

    def _slice_masked_span(self, mask: Array) -> tuple[View, list[Index]]:
        """Return the span clamped to the memref, and the offset of the original span from the clamped one.

        Only the elements that `mask` selects are bounds-checked. The others may lie outside the memref.
        """
        if not self._view.is_static:
            raise make_unsupported_error(
                self._operation, "the executor does not support a masked access to a memref of dynamic size"
            )
        active_starts = []
        active_sizes = []
        starts = []
        sizes = []
        for axis, (start, span, extent) in enumerate(zip(self._starts, self._span, self._view.shape)):
            sizes.append(min(span, extent))
            if isinstance(start, int) and 0 <= start <= extent - span:
                active_start = start
                active_size = span
                clamped_start = start
            else:
                is_active = mask.any([other_axis for other_axis in range(mask.ndim) if other_axis != axis])
                leading_count, trailing_count = (
                    jnp.argmax(flags).astype(np.int32) for flags in (is_active, is_active[::-1])
                )
                active_start = start + leading_count
                active_size = span - leading_count - trailing_count
                clamped_start = jnp.clip(start, 0, extent - sizes[-1])
            active_starts.append(active_start)
            active_sizes.append(active_size)
            starts.append(clamped_start)
        self._memory.check_bounds(
            self._operation, self._view.slice(active_starts, active_sizes).iter_bounds(), mask.any()
        )
        return self._view.slice(starts, sizes), [span_start - start for span_start, start in zip(self._starts, starts)]

    def _gather_strided(self, span_contents: Array) -> Array:
        """Select the accessed elements from the contents of the span."""
        if self._span == self._shape:
            return span_contents
        return lax.slice(span_contents, [0] * span_contents.ndim, span_contents.shape, self._strides)

    def _scatter_strided(self, vector: Array) -> Array:
        """Expand `vector` to the shape of the span, with zeros between the accessed elements."""
        if self._span == self._shape:
            return vector
        return lax.pad(vector, np.zeros((), vector.dtype), [(0, 0, stride - 1) for stride in self._strides])

    def _scatter_mask(self, mask: Array) -> Array:
        return self._scatter_strided(jnp.broadcast_to(mask, self._shape))


def _shift_array(array: Array, shifts: Sequence[Index], shape: Sequence[int]) -> Array:
    """Return an array of `shape` that has `array` at the offsets `shifts`, and zeros elsewhere."""
    for axis, (shift, size) in enumerate(zip(shifts, shape)):
        if not isinstance(shift, int) or shift or size != array.shape[axis]:
            padded = jnp.pad(
                array, [(size, size) if other_axis == axis else (0, 0) for other_axis in range(array.ndim)]
            )
            array = lax.dynamic_slice_in_dim(padded, size - shift, size, axis, allow_negative_indices=False)
    return array


@HANDLERS.register("memref.load", attributes=_HINT_ATTRIBUTES, is_pure=True)
def _load_scalar(interpreter: Interpreter, operation: Operation, view: View, *indices: Array) -> list[Array]:
    """Load a scalar. Its bounds check is deferred until the value reaches a side effect, branch or region result."""
    cell = view.slice(list(map(to_index, indices)), [1] * len(indices))
    interpreter.taint_tracker.record_load(operation, cell.iter_bounds())
    interpreter.memory.check_no_pending_dma(operation, cell)
    return [lax.reshape(interpreter.memory.load_unchecked(cell), ())]


@HANDLERS.register("vector.load", "tpu.strided_load", attributes=f"strides {_HINT_ATTRIBUTES}")
def _load_vector(
    interpreter: Interpreter, operation: Operation, view: View, *indices: Array, mask: Array | None = None
) -> list[Array]:
    shape = operation.type.static_shape
    strides = operation.get_integers("strides")
    if 0 not in strides:
        return [lax.reshape(_VectorAccess(interpreter, operation, view, indices, shape, strides).load(mask), shape)]
    # A stride of 0 repeats one element along its axis, so that element is loaded once and then broadcast.
    repeated_axes = [axis for axis, stride in enumerate(strides) if stride == 0]
    loaded_shape = [1 if stride == 0 else size for size, stride in zip(shape, strides, strict=True)]
    access = _VectorAccess(interpreter, operation, view, indices, loaded_shape, [stride or 1 for stride in strides])
    if mask is None:
        return [jnp.broadcast_to(access.load(None), shape)]
    loaded = access.load(mask.any(repeated_axes, keepdims=True))
    return [jnp.where(mask, loaded, make_uninitialized(view.element))]


@HANDLERS.register("tpu.vector_load", attributes="strides operandSegmentSizes")
def _load_masked(interpreter: Interpreter, operation: Operation, *operands: Array) -> list[Array]:
    """Load a vector. Elements that the optional mask excludes have the value of uninitialized memory."""
    [view], indices, mask = operation.split_operands(operands)
    return _load_vector(interpreter, operation, view, *indices, mask=mask[0] if mask else None)


@HANDLERS.register("memref.store", "vector.store", "tpu.strided_store", attributes=f"strides {_HINT_ATTRIBUTES}")
def _store_value(interpreter: Interpreter, operation: Operation, vector: Array, view: View, *indices: Array) -> None:
    _VectorAccess(interpreter, operation, view, indices, vector.shape, operation.get_integers("strides")).store(
        vector, None
    )


@HANDLERS.register("tpu.vector_store", attributes="strides add operandSegmentSizes")
def _store_masked(interpreter: Interpreter, operation: Operation, *operands: Array) -> None:
    [vector], [view], indices, masks = operation.split_operands(operands)
    access = _VectorAccess(interpreter, operation, view, indices, vector.shape, operation.get_integers("strides"))
    mask = masks[0] if masks else None
    if operation.attributes.get("add"):
        element = view.element
        previous = access.load(mask).reshape(vector.shape)
        if element.kind == "float":
            vector = from_f32(to_f32(previous, element) + to_f32(vector, element), element)
        else:
            vector = wrap_to_storage(previous + vector, element)
    access.store(vector, mask)
