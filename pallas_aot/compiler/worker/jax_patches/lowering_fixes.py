"""Corrects the Pallas lowering rules that later JAX releases have fixed, since their payloads are wrong or invalid."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_aot.compiler.mosaic.ir.mlir_utils import collect_operations
from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.jax_patches.internals import JAX_VERSION, import_private_module, patch_attributes

_Context = Any  # The type is Pallas's `LoweringRuleContext`.
_LoweringRule = Callable[..., Any]
_FINAL_INDEX_MARKER = "pallas_aot.final_index"


def install_lowering_fixes() -> None:
    """Apply each fix that the running JAX release lacks."""
    if JAX_VERSION < jax_changes.UNSIGNED_OPERANDS_FIXED:
        _wrap_rule(jax.lax.dot_general_p, _reject_unsigned_product)
        _wrap_rule(jax.lax.pow_p, _reject_unsigned_exponent)
    if JAX_VERSION < jax_changes.FINAL_LOOP_INDEX_FIXED:
        _fix_final_loop_index()
    if JAX_VERSION < jax_changes.PRODUCT_PRECISION_FIXED:
        _wrap_rule(jax.lax.dot_general_p, _fix_product_precision)


def _wrap_rule(primitive: Primitive, wrapper: _LoweringRule) -> None:
    """Make the TensorCore lowering of `primitive` call `wrapper`, with the previous rule as its first argument."""
    rules_by_core_type = import_private_module("pallas.mosaic.lowering").lowering_rules
    [rules] = [rules for core_type, rules in rules_by_core_type.items() if core_type.name == "TC"]
    rule = rules[primitive]
    rules[primitive] = lambda *args, **params: wrapper(rule, *args, **params)


def _reject_unsigned_product(rule: _LoweringRule, context: _Context, *operands: ir.Value, **params: object) -> Any:
    for operand_type in context.avals_in:
        if jnp.issubdtype(operand_type.dtype, jnp.unsignedinteger):
            raise LoweringError(
                f"A matrix product has an operand of dtype {operand_type.dtype}, which a TPU would read as signed. "
                "Convert the operand to a signed or floating-point dtype that holds its values."
            )
    return rule(context, *operands, **params)


def _reject_unsigned_exponent(rule: _LoweringRule, context: _Context, *operands: ir.Value, **params: object) -> Any:
    exponent_dtype = context.avals_in[1].dtype
    if jnp.issubdtype(exponent_dtype, jnp.unsignedinteger):
        fixed_release = ".".join(map(str, jax_changes.UNSIGNED_OPERANDS_FIXED))
        raise LoweringError(
            f"A power has an exponent of dtype {exponent_dtype}, which jax {jax.__version__} lowers as signed. "
            f"Convert the exponent to int32, or build with jax {fixed_release} or later."
        )
    return rule(context, *operands, **params)


def _fix_product_precision(
    rule: _LoweringRule, context: _Context, *operands: ir.Value, precision: object, **params: object
) -> Any:
    """Keep a multi-pass precision only for f32 operands, since libtpu rejects it for others with "Bad lhs type"."""
    multi_pass_precisions = [(level, level) for level in (jax.lax.Precision.HIGH, jax.lax.Precision.HIGHEST)]
    if precision not in multi_pass_precisions:
        return rule(context, *operands, precision=precision, **params)
    if all(operand_type.dtype != jnp.float32 for operand_type in context.avals_in):
        # Without an f32 operand, a single-pass matrix product is exact, so drop the multi-pass `precision`.
        return rule(context, *operands, precision=None, **params)
    operand_types, extended_operands = list(context.avals_in), list(operands)
    for index, operand_type in enumerate(operand_types):
        if operand_type.dtype == jnp.bfloat16:
            operand_types[index] = operand_type.update(dtype=jnp.float32)
            extended_operands[index] = arith.extf(
                ir.VectorType.get(operand_type.shape, ir.F32Type.get()), operands[index]
            )
    return rule(context.replace(avals_in=operand_types), *extended_operands, precision=precision, **params)


def _fix_final_loop_index() -> None:
    """Correct the counter that a `scan` or `while_loop` returns when Pallas has turned it into a `for` loop.

    JAX returns the step count of a `scan` whatever its start, and the upper bound of a `while_loop` that never ran.
    """
    lowering = import_private_module("pallas.mosaic.lowering")
    custom_call = import_private_module("tpu_custom_call")
    lower_for_loop = lowering._lower_jaxpr_to_for_loop
    lower_while_loop = lowering._lower_while_via_fori
    serialize = custom_call._lower_mosaic_module_to_asm
    # This is the start index of the most recently lowered loop, or None if that loop has no counter.
    last_start: Any = None

    def record_start(context: _Context, jaxpr: object, start: Any, *args: object, **params: Any) -> Any:
        nonlocal last_start
        results = lower_for_loop(context, jaxpr, start, *args, **params)
        last_start = start if params["has_loop_index"] else None
        return results

    def lower_scan(rule: _LoweringRule, *args: object, **params: Any) -> Sequence[ir.Value]:
        results = list(rule(*args, **params))
        if isinstance(last_start, ir.Value):
            results[0] = _mark_final_index(arith.addi(last_start, results[0]))
        elif last_start:
            results[0] = _mark_final_index(arith.constant(results[0].type, int(last_start) + params["length"]))
        return results

    def lower_while(context: _Context, *args: ir.Value, **params: Any) -> Sequence[ir.Value]:
        upper_bound, *other_results = lower_while_loop(context, *args, **params)
        return [_mark_final_index(arith.maxsi(last_start, upper_bound)), *other_results]

    def serialize_without_markers(module: ir.Module, **options: object) -> Any:
        _remove_unused_final_indices(module)
        return serialize(module, **options)

    patch_attributes(lowering, _lower_jaxpr_to_for_loop=record_start, _lower_while_via_fori=lower_while)
    patch_attributes(custom_call, _lower_mosaic_module_to_asm=serialize_without_markers)
    _wrap_rule(jax.lax.scan_p, lower_scan)


def _mark_final_index(value: ir.Value) -> ir.Value:
    value.owner.attributes[_FINAL_INDEX_MARKER] = ir.UnitAttr.get()
    return value


def _remove_unused_final_indices(module: ir.Module) -> None:
    """Erase the unused operations that compute a loop's final counter, so the payload equals unpatched JAX's.

    A loop that comes from `fori_loop` never uses that counter.
    """
    for operation in collect_operations(module, "arith.addi", "arith.constant", "arith.maxsi"):
        if _FINAL_INDEX_MARKER in operation.attributes:
            del operation.attributes[_FINAL_INDEX_MARKER]
            if not list(operation.result.uses):
                operation.erase()
