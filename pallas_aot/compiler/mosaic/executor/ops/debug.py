"""Handlers for debug printing, assertions and profiler markers."""

import re

import jax.numpy as jnp
import numpy as np

from pallas_aot.compiler.mosaic.executor.faults import FaultKind
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter, OpRegistry
from pallas_aot.compiler.mosaic.executor.memref import View
from pallas_aot.compiler.mosaic.executor.storage_types import Array, to_f32
from pallas_aot.compiler.mosaic.ir.nodes import ElementType, Operation

HANDLERS = OpRegistry()
# A placeholder is `$0`, or has a format as in `$x0`: x (hexadecimal), s (signed), u (unsigned) or f (float).
_PLACEHOLDER = re.compile(r"\$([xsuf]?)(\d+)")
_UNSIGNED_FORMATS = {"x": "x", "u": "d"}


def _to_printable(stored: Array, element: ElementType) -> Array:
    return to_f32(stored, element) if element.kind == "float" else stored


@HANDLERS.register("tpu.log", attributes="tag formatted")
def _print_scalars(interpreter: Interpreter, operation: Operation, *scalars: Array) -> None:
    tag = operation.get_attribute("tag", str)

    def format_line(*values: np.ndarray) -> str:
        def format_placeholder(match: re.Match[str]) -> str:
            format_code = match[1]
            index = int(match[2])
            # jax 0.7.1 writes an extra placeholder in a `debug_print` format that has text after its last value.
            if index >= len(values):
                return ""
            if format_code in _UNSIGNED_FORMATS:
                return format(int(values[index]) % 2**32, _UNSIGNED_FORMATS[format_code])
            return str(values[index])

        if operation.attributes.get("formatted") and values:
            return _PLACEHOLDER.sub(format_placeholder, tag)
        return " ".join([tag, *map(str, values)])

    if interpreter.fault_recorder.is_reporting:
        interpreter.fault_recorder.print_line(
            format_line, *(_to_printable(x, value.type.element) for x, value in zip(scalars, operation.operands))
        )


@HANDLERS.register("tpu.log_buffer", attributes="tag shape")
def _print_buffer(interpreter: Interpreter, operation: Operation, view: View) -> None:
    if interpreter.fault_recorder.is_reporting:
        values = _to_printable(interpreter.memory.load_unchecked(view), view.element).reshape(
            operation.get_integers("shape")
        )
        interpreter.fault_recorder.print_line(lambda values: f"{operation.get_attribute('tag', str)}{values}", values)


@HANDLERS.register("cf.assert", attributes="msg")
def _check_assertion(interpreter: Interpreter, operation: Operation, condition: Array) -> None:
    message = operation.get_attribute("msg", str)
    interpreter.fault_recorder.check(FaultKind.FAILED_CHECK, jnp.logical_not(condition), operation, lambda *_: message)


@HANDLERS.register("tpu.trace_start", "tpu.trace_stop", "tpu.trace_value", attributes="message level label")
@HANDLERS.register("tpu.delay", "tpu.request_p_state", attributes="nanos p_state")
def _ignore_operation(*_: object) -> None:
    """Ignore a profiler marker, a delay or a power state request, none of which affects a kernel's results."""
