"""Plain torch versions of the kernels in kernels/training.py, and ways to run them."""

import functools

import torch

from support import COMPILE_BACKEND, DEVICE
from support import references as ref

compile_fullgraph = functools.partial(torch.compile, backend=COMPILE_BACKEND, fullgraph=True)
attention = functools.partial(ref.attention, causal=True, scale=0.125)


def mark_dynamic(tensor, dimension):
    """Mark `dimension` as dynamic. In torch_tpu this is only a hint, because a kernel specializes the size."""
    (torch._dynamo.mark_dynamic if DEVICE == "xla" else torch._dynamo.maybe_mark_dynamic)(tensor, dimension)


def affine(x, w):
    """Compute the reference of the kernel `affine`."""
    return torch.tanh(x @ w) * (2 + torch.sin(w.mean()))


def mixed(x, w, shift, steps):
    """Compute the reference of the kernel `mixed`, which has float and integer inputs and outputs."""
    y = x * w + shift
    return torch.sin(y) * steps, y.argmax(1), x.exp().sum(1)


def scan_in_python(layer, carry, weights):
    outputs = []
    for step in zip(*weights):
        carry, out = layer(carry, step)
        outputs.append(out)
    return carry, torch.stack(outputs)
