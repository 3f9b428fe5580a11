"""The spec arguments of `sharded` and `padded`, and their matching to a call's tensors."""

from collections.abc import Mapping, Sequence

from pallas_aot.payloads.errors import UsageError
from pallas_aot.payloads.signatures import Signature, TensorSpec

PartitionSpec = Sequence[str | int | Sequence[str | int] | None]  # A spec has one entry for each dimension.
InSpecs = Sequence[PartitionSpec | None] | Mapping[str, PartitionSpec]
OutSpecs = PartitionSpec | Sequence[PartitionSpec]
Fill = float | Mapping[str, float]
DimensionNames = Sequence[str | None]  # Each dimension of a tensor has a name, or None if it is not padded.


def normalize_input_specs(in_specs: InSpecs, signature: Signature) -> list[PartitionSpec | None]:
    """Return the specs in the order of the signature's tensors, with None for a tensor that a mapping omits."""
    if isinstance(in_specs, Mapping):
        return [
            in_specs.get(path, in_specs.get(name))
            for path, name in zip(signature.get_tensor_specs(), signature.get_tensor_argument_names())
        ]
    # In a list of specs, None is the placeholder for a static argument.
    return [spec for spec in in_specs if spec is not None]


def normalize_output_specs(out_specs: OutSpecs, outputs: Sequence[TensorSpec]) -> Sequence[object]:
    """Return one spec for each output, wrapping the bare spec of a single output in a list."""
    if len(outputs) != 1:
        return out_specs
    match out_specs:
        # For a vector, (("x", "y"),) is one spec that splits it over two axes, not a list of specs.
        case [tuple() | list() as spec] if len(spec) == len(outputs[0].shape):
            return [spec]
    return [out_specs]


def parse_dimension_names(spec: object, tensor: TensorSpec, tensor_name: str) -> DimensionNames:
    """Validate a spec of `padded` for `tensor`, and return the name of each dimension. None pads no dimension."""
    if spec is None:
        return [None] * len(tensor.shape)
    if isinstance(spec, tuple | list) and len(spec) == len(tensor.shape):
        names = [name for name in spec if name is None or (name and isinstance(name, str))]
        if len(names) == len(spec):
            return names
    raise UsageError(f"The spec of {tensor_name}: {tensor} needs a name or None for each dimension, but is {spec!r}.")
