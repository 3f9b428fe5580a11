"""The stock kernels. A kernel that torch_xla 2.9 also bundles has torch_xla's name, parameters and block sizes.

A manifest refers to a stock kernel as `function: pallas_aot.stock:flash_attention`. Importing this package does not
import JAX, but accessing a kernel does.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pallas_aot.stock.metadata import Function

# The module of each kernel. The compiler reads these names in a process that has no JAX.
KERNELS = {
    "flash_attention": "flash",
    "splash_attention": "splash",
    "masked_attention": "masked",
    "gmm": "grouped",
    "take_rows": "rows",
    "tgmm": "grouped",
    "paged_attention": "paged",
    "multi_queries_paged_attention": "paged",
    "ragged_paged_attention": "ragged",
    "quantized_matmul_int8": "quantized",
}
# With the JAX version that torch_xla 2.9 pins, these kernels use torch_xla's implementation and tuned block sizes.
BUNDLED_KERNELS = "multi_queries_paged_attention", "ragged_paged_attention", "quantized_matmul_int8"
BUNDLED_JAX_VERSION = "0.7.1"


def __getattr__(name: str) -> "Function":
    if name not in KERNELS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{KERNELS[name]}"), name)


def __dir__() -> list[str]:
    return list(KERNELS)
