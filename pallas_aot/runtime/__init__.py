"""The runtime, which loads a registry and calls its kernels from PyTorch. No module in it imports JAX."""

import importlib.util
import os
import sys

from pallas_aot.payloads.errors import MissingDependencyError


def create_missing_framework_error(error: ModuleNotFoundError) -> MissingDependencyError:
    """Return the error for a failed import of torch or torch_xla, with installation instructions."""
    python_hint = ""
    if sys.version_info >= (3, 14):
        python_hint = " on Python 3.10 to 3.13, the only versions that torch_xla has wheels for"
    if error.name == "torch_xla" and importlib.util.find_spec("torch_tpu"):
        if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
            cause = "TORCH_DEVICE_BACKEND_AUTOLOAD prevents torch from loading it"
        else:
            cause = "it has found no TPU"
        return MissingDependencyError(
            f"torch_tpu is installed, but {cause}. Without a TPU, the `cpu` target needs torch_xla: "
            f"run `pip install 'pallas-aot[xla]'` in another environment{python_hint}."
        )
    return MissingDependencyError(
        f"Calling kernels needs {error.name}, which is not installed. Run `pip install 'pallas-aot[xla]'`{python_hint}."
    )


try:
    import torch  # noqa: F401  # Imported here so that every runtime module raises the same error.
except ModuleNotFoundError as error:
    raise create_missing_framework_error(error) from None
