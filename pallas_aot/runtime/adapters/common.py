"""Helpers that the adapters share: autocast, mesh axes, deferred gradient errors and the lookup of stock kernels.

torch_xla's kernel functions accept tensors that require a gradient even if they have no backward pass, as inference
outside `no_grad` needs, and silently drop the gradient. In the adapters such a call succeeds too, but a backward pass
that reaches its result raises GradientError.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from pallas_aot.payloads.errors import GradientError, UnknownKernelError
from pallas_aot.runtime.dispatch.binding import Argument
from pallas_aot.runtime.dispatch.executable import NAMESPACE
from pallas_aot.runtime.kernel import Kernel, get_kernel_by_handle, get_kernel_impl
from pallas_aot.runtime.loading import Kernels, index_kernels_by_stock_name
from pallas_aot.runtime.torch_ops.internals import is_forward_ad_active, is_transformed

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import Backend

MATMUL_DTYPES = torch.float32, torch.bfloat16  # The operand dtypes that TPU matrix multiplications support.
_HEAD_AXES = ("tensor", "model")  # The names that Transformers and torch_xla's guides give the axis that shards heads.


class AxisGroup(NamedTuple):
    """A set of mesh axes that together shard one tensor dimension."""

    names: tuple[str | int, ...]
    shard_count: int  # The product of the axis sizes.


class MeshAxes(NamedTuple):
    """The axes of a mesh, grouped by whether they shard the batch or the attention heads."""

    batch: AxisGroup
    heads: AxisGroup
    all_axes: AxisGroup


def group_mesh_axes(backend: "Backend", mesh: Hashable) -> MeshAxes:
    """Group the axes of `mesh`. Those named "tensor" or "model" shard the heads, and all others shard the batch."""
    wrapped_mesh = backend.wrap_mesh(mesh)
    sizes = dict(zip(wrapped_mesh.names, wrapped_mesh.sizes))

    def create_group(names: Sequence[str | int]) -> AxisGroup:
        return AxisGroup(tuple(names), math.prod(sizes[name] for name in names))

    return MeshAxes(
        batch=create_group([name for name in sizes if name not in _HEAD_AXES]),
        heads=create_group([name for name in sizes if name in _HEAD_AXES]),
        all_axes=create_group(list(sizes)),
    )


def apply_autocast(backend: "Backend", *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Cast the operands of a matrix product to the autocast dtype, if autocast is enabled."""
    if not torch.is_autocast_enabled(backend.DEVICE):
        return tensors
    dtype = torch.get_autocast_dtype(backend.DEVICE)
    return tuple(tensor.to(dtype) for tensor in tensors)


def call_deferring_gradient_error(kernel: Kernel, /, *args: Argument, **kwargs: Argument) -> torch.Tensor:
    """Call `kernel`. If a required gradient was not built, raise GradientError only in the backward pass."""
    return _call_by_handle(get_kernel_impl(kernel).handle, args, kwargs)


@torch.compiler.allow_in_graph
def _call_by_handle(handle: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> torch.Tensor:
    """Implement `call_deferring_gradient_error`. Dynamo does not trace this, because it could not catch the error."""
    kernel = get_kernel_by_handle(handle)
    try:
        return kernel(*args, **kwargs)
    except GradientError as error:
        if is_forward_ad_active() or is_transformed():
            raise  # Forward mode and `torch.func` transforms need the derivative together with the result.
        message = str(error)
    grad_inputs = [
        value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor) and value.requires_grad
    ]
    return _DeferredGradientError.apply(lambda: kernel(*args, **kwargs), message, *grad_inputs)


class _DeferredGradientError(torch.autograd.Function):
    """An autograd function that runs a kernel in the forward pass and raises GradientError in the backward pass."""

    @staticmethod
    def forward(
        ctx: torch.autograd.function.FunctionCtx,
        call_kernel: Callable[[], torch.Tensor],
        message: str,
        *grad_inputs: torch.Tensor,
    ) -> torch.Tensor:
        ctx.message = message
        ctx.input_types = [(tensor.shape, tensor.dtype) for tensor in grad_inputs]
        return call_kernel()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, cotangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        scalar = _raise_missing_gradient(cotangent, ctx.message)
        return None, None, *[scalar.to(dtype).expand(shape) for shape, dtype in ctx.input_types]


@torch.library.custom_op(f"{NAMESPACE}::missing_gradient", mutates_args=())
def _raise_missing_gradient(cotangent: torch.Tensor, message: str) -> torch.Tensor:
    """Raise GradientError at run time. This is an operator because compilers trace even an unused backward pass."""
    raise GradientError(message)


_raise_missing_gradient.register_fake(lambda cotangent, message: cotangent.new_empty(()))


class StockKernels:
    """A lookup of loaded kernels by the name of the stock function that they were built from."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._kernels_by_stock_name = index_kernels_by_stock_name(kernels)

    def get(self, name: str) -> Kernel:
        """Return the kernel built from the stock function `name`, or else the kernel called `name`.

        Raises:
            UnknownKernelError: The registry has neither.
        """
        if name not in self._kernels_by_stock_name:
            if name not in self._kernels:
                raise UnknownKernelError(
                    f"The registry has no kernel {name} for {self._kernels.target}. Declare it in the manifest with "
                    f"`function: pallas_aot.stock:{name}`, or run the program under `pallas-aot record`."
                )
            self._kernels_by_stock_name[name] = self._kernels[name]
        return self._kernels_by_stock_name[name]
