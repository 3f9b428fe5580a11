"""The `autograd.Function`s of direct calls and of operators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch

from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.errors import GradientError
from pallas_aot.payloads.formatting import join_with_and, quote_name
from pallas_aot.payloads.signatures import Signature
from pallas_aot.runtime.dispatch.executable import ExecutableResolver, Runnable
from pallas_aot.runtime.torch_ops.internals import (
    SingleLevelFunction,
    is_forward_ad_active,
    is_legacy_batched_tensor,
    is_transformed,
    set_forward_grad_enabled,
)

Context: TypeAlias = torch.autograd.function.FunctionCtx
forward_ad = torch.autograd.forward_ad


def is_autograd_recording(kernel_name: str, tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether autograd would record an operation on `tensors`.

    Raises:
        GradientError: A tensor has a forward-mode tangent.
    """
    if is_forward_ad_active() and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise GradientError(
            f"{quote_name(kernel_name)} has no forward-mode derivative, which `jvp`, `jacfwd` and `hessian` need. "
            "Use `vjp` or `jacrev`, which run the backward pass."
        )
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def needs_gradient(
    resolver: ExecutableResolver, signature: Signature, executable: Runnable, tensors: Sequence[torch.Tensor]
) -> bool:
    """Return whether autograd is recording this call and an output is differentiable.

    If so, this builds the gradient programs that a build on a miss has skipped.

    Raises:
        GradientError: An input requires a gradient that was not built, and would otherwise silently get zero.
    """
    if not is_autograd_recording(resolver.name, tensors):
        return False
    if not any(DTYPES[spec.dtype].is_inexact for spec in executable.outputs):
        return False
    executable.ensure_built("forward")
    names = signature.get_tensor_argument_names()
    grad_indices = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    built_indices = executable.gradient.inputs if executable.gradient else ()
    missing_indices = [index for index in grad_indices if index not in built_indices]
    if missing_indices:
        missing_names = dict.fromkeys(quote_name(names[index]) for index in missing_indices)
        grad_names = dict.fromkeys(quote_name(names[index]) for index in sorted({*grad_indices, *built_indices}))
        raise GradientError(
            f"{quote_name(resolver.name)} was built with no backward pass for {join_with_and(missing_names)}, "
            f"but this call requires that gradient. Set `grad: [{', '.join(grad_names)}]` in the manifest "
            "and run `pallas-aot build`, or detach the tensor or use `torch.no_grad()`."
        )
    if resolver.build_client:
        resolver.build_client.record_gradient_use(resolver.name, [names[index] for index in grad_indices])
    return True


def run_forward(ctx: Context, executable: Runnable, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run the forward program and save its residuals in `ctx`. Return the outputs, then any extra residuals."""
    assert executable.gradient
    results = executable.run_program("forward", tensors)
    inputs_and_results = (*tensors, *results)
    ctx.executable = executable
    ctx.save_for_backward(*[inputs_and_results[index] for index in executable.gradient.residuals])
    return results


def run_backward(ctx: Context, cotangents: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    """Run the backward program. Return None for the `executable` argument, then each tensor's gradient or None."""
    if any(map(is_legacy_batched_tensor, cotangents)):
        raise GradientError(
            "A kernel does not support the batched gradients of `is_grads_batched=True` or `vectorize=True`. "
            "Use `torch.func.jacrev`, or `torch.vmap` around `torch.autograd.grad`."
        )
    gradient = ctx.executable.gradient
    tensors = [*ctx.saved_tensors, *[cotangents[index] for index in gradient.outputs]]
    gradients = dict(zip(gradient.inputs, ctx.executable.run_program("backward", tensors)))
    input_gradients = [
        gradients.get(index) if is_needed else None for index, is_needed in enumerate(ctx.needs_input_grad[1:])
    ]
    return None, *input_gradients


class DirectCallFunction(torch.autograd.Function):
    """The autograd function of a kernel call that bypasses the `torch.library` operators."""

    @staticmethod
    def forward(ctx: Context, executable: Runnable, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run the forward program, and return only the kernel's outputs."""
        return tuple(run_forward(ctx, executable, tensors)[: len(executable.outputs)])

    @staticmethod
    def backward(ctx: Context, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Run the backward program. Raise GradientError under `create_graph=True`."""
        # `once_differentiable` would raise no error if the cotangent is a constant, as in a gradient penalty.
        if torch.is_grad_enabled():
            raise GradientError(
                "A kernel has no second derivative, so its backward pass requires `create_graph=False`."
            )
        return run_backward(ctx, cotangents)


@contextlib.contextmanager
def _enable_outer_transforms() -> Iterator[None]:
    """Make the operations inside `forward` visible to enclosing `torch.func` transforms.

    torch disables both reverse-mode and forward-mode differentiation inside `forward`.
    """
    with torch.set_grad_enabled(is_transformed()), set_forward_grad_enabled(is_transformed()):
        yield


class OperatorFunction(SingleLevelFunction):
    """The autograd function of the call and forward operators.

    It returns the residuals as well as the outputs. The residuals then require a gradient, so that every attempt at a
    second derivative reaches `BackwardOperatorFunction` and raises an error.
    """

    @staticmethod
    def forward(ctx: Context, executable: Runnable, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run the forward operator, and return its outputs and residuals."""
        with _enable_outer_transforms():
            results = run_forward(ctx, executable, tensors)
        # torch would make zeros for every unused result, and cannot do so on the xla device under `functionalize`.
        ctx.set_materialize_grads(False)
        ctx.output_types = [(output.shape, output.dtype) for output in results[: len(executable.outputs)]]
        return tuple(results)

    @staticmethod
    def backward(ctx: Context, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Run the backward operator, with zeros as the cotangent of each unused output."""
        first_cotangent = next((cotangent for cotangent in cotangents if cotangent is not None), None)
        if first_cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        dense_cotangents = [
            first_cotangent.new_zeros(shape, dtype=dtype) if cotangent is None else cotangent
            for cotangent, (shape, dtype) in zip(cotangents, ctx.output_types)
        ]
        return run_backward(ctx, dense_cotangents)


class BackwardOperatorFunction(SingleLevelFunction):
    """The autograd function of the backward operator.

    Recording a backward pass is allowed, because `torch.func.grad` always does so. Differentiating it is an error.
    """

    @staticmethod
    def forward(
        ctx: Context,
        kernel_name: str,
        run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]],
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        """Call `run`, which computes the first derivative of the kernel `kernel_name`."""
        ctx.kernel_name = kernel_name
        with _enable_outer_transforms():
            return tuple(run(tensors))

    @staticmethod
    def backward(ctx: Context, *cotangents: torch.Tensor) -> None:
        """Raise GradientError, because kernels have no second derivative."""
        raise GradientError(
            f"{quote_name(ctx.kernel_name)} has no second derivative. If you need only the first derivative, "
            "detach the gradient or the parameters that the differentiated function uses."
        )
