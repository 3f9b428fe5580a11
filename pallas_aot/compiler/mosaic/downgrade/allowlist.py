"""The check of a serialized Mosaic module against a libtpu's allowlist, which is in `toolchain/mosaic_features.py`."""

import functools
import re
from collections.abc import Iterator, Sequence

from jaxlib.mlir import ir

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.mosaic.ir.attribute_parser import find_type_and_attribute_names, strip_strings_and_symbols
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    collect_operations,
    get_attributes,
    get_operation_name,
    get_source_frames,
)
from pallas_aot.compiler.toolchain.mosaic_features import (
    ARRAY_CONSTANT,
    SCALAR_ARGUMENT,
    TYPED_PLACEHOLDER,
    get_min_libtpu_versions,
    get_supported_features,
)
from pallas_aot.payloads.errors import PallasAotError

# The spellings of one Mosaic feature, from most general to most specific. It is allowed if the allowlist has any.
FeatureAliases = tuple[str, ...]


class TooNewError(PallasAotError):
    """A payload uses a feature that the target's libtpu does not support, and that no pattern rewrites.

    Attributes:
        feature: The description of the feature in the error message.
        supported_since: The oldest libtpu that supports the feature, or None if only the libtpu of the builder's JAX
            is known to support it.
        frames: The Python stack that emitted the operation, innermost first.
    """

    def __init__(self, feature: str, supported_since: str | None, frames: Sequence[SourceLocation] = ()) -> None:
        super().__init__(feature, supported_since, frames)
        self.feature = feature
        self.supported_since = supported_since
        self.frames = tuple(frames)


def check_allowlist(module: ir.Module, libtpu: str) -> None:
    """Raise `TooNewError` if the serialized `module` uses a feature that is not in the allowlist of `libtpu`."""
    supported_features = get_supported_features(libtpu)

    @functools.cache  # Cached, because a kernel repeats a few MLIR attributes and types thousands of times.
    def find_unsupported(operation_name: str, key: str, value: ir.Attribute | ir.Type | None) -> FeatureAliases | None:
        return next(
            (
                aliases
                for aliases in _iterate_features(operation_name, key, value)
                if supported_features.isdisjoint(aliases)
            ),
            None,
        )

    for operation in collect_operations(module)[:-1]:  # The last operation is the module itself.
        name = get_operation_name(operation)
        blocks = [block for region in operation.regions for block in region.blocks]
        types = [*operation.results.types, *(argument.type for block in blocks for argument in block.arguments)]
        for key, value in [("", None), *get_attributes(operation).items(), *(("", value_type) for value_type in types)]:
            if aliases := find_unsupported(name, key, value):
                feature = aliases[-1] if aliases[-1].startswith(name) else f"{name} with {aliases[-1]}"
                supported_since = next(filter(None, map(get_min_libtpu_versions().get, aliases)), None)
                raise TooNewError(feature, supported_since, get_source_frames(operation))


def _iterate_features(operation_name: str, key: str, value: ir.Attribute | ir.Type | None) -> Iterator[FeatureAliases]:
    """Yield the features of an operation (`value` is None), of its attribute `key`, or of a type (`key` is empty)."""
    if value is None:
        yield (operation_name,)
        return
    text = strip_strings_and_symbols(value)
    if key:
        yield f"{operation_name}:{key}", f"{operation_name}:{key}={text.partition(' : ')[0][:60]}"
    yield from ((type_name, type_name + case) for type_name, case in find_type_and_attribute_names(text))
    if key == "window_params":
        yield from ((f"window:{name}",) for window in value for name in get_attributes(window))
    elif key == "value" and isinstance(value, ir.DenseElementsAttr) and not value.is_splat:
        yield (ARRAY_CONSTANT,)
    elif (operation_name, key) == ("tpu.log", "tag") and re.search(r"\$[suf]\d", value.value):
        yield (TYPED_PLACEHOLDER,)
    elif operation_name == "func.func" and is_scalar_memref(value):
        yield (SCALAR_ARGUMENT,)


def is_scalar_memref(value_type: ir.Type) -> bool:
    """Return whether the type is a memref of rank 0 whose element is not a semaphore."""
    return (
        isinstance(value_type, ir.MemRefType)
        and not value_type.rank
        and "semaphore" not in str(value_type.element_type)
    )
