"""Static alias analysis of a kernel: the base memref of each view, and which base memrefs are written."""

from collections.abc import Mapping
from dataclasses import dataclass

from pallas_aot.compiler.mosaic.errors import REMOTE_DEVICE_REASON, make_unsupported_error
from pallas_aot.compiler.mosaic.executor.memref import Allocation
from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel, Operation, Value

VIEW_OPS = ("tpu.memref_slice", "tpu.memref_squeeze", "tpu.memref_reshape", "tpu.memref_bitcast", "tpu.annotate")
ALLOCATION_OPS = ("memref.alloca", "tpu.sem_alloc", "tpu.sem_barrier")
_STORE_OPS = ("memref.store", "vector.store", "tpu.vector_store", "tpu.strided_store")
DMA_WAIT_OPS = ("tpu.wait_dma", "tpu.wait_dma2")
# A DMA wait counts as a write, because it clears the tags that mark its destination's elements as in flight.
WRITE_OPS = (*_STORE_OPS, "tpu.enqueue_dma", *DMA_WAIT_OPS)
# The index of the operand group that holds the device id. The next group holds the core id.
_DEVICE_OPERAND_GROUPS = {"tpu.enqueue_dma": 4, "tpu.sem_signal": 2}


@dataclass(frozen=True)
class AliasAnalysis:
    """The memory usage of a kernel, by base memref. A base memref is a kernel argument or the result of an allocation.

    Attributes:
        names: The name of each base memref, from which its keys in `State` are derived.
        written: The base memrefs that a store or a DMA writes.
        dma_targets: The base memrefs that a DMA writes.
        layouts: The storage shape of each base memref that a DMA writes through a reshape. With the declared shape, XLA
            would copy the entire buffer to reshape it back.
        cross_core_op: The first operation that signals or copies to another core, if any.
    """

    names: Mapping[Value, str]
    written: frozenset[Value]
    dma_targets: frozenset[Value]
    layouts: Mapping[Value, tuple[int, ...]]
    cross_core_op: Operation | None

    def get_allocation(self, base: Value, core: int) -> Allocation:
        """Return the allocation that backs a base memref on `core`."""
        return Allocation(self.names[base], base.type.element, base.type.static_shape, core)


def analyze_aliases(kernel: MosaicKernel) -> AliasAnalysis:
    """Trace each view in `kernel` to its base memref, and collect the writes and the cross-core operations.

    Raises:
        UnsupportedError: The kernel selects a memref at run time, or addresses another device.
    """
    names = {base: f"argument {index}" for index, base in enumerate(kernel.memref_arguments)}
    bases = {base: base for base in names}
    # The reshaped shape, for each view that derives from a reshape of an entire base memref.
    reshapes: dict[Value, tuple[int, ...]] = {}
    layouts: dict[Value, tuple[int, ...]] = {}
    written: set[Value] = set()
    dma_targets: set[Value] = set()
    zero_constants: set[Value] = set()
    cross_core_op: Operation | None = None
    for operation in kernel.body.walk():
        if operation.name in ALLOCATION_OPS:
            [base] = operation.results
            bases[base] = base
            names[base] = "barrier" if operation.name == "tpu.sem_barrier" else f"allocation {len(names)}"
        elif operation.name in VIEW_OPS:
            source = operation.operands[0]
            view = operation.results[0]
            bases[view] = bases[source]
            if source in reshapes:
                reshapes[view] = reshapes[source]
            elif operation.name == "tpu.memref_reshape" and source.type.shape == bases[source].type.shape:
                reshapes[view] = view.type.static_shape
        elif any(result.type.memory_space for result in operation.results):
            raise make_unsupported_error(
                operation, "the executor does not support a memref that is selected at run time"
            )
        elif operation.name in _STORE_OPS:
            written.add(bases[operation.operands[1]])
        elif operation.name == "tpu.enqueue_dma":
            [target] = operation.split_operands(operation.operands)[2]
            written.add(bases[target])
            dma_targets.add(bases[target])
            if target in reshapes:
                layouts.setdefault(bases[target], reshapes[target])
        elif operation.name == "arith.constant" and operation.attributes["value"] == 0:
            zero_constants.add(operation.results[0])
        if operation.name in _DEVICE_OPERAND_GROUPS:
            device, core, *_ = operation.split_operands(operation.operands)[_DEVICE_OPERAND_GROUPS[operation.name] :]
            # Some JAX releases pass device id 0 with a core id, to address a core of the only device.
            if device and not (core and device[0] in zero_constants):
                raise make_unsupported_error(operation, REMOTE_DEVICE_REASON)
            if core:
                cross_core_op = cross_core_op or operation
    return AliasAnalysis(names, frozenset(written), frozenset(dma_targets), layouts, cross_core_op)
