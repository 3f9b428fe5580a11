"""`pallas_aot.register_transformers`: attention and mixture-of-experts layers for Transformers 5."""

import functools
from collections.abc import Callable

import torch

from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.runtime.adapters.common import StockKernels
from pallas_aot.runtime.adapters.transformers.attention import attention_forward
from pallas_aot.runtime.adapters.transformers.cache_patch import patch_sliding_window_cache
from pallas_aot.runtime.adapters.transformers.experts import experts_forward
from pallas_aot.runtime.adapters.transformers.masks import IMPLEMENTATION_NAME, make_mask
from pallas_aot.runtime.kernel import get_kernel_impl
from pallas_aot.runtime.loading import Kernels
from pallas_aot.runtime.torch_ops.internals import discard_compiled_graphs


def register_transformers(kernels: Kernels) -> None:
    """Add `attn_implementation="pallas_aot"` and `experts_implementation="pallas_aot"` to Transformers.

    A second call replaces the first, for every model, and discards the graphs of `torch.compile`. This also patches
    Transformers' sliding-window cache, which otherwise fails in torch_xla on a sequence shorter than the window.

    Args:
        kernels: The result of `load`. Attention layers run its stock `masked_attention`, and expert layers its stock
            `gmm`. A layer whose kernel is missing raises `UnknownKernelError` at its first call.

    Raises:
        MissingDependencyError: Transformers 5 is not installed.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise MissingDependencyError(
            f"register_transformers needs Transformers 5 ({error}). Run: pip install 'pallas-aot[transformers]'"
        ) from None
    patch_sliding_window_cache()
    get_handle = _make_handle_getter(StockKernels(kernels))
    AttentionInterface.register(IMPLEMENTATION_NAME, functools.partial(attention_forward, get_handle))
    AttentionMaskInterface.register(IMPLEMENTATION_NAME, make_mask)
    ExpertsInterface.register(IMPLEMENTATION_NAME, functools.partial(experts_forward, get_handle))
    discard_compiled_graphs()  # Compiled graphs may still call the kernels of an earlier `register_transformers` call.


def _make_handle_getter(stock_kernels: StockKernels) -> Callable[[str], str]:
    """Return a function that looks up a stock kernel's handle on demand, since a model may not need every kernel."""

    @torch.compiler.assume_constant_result
    def get_handle(name: str) -> str:
        return get_kernel_impl(stock_kernels.get(name)).handle

    return get_handle
