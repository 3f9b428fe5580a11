"""The error message for a call whose signature is not built, which compares the call with the nearest built one."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_aot.payloads.formatting import join_with_and, quote_name
from pallas_aot.payloads.signatures import Signature, TensorSpec, format_static_value
from pallas_aot.payloads.targets import Target

# What a difference other than a size adds to the distance between two signatures. A size adds a little over 1.
_MISMATCH_DISTANCE = 3
_SIZE_RATIO_WEIGHT = 1 / 25


class _Comparison(NamedTuple):
    """The distance between two signatures, and a clause that describes each difference."""

    distance: float
    differences: list[str]


def format_miss_message(
    kernel_name: str, target: Target, call: Signature, built_signatures: Sequence[Signature], suggestion: Signature
) -> str:
    """Return a message that shows `call`, the nearest built signature, and `suggestion` as a manifest entry."""
    lines = [f"{quote_name(kernel_name)} has no build for this call on {target}.", f"  called with  {call}"]
    if built_signatures:
        nearest = min(built_signatures, key=lambda signature: _compare_signatures(call, signature).distance)
        lines.append(f"  nearest      {nearest}")
        lines.append(f"               ({'; '.join(_compare_signatures(call, nearest).differences)})")
    lines.append(f"Add this under kernels.{quote_name(kernel_name)}.signatures and run `pallas-aot build`:")
    lines.append(textwrap.indent(suggestion.to_yaml(), "  "))
    return "\n".join(lines)


def _compare_signatures(call: Signature, built: Signature) -> _Comparison:
    distance = 0.0
    # Tensors that differ from the built signature in the same way share one clause of the error message.
    paths_by_template: dict[str, list[str]] = {}
    call_tensors = call.get_tensor_specs()
    built_tensors = built.get_tensor_specs()
    for path in call_tensors | built_tensors:
        for template, tensor_distance in _compare_tensors(call_tensors.get(path), built_tensors.get(path)):
            distance += tensor_distance
            paths_by_template.setdefault(template, []).append(path)
    differences = [template.format(join_with_and(paths)) for template, paths in paths_by_template.items()]
    for name in call.static | built.static:
        call_value = _format_static_argument(call, name)
        built_value = _format_static_argument(built, name)
        if call_value != built_value:
            distance += _MISMATCH_DISTANCE
            differences.append(f"{quote_name(name)} is {call_value}, not {built_value}")
    return _Comparison(distance, differences or ["the tensors are nested differently"])


def _compare_tensors(actual: TensorSpec | None, declared: TensorSpec | None) -> Iterator[tuple[str, float]]:
    """Yield a clause with `{}` for the tensor's path, and a distance, for each difference between the two tensors.

    A size difference has the smallest distance, which grows with the ratio of the sizes.
    """
    if actual is None or declared is None:
        yield "only this call has {}" if actual else "this call lacks {}", _MISMATCH_DISTANCE
        return
    if len(actual.shape) != len(declared.shape):
        yield "the rank of {} differs", _MISMATCH_DISTANCE
    else:
        for axis, (actual_size, declared_size) in enumerate(zip(actual.shape, declared.shape)):
            if actual_size != declared_size:
                log_ratio = abs(math.log((actual_size + 1) / (declared_size + 1)))
                yield f"dimension {axis} of {{}} differs", 1 + log_ratio * _SIZE_RATIO_WEIGHT
    if actual.dtype != declared.dtype:
        yield "the dtype of {} differs", _MISMATCH_DISTANCE


def _format_static_argument(signature: Signature, name: str) -> str:
    return format_static_value(signature.static[name]) if name in signature.static else "its default"
