"""Call two of tokamax's kernels, and compare their outputs and gradients with plain torch."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

import pallas_aot

Function = Callable[..., torch.Tensor]
GROUP_SIZES = [100, 0, 156]
TOLERANCE = 2e-2  # The kernels compute in bf16, and the references in f32.

kernels = pallas_aot.load(Path(__file__).parent / "payloads")


def call_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return kernels["attention"](q, k, v, is_causal=True, implementation="mosaic")


def compute_reference_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Compute causal attention in tokamax's layout, `[batch, length, heads, head_size]`."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def call_ragged_dot(tokens: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    group_sizes = torch.tensor(GROUP_SIZES, dtype=torch.int32).to("xla")
    return kernels["ragged_dot"](tokens, experts, group_sizes, implementation="mosaic")


def compute_reference_ragged_dot(tokens: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    """Multiply each group of consecutive tokens by the matrix of that group's expert."""
    return torch.cat([group @ expert for group, expert in zip(tokens.split(GROUP_SIZES), experts)])


def run_forward_and_backward(function: Function, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the output of `function` and the gradient of each input, in f32 on the CPU."""
    output = function(*(tensor.requires_grad_() for tensor in inputs))
    output.float().square().sum().backward()
    return [result.detach().cpu().float() for result in (output, *(tensor.grad for tensor in inputs))]


def check_kernel(name: str, kernel: Function, reference: Function, shapes: list[list[int]]) -> None:
    """Print and check the relative errors of `kernel` for random inputs of `shapes`."""
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    actual_results = run_forward_and_backward(kernel, [tensor.to("xla") for tensor in inputs])
    expected_results = run_forward_and_backward(reference, [tensor.float() for tensor in inputs])
    output_error, *gradient_errors = (
        ((actual - expected).abs().max() / expected.abs().max()).item()
        for actual, expected in zip(actual_results, expected_results)
    )
    print(f"{name}: relative error {output_error:.1e}, and {max(gradient_errors):.1e} in the gradients")
    assert max(output_error, *gradient_errors) < TOLERANCE


torch.manual_seed(0)
qkv_shapes = [[1, 256, head_count, 128] for head_count in (4, 2, 2)]
check_kernel("attention", call_attention, compute_reference_attention, qkv_shapes)
check_kernel("ragged_dot", call_ragged_dot, compute_reference_ragged_dot, [[256, 256], [3, 256, 128]])
assert "jax" not in sys.modules  # Only the build needs JAX and tokamax.
