"""Run-time memrefs: an allocation, and the chain of slices, reshapes and bitcasts that selects a part of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from jax import lax

from pallas_aot.compiler.mosaic.executor.state import Index, Predicate, fold_add, fold_or, to_index_array
from pallas_aot.compiler.mosaic.executor.storage_types import Array, reinterpret_bits
from pallas_aot.compiler.mosaic.ir.nodes import ElementType

Bitcast: TypeAlias = Callable[[Array, ElementType, ElementType], Array]


@dataclass(frozen=True)
class Allocation:
    """The identity and type of a buffer. Its contents are in `State`."""

    name: str
    element: ElementType
    shape: tuple[int, ...]
    core: int | None = None  # The owning core, or None if all cores share the allocation.

    @property
    def key(self) -> str:
        """The key of the allocation's contents in `State`."""
        return self.name if self.core is None else f"{self.name} of core {self.core}"


@dataclass(frozen=True, eq=False)
class Bound:
    """A bounds constraint: the range `[start, start + size)` along `axis` must lie in `[0, extent + padding)`."""

    axis: int
    start: Index
    size: Index
    extent: Index
    padding: int = 0  # The number of elements by which the range may exceed `extent`.

    @property
    def is_statically_in_bounds(self) -> bool:
        """Whether the constraint is known to hold at translation time."""
        return all(isinstance(value, int) for value in (self.start, self.size, self.extent)) and not self.is_exceeded

    @property
    def is_exceeded(self) -> Predicate:
        """Whether the range is out of bounds, or has a negative dynamic size."""
        is_outside = fold_or(self.start < 0, self.start > fold_add(self.extent, self.padding) - self.size)
        return is_outside if isinstance(self.size, int) else fold_or(is_outside, self.size < 0)


@dataclass(frozen=True, eq=False)
class _Slice:
    """A rectangular region of an array. Nested slices merge into one, so that a write updates only its own region."""

    element: ElementType
    base_shape: tuple[int, ...]
    starts: tuple[Index, ...]
    sizes: tuple[Index, ...]
    axes: tuple[int, ...]  # The axes that have not been squeezed.
    bounds: tuple[Bound, ...]  # The bounds constraints of all the nested slices that were merged into this one.

    @classmethod
    def from_shape(cls, element: ElementType, shape: tuple[int, ...]) -> "_Slice":
        """Return the slice that covers an entire array of `shape`."""
        return cls(element, shape, (0,) * len(shape), shape, tuple(range(len(shape))), ())

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(self.sizes[axis] for axis in self.axes)

    @property
    def fits(self) -> bool:
        """Whether no static size exceeds the corresponding size of the sliced array."""
        return all(
            not isinstance(size, int) or size <= base_size for size, base_size in zip(self.sizes, self.base_shape)
        )

    def extract(self, array: Array) -> Array:
        """Return this region of `array`, without the squeezed axes."""
        if self.sizes != self.base_shape:
            array = lax.dynamic_slice(array, self._get_start_indices(), self.sizes, allow_negative_indices=False)
        return lax.reshape(array, self.shape)

    def insert(self, array: Array, contents: Array) -> Array:
        """Return `array` with this region replaced by `contents`."""
        contents = lax.reshape(contents, self.sizes)
        if self.sizes == self.base_shape:
            return contents
        return lax.dynamic_update_slice(array, contents, self._get_start_indices(), allow_negative_indices=False)

    def _get_start_indices(self) -> list[Array]:
        return [to_index_array(start) for start in self.starts]


@dataclass(frozen=True, eq=False)
class View:
    """The run-time value of a memref.

    The first of `slices` applies to the allocation. Each later one applies to a reshape or bitcast of its predecessor.
    """

    allocation: Allocation
    slices: tuple[_Slice, ...]

    @classmethod
    def from_allocation(cls, allocation: Allocation) -> "View":
        """Return a view of an entire allocation."""
        return cls(allocation, (_Slice.from_shape(allocation.element, allocation.shape),))

    @property
    def element(self) -> ElementType:
        """The element type, after all bitcasts."""
        return self.slices[-1].element

    @property
    def shape(self) -> tuple[Index, ...]:
        """The shape, after all slices and reshapes. A size can be dynamic."""
        return self.slices[-1].shape

    @property
    def offsets(self) -> tuple[Index, ...]:
        """The start indices of the first slice in the allocation."""
        return self.slices[0].starts

    @property
    def is_static(self) -> bool:
        """Whether every size is known at translation time."""
        return all(isinstance(size, int) for size in self.shape)

    @property
    def fits(self) -> bool:
        """Whether every slice is at most as large as the array that it applies to. If not, no offset is in bounds."""
        return all(view_slice.fits for view_slice in self.slices)

    def iter_bounds(self) -> Iterator[Bound]:
        """Yield the bounds constraints of every slice."""
        for view_slice in self.slices:
            yield from view_slice.bounds

    def get_dimension_bounds(self, dimension: int) -> list[Bound]:
        """Return the bounds constraints of the last slice along `dimension` of this view."""
        view_slice = self.slices[-1]
        return [bound for bound in view_slice.bounds if bound.axis == view_slice.axes[dimension]]

    def slice(self, starts: Sequence[Index], sizes: Sequence[Index]) -> "View":
        """Return a subview, with a bounds constraint for each dimension that it narrows."""
        view_slice = self.slices[-1]
        new_starts = list(view_slice.starts)
        new_sizes = list(view_slice.sizes)
        bounds = list(view_slice.bounds)
        for axis, start, size in zip(view_slice.axes, starts, sizes, strict=True):
            extent = view_slice.sizes[axis]
            if _is_same_index(start, 0) and _is_same_index(size, extent):
                continue
            bounds = [
                replace(bound, start=fold_add(bound.start, start), size=size) if bound.axis == axis else bound
                for bound in bounds
            ]
            bounds.append(Bound(axis, start, size, extent))
            new_starts[axis], new_sizes[axis] = fold_add(view_slice.starts[axis], start), size
        return self._replace_last_slice(
            replace(view_slice, starts=tuple(new_starts), sizes=tuple(new_sizes), bounds=tuple(bounds))
        )

    def slice_dimension(self, dimension: int, start: Index, size: Index) -> "View":
        """Return the subview of `size` elements from `start` along `dimension`."""
        starts: list[Index] = [0] * len(self.shape)
        sizes = list(self.shape)
        starts[dimension], sizes[dimension] = start, size
        return self.slice(starts, sizes)

    def keep_dimensions(self, dimensions: Sequence[int]) -> "View":
        """Return a view in which every dimension except `dimensions` is squeezed."""
        view_slice = self.slices[-1]
        return self._replace_last_slice(
            replace(view_slice, axes=tuple(view_slice.axes[dimension] for dimension in dimensions))
        )

    def reinterpret_cast(self, element: ElementType, shape: tuple[int, ...]) -> "View":
        """Return a reshaped or bitcast view of the same memory."""
        return View(self.allocation, (*self.slices, _Slice.from_shape(element, shape)))

    def drop_bounds(self) -> "View":
        """Return the same view without its bounds constraints."""
        return View(self.allocation, tuple(replace(view_slice, bounds=()) for view_slice in self.slices))

    def to_core(self, core: int) -> "View":
        """Return the same view of the allocation on `core`. A view of a shared allocation is returned unchanged."""
        return self if self.allocation.core is None else View(replace(self.allocation, core=core), self.slices)

    def read(self, array: Array, bitcast: Bitcast = reinterpret_bits) -> Array:
        """Return the viewed elements of `array`, which holds the allocation's elements in any shape."""
        array = self.slices[0].extract(lax.reshape(array, self.slices[0].base_shape))
        for outer, inner in zip(self.slices, self.slices[1:]):
            array = inner.extract(lax.reshape(bitcast(array, outer.element, inner.element), inner.base_shape))
        return array

    def write(self, array: Array, contents: Array, bitcast: Bitcast = reinterpret_bits) -> Array:
        """Return `array` with the viewed elements set to `contents`.

        `array` holds the elements of the allocation in any shape.
        """
        outer, *inner_slices = self.slices
        base_array = lax.reshape(array, outer.base_shape)
        if inner_slices:
            reinterpreted = bitcast(outer.extract(base_array), outer.element, inner_slices[0].element)
            inner_view = View(self.allocation, tuple(inner_slices))
            updated = inner_view.write(reinterpreted, contents, bitcast)
            contents = bitcast(updated, inner_slices[0].element, outer.element)
        return lax.reshape(outer.insert(base_array, contents), array.shape)

    def _replace_last_slice(self, view_slice: _Slice) -> "View":
        return View(self.allocation, (*self.slices[:-1], view_slice))


def _is_same_index(left: Index, right: Index) -> bool:
    """Return whether two indices are known to be equal at translation time."""
    return left == right if isinstance(left, int) and isinstance(right, int) else left is right
