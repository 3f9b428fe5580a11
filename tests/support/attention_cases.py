"""Calls of `scaled_dot_product_attention`, drawn at random within the signatures that a test has built."""

import json
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import DEVICE, format_tpu_target
from support.references import randn

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


class AttentionSignature(NamedTuple):
    """A signature of `masked_attention`.

    `mask` has the initial of each dimension in which the bias does not broadcast: batch, heads, queries or keys.
    """

    dtype: str = "f32"
    heads: tuple[int, int] = (4, 2)
    sizes: tuple[int, int] = (16, 16)
    scale: float | None = None
    mask: str | None = None
    batch: int = 4
    length: int = 160

    def to_manifest_entry(self):
        heads, key_heads = self.heads
        size, value_size = self.sizes
        batch = self.batch
        length = self.length
        args = {
            "q": f"{self.dtype}{[batch, heads, length, size]}",
            "k": f"{self.dtype}{[batch, key_heads, length, size]}",
            "v": f"{self.dtype}{[batch, key_heads, length, value_size]}",
            "spans": f"i32{[batch, 3, length]}",
            "key_segments": f"i32{[batch, length]}",
        }
        if self.mask is not None:
            args["bias"] = f"{self.dtype}{self.get_mask_shape(batch, length, length)}"
        return {"args": args, "static": {"scale": self.scale}}

    def get_mask_shape(self, batch, queries, keys):
        return [size if axis in self.mask else 1 for axis, size in zip("bhqk", (batch, self.heads[0], queries, keys))]


def make_attention_manifest(signatures):
    entries = [signature.to_manifest_entry() for signature in dict.fromkeys(signatures)]
    kernel = {"function": "pallas_aot.stock:masked_attention", "signatures": entries}
    return f"targets: [cpu, {format_tpu_target('v6e')}]\nkernels: {json.dumps({'attend': kernel})}"


class AttentionCase(NamedTuple):
    signature: AttentionSignature
    shapes: list  # The shapes of the query, key and value.
    mask_shape: list | None
    mask_kind: str
    is_causal: bool
    enable_gqa: bool


@st.composite
def draw_attention_case(draw, signatures):
    """Draw the shapes and options of a call that one of `signatures` serves."""
    signature = draw(st.sampled_from(signatures))
    heads, key_heads = signature.heads
    size, value_size = signature.sizes
    lengths = st.integers(1, signature.length) | st.sampled_from([1, 129, signature.length])
    batch = draw(st.integers(1, signature.batch))
    query_length = draw(lengths)
    key_length = draw(lengths)
    enable_gqa = key_heads not in (1, heads) or draw(st.booleans())

    batch_shapes = [[batch], [1, batch]]
    if batch == 4:
        batch_shapes.append([2, 2])
    if batch == 1 and heads == 1:
        batch_shapes.append([])
    batch_shape = draw(st.sampled_from(batch_shapes))
    omits_heads = heads == 1 and not enable_gqa and len(batch_shape) < 2 and draw(st.booleans())
    broadcast_batch_shape = [1] * len(batch_shape)
    key_batch_shape = broadcast_batch_shape if draw(st.integers(0, 3)) == 3 else batch_shape

    def make_shape(leading_shape, head_count, *trailing_shape):
        return [*leading_shape, *trailing_shape] if omits_heads else [*leading_shape, head_count, *trailing_shape]

    shapes = [
        make_shape(batch_shape, heads, query_length, size),
        make_shape(key_batch_shape, key_heads, key_length, size),
        make_shape(batch_shape, key_heads, key_length, value_size),
    ]

    if signature.mask is None:  # A bool mask that only hides keys needs no bias.
        mask_kind = draw(st.sampled_from(["none", "bool"]))
        mask_signature = signature._replace(mask=draw(st.sampled_from(["bk", "k"])))
    else:
        mask_kinds = ["float", "-inf", "least"]
        if "h" in signature.mask or "q" in signature.mask:
            mask_kinds.append("bool")
        mask_kind = draw(st.sampled_from(mask_kinds))
        mask_signature = signature
    mask_batch, *mask_sizes = mask_signature.get_mask_shape(batch, query_length, key_length)
    mask_shape = make_shape(batch_shape if mask_batch > 1 else broadcast_batch_shape, *mask_sizes)
    while len(mask_shape) > 2 and mask_shape[0] == 1 and draw(st.booleans()):
        del mask_shape[0]
    if mask_kind == "none":
        mask_shape = None
    return AttentionCase(signature, shapes, mask_shape, mask_kind, draw(st.booleans()), enable_gqa)


def make_mask(shape, kind, dtype):
    """Return a random mask. Unless `kind` is "float", it hides random keys, and the first of several rows."""
    hidden = randn(*shape, seed=4) > 0.2
    hidden.view(-1, shape[-1])[0] |= math.prod(shape[:-1]) > 1
    if kind == "bool":
        return ~hidden
    bias = randn(*shape, seed=5, dtype=dtype)
    if kind == "float":
        return bias
    return bias.masked_fill(hidden, -math.inf if kind == "-inf" else torch.finfo(dtype).min)


def run_torch_attention(q, k, v, mask, is_causal=False, **options):
    # torch's math backend rejects `is_causal` with a mask, so merge the two, as its fused kernels do.
    if is_causal and mask is not None:
        causal_mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
        mask = mask & causal_mask if mask.dtype == torch.bool else torch.where(causal_mask, mask, -math.inf)
        is_causal = False
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, **options)


def assert_matches_torch(attention, case):
    """Assert that the output and every gradient of `attention` match torch's, computed in float32."""
    dtype = DTYPES[case.signature.dtype]
    inputs = [randn(*shape, dtype=dtype, seed=seed) * 2 for seed, shape in enumerate(case.shapes)]
    inputs += [make_mask(case.mask_shape, case.mask_kind, dtype)] if case.mask_shape else []
    options = {"is_causal": case.is_causal, "scale": case.signature.scale, "enable_gqa": case.enable_gqa}
    results_per_function = []
    for function, tensors in (
        (attention, [tensor.to(DEVICE) for tensor in inputs]),
        (run_torch_attention, [tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs]),
    ):
        grad_inputs = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        output = function(*[*tensors, None][:4], **options)
        results = output, *torch.autograd.grad(output, grad_inputs, randn(*output.shape, dtype=dtype).to(output))
        assert function is run_torch_attention or {result.dtype for result in results} == {dtype}
        # Concatenate the results, so that copying them to the CPU compiles only one graph.
        flat = torch.cat([result.detach().flatten() for result in results]).cpu().float()
        results_per_function.append(
            [part.view(r.shape) for part, r in zip(flat.split([r.numel() for r in results]), results)]
        )
    for actual, expected in zip(*results_per_function, strict=True):
        tolerance = (1e-4 if dtype == torch.float32 else 2e-2) * max(expected.abs().max().item(), 1)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
