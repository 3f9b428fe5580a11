"""The use-def graph of a kernel, for backward slices and for finding the data that a value depends on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel, Operation, Value

_DEVICE_SOURCES = {"tpu.device_id": "the device's id", "tpu.core_id": "the core's id"}
_DYNAMIC_GRID_SOURCE = "the grid size"


class DataflowGraph:
    """The definitions and the inputs of every value in a kernel's body and index maps.

    Attributes:
        definitions: The operation that returns each value. A block argument has no entry.
    """

    def __init__(self, kernel: MosaicKernel, labels: Mapping[Value, str]) -> None:
        """Build the graph of `kernel`. `labels` names its memref arguments."""
        self.definitions: dict[Value, Operation] = {}
        self._inputs: dict[Value, Sequence[Value]] = {}
        self._sources = dict(labels)
        argument_sources = [_DYNAMIC_GRID_SOURCE if size is None else None for size in kernel.grid]
        argument_sources += [labels.get(argument) for argument in kernel.memref_arguments]
        for block in kernel.blocks:
            self._sources |= {value: source for value, source in zip(block.arguments, argument_sources) if source}
            for operation in block.walk():
                self.definitions |= dict.fromkeys(operation.results, operation)
                self._inputs.update(_iter_edges(operation))
                if source := _get_source(operation, kernel):
                    self._sources[operation.results[0]] = source

    def compute_slice(self, roots: Iterable[Value]) -> set[Value]:
        """Return `roots` and every value that they are computed from. The indices of a load are not followed."""
        visited: set[Value] = set()
        pending = list(roots)
        while pending:
            value = pending.pop()
            if value not in visited:
                visited.add(value)
                pending += self._inputs.get(value, ())
        return visited

    def find_sources(self, roots: Iterable[Value]) -> set[str]:
        """Return the names of the data that `roots` are computed from, such as "operand 1"."""
        sources = {self._sources[value] for value in self.compute_slice(roots) if value in self._sources}
        return sources or {"values that are not 32-bit integer scalars"}

    def find_base(self, view: Value) -> Value:
        """Return the kernel argument or the allocation that the memref `view` is a view of."""
        while (operation := self.definitions.get(view)) and _accesses_memref(operation):
            view = operation.operands[0]
        return view


def _accesses_memref(operation: Operation) -> bool:
    """Return whether the first operand of `operation` is a memref, as it is for a load or a view."""
    return bool(operation.operands) and operation.operands[0].type.memory_space is not None


def _get_source(operation: Operation, kernel: MosaicKernel) -> str | None:
    """Return the name of the run-time data that `operation` introduces, if it introduces any."""
    if operation.name == "tpu.iteration_bound":
        return _DYNAMIC_GRID_SOURCE if kernel.grid[operation.get_attribute("dim", int)] is None else None
    if operation.name in ("memref.alloca", "tpu.sem_alloc"):
        return "a run_scoped buffer"
    return _DEVICE_SOURCES.get(operation.name)


def _iter_edges(operation: Operation) -> Iterator[tuple[Value, Sequence[Value]]]:
    """Yield each result and region argument of `operation`, with the values that it is computed from."""
    if operation.name == "scf.for":
        [body] = operation.regions
        bounds = operation.operands[:3]
        yield body.arguments[0], bounds
        for result, argument, *inputs in zip(
            operation.results, body.arguments[1:], operation.operands[3:], body.yielded
        ):
            yield argument, [*inputs, *bounds]
            yield result, [argument]
    elif operation.name == "scf.while":
        before, after = operation.regions
        condition, *forwarded_values = before.yielded
        for argument, *inputs in zip(before.arguments, operation.operands, after.yielded):
            yield argument, [*inputs, condition]
        for result, argument, forwarded in zip(operation.results, after.arguments, forwarded_values):
            yield argument, [forwarded, condition]
            yield result, [argument]
    else:
        operands = operation.operands[:1] if _accesses_memref(operation) else operation.operands
        for index, result in enumerate(operation.results):
            yield result, [*operands, *(region.yielded[index] for region in operation.regions)]
