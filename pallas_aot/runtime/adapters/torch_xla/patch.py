"""Patches that redirect torch_xla's bundled Pallas kernels to a registry, and that can be undone."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from types import CellType, ModuleType, TracebackType

import torch

from pallas_aot.runtime import create_missing_framework_error
from pallas_aot.runtime.dispatch.binding import Argument
from pallas_aot.runtime.loading import Kernels
from pallas_aot.runtime.torch_ops.internals import discard_compiled_graphs, unregister_library

try:
    from torch_xla.experimental import custom_kernel, splash_attention

    from pallas_aot.runtime.adapters.torch_xla.calls import StockCalls
except ModuleNotFoundError as error:
    raise create_missing_framework_error(error) from None

KernelFunction = Callable[..., torch.Tensor]

# torch_xla's functions that have the same parameters as their stock kernels.
_FUNCTION_NAMES = (
    "gmm",
    "tgmm",
    "paged_attention",
    "ragged_paged_attention",
    "multi_queries_paged_attention",
    "quantized_matmul_int8",
)
_OPERATOR_NAMES = tuple(name for name in ("flash_attention", *_FUNCTION_NAMES) if name != "tgmm")

# `torch_xla.launch` runs a thread for each device, and each may install or undo a replacement while the others make
# calls. torch_xla therefore stays patched while any thread has a replacement, and the latest one serves all threads.
_active_replacements: list["Replacement"] = []
_patches = contextlib.ExitStack()
_replacement_lock = threading.Lock()


class Replacement(contextlib.AbstractContextManager["Replacement"]):
    """A replacement of torch_xla's kernels, which is active until `undo` is called or its `with` block ends."""

    def __init__(self, kernels: Kernels) -> None:
        self._calls = StockCalls(kernels)
        self._thread = threading.current_thread()
        with _replacement_lock:
            is_first_replacement = not _active_replacements
            other_replacements = [
                other
                for other in _active_replacements
                if other._thread is not self._thread and other._thread.is_alive()
            ]
            _active_replacements[:] = [*other_replacements, self]
            if is_first_replacement:
                _install_patches()
            # No Dynamo guard detects that torch_xla's kernels were replaced, so compiled graphs must be discarded.
            discard_compiled_graphs()

    def undo(self) -> None:
        """Deactivate this replacement, and restore torch_xla's kernels if no other replacement is active."""
        with _replacement_lock:
            if self in _active_replacements:
                if len(_active_replacements) == 1:
                    _patches.close()
                _active_replacements.remove(self)
                discard_compiled_graphs()

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.undo()


def replace_torch_xla_kernels(kernels: Kernels) -> Replacement:
    """Make torch_xla's bundled Pallas kernels run from `kernels`, with no JAX.

    The replacement covers `flash_attention`, `splash_attention`, `gmm`, `tgmm`, `paged_attention`,
    `ragged_paged_attention`, `multi_queries_paged_attention` and `quantized_matmul_int8`, even in modules that have
    already imported them. It takes effect immediately and in every thread, and discards the graphs of `torch.compile`.
    A second call from the same thread replaces the first.

    Args:
        kernels: The result of `load`, with a stock kernel for each torch_xla function that the program calls. Calling
            a function whose kernel is missing raises `UnknownKernelError`.

    Returns:
        A context manager. Leaving it, or calling its `undo` method, restores torch_xla's kernels.

    Raises:
        MissingDependencyError: torch_xla is not installed.
    """
    return Replacement(kernels)


def _install_patches() -> None:
    for name in _FUNCTION_NAMES:
        # Each exported function is a `requires_jax` wrapper. Replacing the function in its closure also affects modules
        # that have already imported the wrapper.
        wrapper = getattr(custom_kernel, name)
        cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("func")]
        function = _make_replacement_function(name, wrapper, cell.cell_contents)
        _patch_attribute(cell, "cell_contents", function)
        _patch_attribute(custom_kernel, name, function)
    # flash_attention and splash_attention call these `apply` methods. torch_xla's `GMM` and `gmm_backward` need no
    # patch, because they call the patched `gmm` and `tgmm`.
    _patch_attribute(
        custom_kernel.FlashAttention,
        "apply",
        staticmethod(lambda *args: _active_replacements[-1]._calls.call_flash_attention(*args)),
    )
    _patch_attribute(
        splash_attention.SplashAttention,
        "apply",
        staticmethod(lambda *args: _active_replacements[-1]._calls.call_splash_attention(*args)),
    )
    # torch_xla's operators have no derivative, and their fake implementations return wrong dtypes. Registering their
    # Python bodies for the autograd dispatch key runs those first, so tracers record pallas_aot operators.
    library = torch.library.Library("xla", "IMPL")
    _patches.callback(unregister_library, library)
    for name in _OPERATOR_NAMES:
        library.impl(name, getattr(custom_kernel, f"{name}_xla"), "AutogradXLA")


def _patch_attribute(owner: type | ModuleType | CellType, name: str, function: KernelFunction) -> None:
    """Set the attribute `name` of `owner` to `function`, and register the inverse operation in `_patches`."""
    if isinstance(owner, type) and name not in vars(owner):
        _patches.callback(delattr, owner, name)
    else:
        _patches.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, function)


def _make_replacement_function(name: str, wrapper: KernelFunction, original: KernelFunction) -> KernelFunction:
    """Return the replacement for torch_xla's function `original`, which torch_xla exports inside `wrapper`."""
    parameter_names = list(inspect.signature(original).parameters)
    use_kernel_index = parameter_names.index("use_kernel") if "use_kernel" in parameter_names else len(parameter_names)

    @functools.wraps(original)
    def call_replacement(*args: Argument, **kwargs: Argument) -> torch.Tensor:
        if not _active_replacements:  # The patches are undone, but the caller imported this function before that.
            return wrapper(*args, **kwargs)
        use_kernel = args[use_kernel_index] if use_kernel_index < len(args) else kwargs.get("use_kernel", True)
        if not use_kernel:  # With `use_kernel=False`, torch_xla runs only torch operations.
            return original(*args, **kwargs)
        return _active_replacements[-1]._calls.call_function(name, args, kwargs)

    return call_replacement
