"""The `padded` transform, which selects the built signature that each call is padded to.

Sizes may be symbolic. Each comparison of a symbolic size installs a guard, so a compiled graph serves exactly the sizes
that pad to the same signature.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.errors import CallError, ShardingError, UndeclaredCallError, UsageError
from pallas_aot.payloads.formatting import format_suggestion, join_with_and, pluralize, quote_name
from pallas_aot.payloads.signatures import Signature
from pallas_aot.runtime.dispatch.binding import BoundCall, Size, get_signature_sizes, get_size_hint
from pallas_aot.runtime.dispatch.executable_table import ExecutableTable
from pallas_aot.runtime.transforms.padding_plan import PaddedDimension, PaddingPlan, get_untraced_shape
from pallas_aot.runtime.transforms.specs import (
    DimensionNames,
    Fill,
    InSpecs,
    OutSpecs,
    normalize_input_specs,
    parse_dimension_names,
)

if TYPE_CHECKING:
    from pallas_aot.runtime.dispatch.executable import ExecutableResolver


class _Dimension(NamedTuple):
    """One dimension of one of a call's tensors."""

    name: str | None
    size: Size
    shard_count: int  # The number of shards along this dimension.
    label: str  # The words that identify the dimension in an error message.

    @property
    def shard_size(self) -> Size:
        """The size of one shard, rounded up."""
        return (self.size + self.shard_count - 1) // self.shard_count


class PaddingTransform:
    """The validated arguments of `Kernel.padded`, from which each call's `PaddingPlan` is computed."""

    def __init__(
        self, table: ExecutableTable, resolver: ExecutableResolver, in_specs: InSpecs, out_specs: OutSpecs, fill: Fill
    ) -> None:
        """Validate the arguments of `Kernel.padded`. `resolver` wraps `table` with any sharding and donation."""
        self._table = table
        self._resolver = resolver
        self._in_specs = in_specs
        self._out_specs = out_specs
        self._fill = fill
        self._quoted_name = quote_name(table.name)
        for argument_name, argument in ("in_specs", in_specs), ("fill", fill):
            if isinstance(argument, Mapping):
                for path in argument:
                    self._check_parameter_exists(argument_name, path)
        for value in fill.values() if isinstance(fill, Mapping) else [fill]:
            if not isinstance(value, int | float):
                raise UsageError(
                    f"Invalid `fill` {value!r}. Expected a number, or a dict of numbers by parameter name."
                )

    def _check_parameter_exists(self, argument_name: str, path: str) -> None:
        """Raise UsageError unless `path`, a key of the argument `argument_name`, starts with a kernel parameter."""
        parameters = self._table.parameters
        name = str(path).partition("[")[0].partition(".")[0]
        if name not in parameters.names and not parameters.has_var_keyword:
            raise UsageError(
                f"`{argument_name}` names {quote_name(name)}, which is not a parameter of {self._quoted_name}. "
                f"{format_suggestion(name, parameters.names)}"
            )

    def plan_call(self, call: BoundCall) -> PaddingPlan:
        """Select the signature to pad `call` to, and return the plan for doing so.

        Raises:
            UndeclaredCallError: No built signature is large enough, and the load does not build on a miss.
        """
        names = self._parse_input_specs(call.signature)
        dimensions = self._list_dimensions(call, names)
        dimensions_by_name = self._index_dimensions_by_name(dimensions)
        shard_sizes = self._select_shard_sizes(call.signature, dimensions)
        shard_sizes_by_name = {dimension.name: size for dimension, size in zip(dimensions, shard_sizes)}
        padded_dimensions = {
            name: PaddedDimension(
                dimension.size, dimension.shard_count, dimension.shard_size, shard_sizes_by_name[name]
            )
            for name, dimension in dimensions_by_name.items()
        }
        global_sizes = [dimension.shard_count * size for dimension, size in zip(dimensions, shard_sizes)]
        signature = _replace_sizes(call.signature, global_sizes)
        fill_values = self._get_fill_values(call, names)
        return PaddingPlan(self._table.name, signature, padded_dimensions, names, fill_values, self._out_specs)

    def _parse_input_specs(self, signature: Signature) -> list[DimensionNames]:
        """Return the dimension names of each tensor of `signature`."""
        tensors = signature.get_tensor_specs()
        specs = normalize_input_specs(self._in_specs, signature)
        if len(specs) != len(tensors):
            raise UsageError(
                f"{self._quoted_name} got {pluralize(len(specs), 'input spec')} for the tensors "
                f"{join_with_and(tensors)}. Pass one spec for each tensor, "
                "with None for each dimension that is not padded."
            )
        return [parse_dimension_names(spec, tensor, path) for spec, (path, tensor) in zip(specs, tensors.items())]

    def _list_dimensions(self, call: BoundCall, names: Sequence[DimensionNames]) -> list[_Dimension]:
        """Return every dimension of every tensor of `call`, in the signature's order."""
        # Sharding a probe signature, in which every size is the device count, reveals each dimension's shard count.
        device_count = self._resolver.device_count
        probe = _replace_sizes(call.signature, [device_count] * sum(map(len, names)))
        probe_shards = self._resolver.to_local_signature(probe).get_tensor_specs()
        return [
            _Dimension(name, size, device_count // probe_size, f"dimension {axis} of {path}")
            for tensor, tensor_names, (path, shard) in zip(call.tensors, names, probe_shards.items())
            for axis, (name, size, probe_size) in enumerate(zip(tensor_names, get_untraced_shape(tensor), shard.shape))
        ]

    def _index_dimensions_by_name(self, dimensions: Sequence[_Dimension]) -> dict[str, _Dimension]:
        """Return the first dimension of each name, after checking that the others have its size and shard count."""
        dimensions_by_name: dict[str, _Dimension] = {}
        for dimension in dimensions:
            if dimension.name is None:
                continue
            first = dimensions_by_name.setdefault(dimension.name, dimension)
            if first.size != dimension.size:
                raise CallError(
                    f"{self._quoted_name} pads {first.label} and {dimension.label} together as "
                    f"{quote_name(dimension.name)}, but their sizes differ: {get_size_hint(first.size)} and "
                    f"{get_size_hint(dimension.size)}. Give them different names in `in_specs`."
                )
            if first.shard_count != dimension.shard_count:
                raise ShardingError(
                    f"{self._quoted_name} pads {first.label} and {dimension.label} together as "
                    f"{quote_name(dimension.name)}, but their shard counts differ: {first.shard_count} and "
                    f"{dimension.shard_count}. Shard them over the same mesh axes."
                )
        return dimensions_by_name

    def _select_shard_sizes(self, signature: Signature, dimensions: Sequence[_Dimension]) -> list[int]:
        """Return the flattened shard sizes of the signature to run.

        That is the smallest declared signature that is large enough. If there is none, each padded size is rounded up
        to a power of two.
        """
        build_client = self._table.build_client
        candidates = sorted(
            self._table.get_declared_size_variants(signature),
            key=lambda candidate: (_count_elements(candidate), get_signature_sizes(candidate)),
        )
        smallest = next(
            (candidate for candidate in candidates if _can_pad_to(get_signature_sizes(candidate), dimensions)), None
        )
        if smallest and not (build_client and build_client.is_recording):
            return get_signature_sizes(smallest)
        rounded_sizes = [_round_up_global_size(dimension) for dimension in dimensions]
        rounded = self._resolver.to_local_signature(_replace_sizes(signature, rounded_sizes))
        if not build_client:
            shard = _replace_sizes(signature, [get_size_hint(dimension.shard_size) for dimension in dimensions])
            error = self._table.create_miss_error(shard, rounded)
            if self._resolver.is_sharded:
                raise UndeclaredCallError(f"The shapes below are those of one shard.\n{error}")
            raise error
        # Under `pallas-aot record`, prefer sizes rounded up to powers of two if they are smaller than the best declared
        # signature. Otherwise a decoding step would be padded to the length of a training batch.
        return get_signature_sizes(min(smallest or rounded, rounded, key=_count_elements))

    def _get_fill_values(self, call: BoundCall, names: Sequence[DimensionNames]) -> list[float]:
        """Return the padding value of each tensor. Raise CallError if a padded integer tensor cannot store it."""
        fill_values = []
        specs = call.signature.get_tensor_specs()
        parameter_names = call.signature.get_tensor_argument_names()
        for path, parameter_name, tensor, tensor_names in zip(specs, parameter_names, call.tensors, names):
            fill = self._fill
            if isinstance(fill, Mapping):
                fill = fill.get(path, fill.get(parameter_name, 0))
            is_integral = not DTYPES[specs[path].dtype].is_inexact
            if any(tensor_names) and is_integral and not _is_representable(tensor.dtype, fill):
                raise CallError(
                    f"{self._quoted_name} cannot fill {path}: {specs[path]} with {fill!r}, which that dtype cannot "
                    "represent. Pass `fill` as a dict by parameter name."
                )
            fill_values.append(fill)
        return fill_values


def _replace_sizes(signature: Signature, sizes: Sequence[int]) -> Signature:
    remaining = iter(sizes)
    return signature.map_tensors(lambda spec: spec._replace(shape=tuple(next(remaining) for _ in spec.shape)))


def _count_elements(signature: Signature) -> int:
    return sum(math.prod(spec.shape) for spec in signature.get_tensor_specs().values())


def _can_pad_to(sizes: Sequence[int], dimensions: Sequence[_Dimension]) -> bool:
    """Return whether `dimensions` can be padded to the shard sizes `sizes`. Unnamed ones must match exactly."""
    pairs = list(zip(dimensions, sizes))
    sizes_by_name: dict[str, int] = {}
    return (
        all(sizes_by_name.setdefault(dimension.name, size) == size for dimension, size in pairs if dimension.name)
        and all(dimension.size == dimension.shard_count * size for dimension, size in pairs if not dimension.name)
        and all(dimension.size <= dimension.shard_count * size for dimension, size in pairs if dimension.name)
    )


def _round_up_global_size(dimension: _Dimension) -> int:
    """Return the global size of `dimension`. If it is padded, each shard is rounded up to a power of two."""
    if not dimension.name:
        return int(dimension.size)
    shard_size = dimension.shard_size
    power = 1
    while power < shard_size:
        power *= 2
    return dimension.shard_count * power


def _is_representable(dtype: torch.dtype, fill: float) -> bool:
    """Return whether the integer or boolean `dtype` has the value `fill`."""
    if dtype == torch.bool:
        return fill in (0, 1)
    limits = torch.iinfo(dtype)
    return limits.min <= fill <= limits.max and fill == int(fill)
