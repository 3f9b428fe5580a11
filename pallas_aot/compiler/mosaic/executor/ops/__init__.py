"""The table of operation handlers, merged from one module for each category of operations."""

from pallas_aot.compiler.mosaic.errors import REMOTE_DEVICE_REASON, make_unsupported_error
from pallas_aot.compiler.mosaic.executor.ops import (
    arithmetic,
    control_flow,
    conversion,
    debug,
    dma,
    load_store,
    memref,
    prng,
    reduction,
    vector,
)
from pallas_aot.compiler.mosaic.ir.decoder import check_attribute_names
from pallas_aot.compiler.mosaic.ir.nodes import MosaicKernel

_HANDLER_MODULES = (
    load_store,
    arithmetic,
    control_flow,
    conversion,
    debug,
    dma,
    prng,
    reduction,
    memref,
    vector,
)
HANDLERS = {name: handler for module in _HANDLER_MODULES for name, handler in module.HANDLERS.items()}


def check_supported(kernel: MosaicKernel) -> None:
    """Raise `UnsupportedError` if `kernel` uses an operation or an attribute that no handler implements."""
    for block in kernel.blocks:
        for operation in block.walk():
            if operation.name == "tpu.device_id":
                raise make_unsupported_error(operation, REMOTE_DEVICE_REASON)
            if operation.name not in HANDLERS:
                raise make_unsupported_error(operation, "the executor does not implement this operation")
            check_attribute_names(
                operation.name, operation.attributes, HANDLERS[operation.name].attributes, operation.frames
            )
