"""Writes the arrays of a failed run to an `.npz` file, for `verify --run --save-failures`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pallas_aot.compiler.worker.run.execution import round_to_dtype
from pallas_aot.numerics.evaluation import NamedArrays, make_cotangents
from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.payloads.signatures import Signature

_NON_NUMPY_DTYPES = {"bf16", "f8e4m3fn", "f8e5m2"}  # An `.npz` file cannot name these, but f32 holds them exactly.


def save_failure(
    path: Path,
    artifact: Artifact,
    signature: Signature,
    inputs: Sequence[np.ndarray],
    actual: NamedArrays,
    expected: NamedArrays,
) -> None:
    """Write the inputs and cotangents of `artifact`, its `actual` values and the `expected` ones to `path`."""
    arrays = {
        f"input/{name}": _to_portable_array(values, spec.dtype)
        for (name, spec), values in zip(signature.get_tensor_specs().items(), inputs)
    }
    if gradient := artifact.gradient:
        for index, values in zip(gradient.outputs, make_cotangents(artifact.outputs, gradient)):
            arrays[f"cotangent/output {index}"] = _to_portable_array(values, artifact.outputs[index].dtype)
    for prefix, named_arrays in ("actual", actual), ("expected", expected):
        for name, typed_array in named_arrays.items():
            arrays[f"{prefix}/{name}"] = _to_portable_array(typed_array.array, typed_array.dtype)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
    except OSError as error:
        raise RegistryError(
            f"Cannot write {escape_control_characters(str(path))}: {error.strerror}. "
            "Pass a writable directory to --save-failures."
        ) from None


def _to_portable_array(values: np.ndarray, dtype: str) -> np.ndarray:
    rounded = round_to_dtype(np.asarray(values), dtype)
    return rounded.astype(np.float32) if dtype in _NON_NUMPY_DTYPES else rounded
