"""Call flash attention and gmm, and compare them with plain torch."""

from pathlib import Path

import torch
import torch.nn.functional as F

import pallas_aot

TOLERANCE = 2e-2  # The kernels compute in bf16, and the references in f32.


def check_output(name: str, output: torch.Tensor, expected: torch.Tensor) -> None:
    """Print and check the largest error of `output`, relative to the largest expected value."""
    error = (output.cpu().float() - expected).abs().max() / expected.abs().max()
    print(f"{name}: relative error {error:.1e}")
    assert error < TOLERANCE


# `pallas-aot build` writes this directory. Loading it does not import JAX.
kernels = pallas_aot.load(Path(__file__).parent / "payloads")
torch.manual_seed(0)

# The shapes, dtypes and static arguments of a call must match a signature in kernels.yaml.
q, k, v = torch.randn(3, 1, 8, 256, 128).bfloat16()
output = kernels["flash"](q.to("xla"), k.to("xla"), v.to("xla"), causal=True, sm_scale=0.125)
expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True, scale=0.125)
check_output("flash", output, expected)

# gmm multiplies each group of consecutive tokens by the matrix of that group's expert.
tokens = torch.randn(512, 256).bfloat16()
experts = torch.randn(4, 256, 128).bfloat16()
group_sizes = torch.tensor([200, 0, 12, 300], dtype=torch.int32)
output = kernels["gmm"](tokens.to("xla"), experts.to("xla"), group_sizes.to("xla"), torch.bfloat16)
groups = tokens.split(group_sizes.tolist())
expected = torch.cat([group.float() @ expert.float() for group, expert in zip(groups, experts)])
check_output("gmm", output, expected)
