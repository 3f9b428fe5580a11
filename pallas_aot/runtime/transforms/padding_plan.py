"""The torch operations that pad one call's inputs and remove the padding from its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from pallas_aot.payloads.errors import UsageError
from pallas_aot.payloads.formatting import pluralize, quote_name
from pallas_aot.payloads.signatures import Signature, TensorSpec
from pallas_aot.runtime.dispatch.binding import Size
from pallas_aot.runtime.torch_ops.internals import pause_jit_trace
from pallas_aot.runtime.transforms.specs import DimensionNames, OutSpecs, normalize_output_specs, parse_dimension_names

if TYPE_CHECKING:
    from pallas_aot.runtime.dispatch.executable import FlatFunction


class PaddedDimension(NamedTuple):
    """The original and padded sizes of the dimensions that share one name.

    Each shard is padded separately, so that no data moves between devices.
    """

    size: Size
    shard_count: int
    shard_size: Size
    padded_shard_size: int

    @property
    def padded_size(self) -> int:
        """The global size after padding."""
        return self.shard_count * self.padded_shard_size


PaddedAxes = Mapping[int, PaddedDimension]  # The padded dimensions of one tensor, by axis.


class PaddingPlan(NamedTuple):
    """The padding that takes one call to a built signature, and its outputs back to the original sizes.

    Attributes:
        kernel_name: The kernel's name, for error messages.
        signature: The global signature after padding.
        padded_dimensions: The sizes for each dimension name.
        dimension_names: The dimension names of each input, in the signature's order.
        fill_values: The padding value of each input, in the signature's order.
        out_specs: The `out_specs` argument of `Kernel.padded`.
    """

    kernel_name: str
    signature: Signature
    padded_dimensions: Mapping[str, PaddedDimension]
    dimension_names: Sequence[DimensionNames]
    fill_values: Sequence[float]
    out_specs: OutSpecs

    def pad_inputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return `tensors`, which are in the signature's order, padded to the plan's signature."""
        return list(map(_pad_tensor, tensors, map(self._get_padded_axes, self.dimension_names), self.fill_values))

    def wrap_function(self, function: FlatFunction, output_specs: Sequence[TensorSpec]) -> FlatFunction:
        """Return a function that pads its inputs, runs `function`, and unpads its outputs of `output_specs`."""
        output_axes = self._get_padded_output_axes(output_specs)
        if all(dimension.size == dimension.padded_size for dimension in self.padded_dimensions.values()):
            return function
        input_axes = [self._get_padded_axes(names) for names in self.dimension_names]
        fill_values = self.fill_values

        def call_padded(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            outputs = function(list(map(_pad_tensor, tensors, input_axes, fill_values)))
            return list(map(_unpad_tensor, outputs, output_axes))

        return call_padded

    def _get_padded_axes(self, names: DimensionNames) -> PaddedAxes:
        return {axis: self.padded_dimensions[name] for axis, name in enumerate(names) if name}

    def _get_padded_output_axes(self, outputs: Sequence[TensorSpec]) -> list[PaddedAxes]:
        """Return the padded axes of each output. Raise UsageError if `out_specs` does not match `outputs`."""
        specs = normalize_output_specs(self.out_specs, outputs)
        if not isinstance(specs, tuple | list) or len(specs) != len(outputs):
            raise UsageError(
                f"{quote_name(self.kernel_name)} has {pluralize(len(outputs), 'output')}, but `out_specs` is "
                f"{self.out_specs!r}. Pass a list with one spec for each output."
            )
        output_axes = []
        for output_index, (spec, output) in enumerate(zip(specs, outputs)):
            names = parse_dimension_names(spec, output, f"output {output_index}")
            for axis, name in enumerate(names):
                if name and name not in self.padded_dimensions:
                    raise UsageError(
                        f"The spec of output {output_index} has the dimension name {quote_name(name)}, which is not in "
                        f"`in_specs`. Expected None or one of {list(self.padded_dimensions)}."
                    )
                if name and output.shape[axis] != self.padded_dimensions[name].padded_size:
                    raise UsageError(
                        f"Dimension {axis} of output {output_index}: {output} cannot be unpadded as "
                        f"{quote_name(name)}, whose padded size is {self.padded_dimensions[name].padded_size}. "
                        "Correct `out_specs`."
                    )
            output_axes.append(self._get_padded_axes(names))
        return output_axes


def get_untraced_shape(tensor: torch.Tensor) -> torch.Size:
    """Return the shape of `tensor`, with ints even under `torch.jit.trace`."""
    with pause_jit_trace():
        return tensor.shape


def _pad_tensor(tensor: torch.Tensor, padded_axes: PaddedAxes, fill: float) -> torch.Tensor:
    # A sharded dimension is padded in two steps: first until it splits evenly, and then within each shard.
    sizes = {
        axis: dimension.shard_count * dimension.shard_size if dimension.shard_count > 1 else dimension.padded_size
        for axis, dimension in padded_axes.items()
    }
    tensor = _resize_axes(tensor, sizes, fill)
    for axis, dimension in padded_axes.items():
        if dimension.shard_count > 1:
            tensor = _resize_shards(tensor, axis, dimension.shard_count, dimension.padded_shard_size, fill)
    return tensor


def _unpad_tensor(tensor: torch.Tensor, padded_axes: PaddedAxes) -> torch.Tensor:
    for axis, dimension in padded_axes.items():
        if dimension.shard_count > 1:
            tensor = _resize_shards(tensor, axis, dimension.shard_count, dimension.shard_size)
    return _resize_axes(tensor, {axis: dimension.size for axis, dimension in padded_axes.items()})


def _resize_shards(
    tensor: torch.Tensor, axis: int, shard_count: int, shard_size: Size, fill: float = 0
) -> torch.Tensor:
    """Pad or truncate each of the `shard_count` shards along `axis` to `shard_size`."""
    global_size = get_untraced_shape(tensor)[axis]
    if global_size == shard_count * shard_size:
        return tensor
    shards = tensor.unflatten(axis, (shard_count, global_size // shard_count))
    return _resize_axes(shards, {axis + 1: shard_size}, fill).flatten(axis, axis + 1)


def _resize_axes(tensor: torch.Tensor, sizes: Mapping[int, Size], fill: float = 0) -> torch.Tensor:
    """Pad or truncate the end of each axis in `sizes`, in at most one operation. Unlike a slice, it creates no view."""
    shape = get_untraced_shape(tensor)
    if all(shape[axis] == size for axis, size in sizes.items()):
        return tensor
    # torch_xla cannot pad an fp8 tensor. bf16 represents every fp8 value exactly.
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1:
        return _resize_axes(tensor.bfloat16(), sizes, fill).to(tensor.dtype)
    changes = [sizes[axis] - shape[axis] if axis in sizes else 0 for axis in range(min(sizes), tensor.ndim)]
    return torch.constant_pad_nd(tensor, [width for change in reversed(changes) for width in (0, change)], fill)
