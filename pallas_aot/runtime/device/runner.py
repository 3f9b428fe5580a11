"""Runs stored programs directly on this process's device, without a `Kernel`."""

from collections.abc import Sequence

import numpy as np
import torch

from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.registry.stores import Store
from pallas_aot.runtime.backends import get_current_backend
from pallas_aot.runtime.backends.protocol import LoadedModule
from pallas_aot.runtime.dispatch.binding import TORCH_DTYPES
from pallas_aot.runtime.dispatch.executable import NAMESPACE

# The exceptions of XLA when it compiles or runs a program. A crashed process pool raises a RuntimeError too.
XLA_ERRORS = RuntimeError, ValueError
_MAX_SUMMARY_LENGTH = 500


def format_error_summary(error: Exception) -> str:
    """Return the first line of `error`, truncated and with control characters escaped."""
    return escape_control_characters(str(error).strip().split("\n")[0][:_MAX_SUMMARY_LENGTH])


class DeviceRunner:
    """The `ProgramRunner` that uses this process's backend."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._modules: dict[BlobRef, LoadedModule] = {}

    def __reduce__(self) -> tuple[type["DeviceRunner"], tuple[Store]]:
        """Pickle only the store, because a loaded module is valid only in the process that loaded it."""
        return DeviceRunner, (self._store,)

    def to_device(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        """Convert `values` to `dtype`, and copy them to the device."""
        return torch.from_numpy(values).to(TORCH_DTYPES[dtype]).to(get_current_backend().DEVICE)

    def run_program(
        self, program: Program, inputs: Sequence[torch.Tensor], results: Sequence[TensorSpec]
    ) -> list[torch.Tensor]:
        """Run `program` on `inputs`. Its module is loaded on first use, and cached."""
        if program.hlo not in self._modules:
            self._modules[program.hlo] = get_current_backend().load_module(
                f"{NAMESPACE}::check", self._store, program, results, ()
            )
        return self._modules[program.hlo](inputs)

    def to_host(self, arrays: Sequence[torch.Tensor]) -> list[np.ndarray]:
        """Copy `arrays` to the host as float64 or complex128 NumPy arrays."""
        tensors = get_current_backend().to_host(arrays)
        return [tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy() for tensor in tensors]
