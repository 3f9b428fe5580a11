"""The immutable IR nodes of a decoded Mosaic payload. They do not depend on the MLIR bindings."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from pallas_aot.compiler.diagnostics import SourceLocation

T = TypeVar("T")


@dataclass(frozen=True)
class ElementType:
    """A scalar type. Mosaic's integers are signless: each operation decides whether its operands are signed."""

    name: str  # The MLIR name, such as "bf16".
    kind: Literal["bool", "integer", "float", "semaphore", "dma_semaphore"]
    bits: int
    dtype: str  # The NumPy name, such as "bfloat16".

    @property
    def is_semaphore(self) -> bool:
        """Whether the type is a regular semaphore or a DMA semaphore."""
        return self.kind in ("semaphore", "dma_semaphore")


@dataclass(frozen=True)
class Type:
    """The type of a scalar, a vector or a memref."""

    element: ElementType
    shape: tuple[int | None, ...] = ()  # A dynamic dimension has the size None.
    memory_space: str | None = None  # The memory space of a memref, such as "vmem". None for a scalar or a vector.

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape, which must have no dynamic dimension. Only a memref slice of dynamic size has one."""
        static_sizes = tuple(size for size in self.shape if size is not None)
        assert len(static_sizes) == len(self.shape), self
        return static_sizes


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value: an operation result or a block argument. Values are compared by identity."""

    type: Type


# A decoded attribute. An enum attribute is decoded to the name of its case.
Attribute: TypeAlias = "int | float | str | ElementType | tuple[Attribute, ...] | Mapping[str, Attribute]"


@dataclass(frozen=True, eq=False)
class Block:
    """The only basic block of a region. `operations` omits the terminator, whose operands are `yielded`."""

    arguments: tuple[Value, ...]
    operations: tuple["Operation", ...]
    yielded: tuple[Value, ...]

    def walk(self) -> Iterator["Operation"]:
        """Yield every operation in the block, including nested operations, in pre-order."""
        for operation in self.operations:
            yield from operation.walk()


@dataclass(frozen=True, eq=False)
class Operation:
    """A decoded MLIR operation. Each of its regions is represented by that region's only block."""

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    attributes: Mapping[str, Attribute]
    regions: tuple[Block, ...]
    frames: tuple[SourceLocation, ...]  # The Python stack, innermost first. Empty if the payload has no locations.

    @property
    def type(self) -> Type:
        """The type of the first result."""
        return self.results[0].type

    def walk(self) -> Iterator["Operation"]:
        """Yield this operation and every operation nested in it, in pre-order."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def get_attribute(self, name: str, expected_type: builtins.type[T]) -> T:
        """Return the required attribute `name`, and assert that it has the requested type."""
        return checked_cast(self.attributes[name], expected_type)

    def get_integers(self, name: str) -> tuple[int, ...]:
        """Return the integer array attribute `name`, or an empty tuple if the operation does not have it."""
        return to_integers(self.attributes.get(name, ()))

    def split_operands(self, operands: Sequence[T]) -> list[list[T]]:
        """Split `operands` into one list for each optional or variadic operand, by `operandSegmentSizes`."""
        remaining = iter(operands)
        return [[next(remaining) for _ in range(size)] for size in self.get_integers("operandSegmentSizes")]


@dataclass(frozen=True)
class Window:
    """The lowered form of a `BlockSpec`: it selects the block of an array that a kernel argument has at a grid step."""

    index_map: Block | None  # None is the map that returns 0 for every dimension.
    # The (low, high) padding of each dimension. If it is set, `index_map` returns element offsets. If it is None,
    # `index_map` returns block indices.
    padding: tuple[tuple[int, int], ...] | None
    reloads_output: bool  # Whether the pipeline reads an output block back when the grid revisits it.


@dataclass(frozen=True, eq=False)
class MosaicKernel:
    """The entry function of a payload, with its grid and its windows.

    The arguments of `body` are the grid indices, the prefetched scalars, the inputs, the outputs and the scratch
    buffers, in that order.
    """

    name: str
    body: Block
    grid: tuple[int | None, ...]  # A dynamic size is None. The call passes those sizes as its leading operands.
    dimension_semantics: tuple[str, ...]
    prefetch_count: int
    scratch_count: int
    windows: Mapping[Value, Window]

    @property
    def memref_arguments(self) -> tuple[Value, ...]:
        """The arguments of `body` that follow the grid indices."""
        return self.body.arguments[len(self.grid) :]

    @property
    def blocks(self) -> list[Block]:
        """The body of the kernel and the body of each index map."""
        return [self.body, *(window.index_map for window in self.windows.values() if window.index_map)]


def checked_cast(value: object, expected_type: type[T]) -> T:
    """Return `value`, and assert that it has the requested type. Unlike `typing.cast`, this checks at run time."""
    assert isinstance(value, expected_type), (value, expected_type)
    return value


def to_integers(attribute: Attribute) -> tuple[int, ...]:
    """Return `attribute`, and assert that it is a tuple of integers."""
    return tuple(checked_cast(item, int) for item in checked_cast(attribute, tuple))


ELEMENT_TYPES = {
    element.name: element
    for element in (
        ElementType("i1", "bool", 1, "bool"),
        ElementType("i2", "integer", 2, "int2"),
        ElementType("i4", "integer", 4, "int4"),
        ElementType("i8", "integer", 8, "int8"),
        ElementType("i16", "integer", 16, "int16"),
        ElementType("i32", "integer", 32, "int32"),
        ElementType("index", "integer", 32, "int32"),
        ElementType("f32", "float", 32, "float32"),
        ElementType("f16", "float", 16, "float16"),
        ElementType("bf16", "float", 16, "bfloat16"),
        ElementType("f8E5M2", "float", 8, "float8_e5m2"),
        ElementType("f8E4M3FN", "float", 8, "float8_e4m3fn"),
        ElementType("f8E4M3B11FNUZ", "float", 8, "float8_e4m3b11fnuz"),
        ElementType("f8E8M0FNU", "float", 8, "float8_e8m0fnu"),
        ElementType("f4E2M1FN", "float", 4, "float4_e2m1fn"),
        ElementType("!tpu.semaphore", "semaphore", 32, "int32"),
        ElementType("!tpu.dma_semaphore", "dma_semaphore", 32, "int32"),
    )
}
