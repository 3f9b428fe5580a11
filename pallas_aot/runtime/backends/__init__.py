"""The frameworks that run kernels. Each subpackage implements `protocol.Backend`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from pallas_aot.runtime import create_missing_framework_error
from pallas_aot.runtime.torch_ops.internals import get_extension_device_type

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import Backend


def get_current_backend() -> Backend:
    """Return the backend for the framework that this process uses, without importing the other framework."""
    # torch imports torch_tpu automatically on a TPU host, so an explicit import of torch_xla takes precedence.
    if get_extension_device_type() == "tpu" and not sys.modules.get("torch_xla"):
        from pallas_aot.runtime.backends import tpu

        return tpu
    try:
        from pallas_aot.runtime.backends import xla
    except ModuleNotFoundError as error:
        raise create_missing_framework_error(error) from None
    return xla
