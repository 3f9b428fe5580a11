"""Reference implementations in torch on the CPU, which share no code with the kernels, and device helpers."""

import contextlib

import torch

from support import DEVICE


def randn(*shape, dtype=torch.float32, seed=None):
    generator = torch.Generator().manual_seed(sum(shape) if seed is None else seed)
    return (torch.randn(shape, generator=generator) / 2).to(dtype)


def make_random_tensors(count, *shape, dtype=torch.float32):
    return [randn(*shape, dtype=dtype, seed=seed) for seed in range(count)]


def make_int32_tensor(*values):
    return torch.tensor(values, dtype=torch.int32)


def to_device(*tensors):
    """Return detached copies of `tensors` on the framework's device. None stays None."""
    return [None if tensor is None else tensor.detach().to(DEVICE) for tensor in tensors]


def assert_close(actual, expected, dtype=None):
    """Assert that the largest error is within the dtype's tolerance, relative to the largest expected value."""
    actual = actual.detach().cpu()
    assert actual.shape == expected.shape
    tolerance = {torch.float32: 1e-4, torch.bfloat16: 2e-2}[dtype or actual.dtype] * expected.abs().max().item()
    torch.testing.assert_close(actual.float(), expected.detach().float(), rtol=0, atol=tolerance)


def assert_same_gradients(actual_function, reference_function, *inputs, grad_indices=None):
    """Compare the outputs, and the gradients of the inputs at the indices `grad_indices` (by default all floats).

    `actual_function` runs on the device, and `reference_function` is the float32 reference on the CPU.
    """
    grad_indices = (
        [index for index, tensor in enumerate(inputs) if tensor.is_floating_point()]
        if grad_indices is None
        else grad_indices
    )
    results = []
    for function, tensors in (
        (actual_function, to_device(*inputs)),
        (reference_function, [tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs]),
    ):
        tensors = [tensor.detach().requires_grad_(index in grad_indices) for index, tensor in enumerate(tensors)]
        out = function(*tensors)
        (out.float() * randn(*out.shape).to(out.device)).sum().backward()
        assert [tensor.grad is not None for tensor in tensors] == [
            index in grad_indices for index in range(len(tensors))
        ]
        results.append([out, *(tensors[index].grad for index in grad_indices)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def attention(q, k, v, causal=False, scale=1.0, segments=None, bias=None, cap=None, window=None, offset=0):
    """Compute attention in float32. `offset` is the position of the first query among the keys."""
    q, k, v = q.float(), *(tensor.float().repeat_interleave(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
    logits = (q @ k.transpose(-1, -2) + (0 if bias is None else bias)) * scale
    if cap:
        logits = torch.tanh(logits / cap) * cap
    key_distance = torch.arange(q.shape[-2])[:, None] + offset - torch.arange(k.shape[-2])
    if causal:
        logits = logits.masked_fill(key_distance < 0, -torch.inf)
    if window is not None:
        logits = logits.masked_fill(key_distance.abs() > window, -torch.inf)
    if segments is not None:
        logits = logits.masked_fill((segments[0][..., :, None] != segments[1][..., None, :]).unsqueeze(-3), -torch.inf)
    return logits.softmax(-1) @ v


def get_group_slices(sizes, offset=0):
    """Return the row slice of each group, starting at the group `offset`."""
    ends = sizes.cumsum(0).tolist()
    return list(map(slice, [0, *ends], ends))[int(offset) :]


def gmm(lhs, rhs, sizes, offset=0):
    out = torch.zeros(len(lhs), rhs.shape[2])
    for rows, matrix in zip(get_group_slices(sizes, offset), rhs):
        out[rows] = lhs[rows].float() @ matrix.float()
    return out


def tgmm(lhs, rhs, sizes, offset=0):
    out = torch.zeros(len(sizes), len(lhs), rhs.shape[1])
    for group, rows in enumerate(get_group_slices(sizes, offset)):
        out[group] = lhs[:, rows].float() @ rhs[rows].float()
    return out


def compute_paged_attention(q, k_pages, v_pages, lengths, table, counts=None, cap=None):
    """Compute causal attention over a paged KV cache.

    `q` is [batch, queries, heads, size]. Its first `counts` queries are the last positions of each sequence.
    """
    out = torch.zeros(q.shape)
    for index, length in enumerate(lengths.tolist()):
        count = min(length, q.shape[1] if counts is None else int(counts[index]))
        k, v = (cache[:, table[index].long()].flatten(1, 2)[:, :length] for cache in (k_pages, v_pages))
        queries = q[index, :count].transpose(0, 1)
        out[index, :count] = attention(queries, k, v, causal=True, cap=cap, offset=length - count).transpose(0, 1)
    return out


def compute_ragged_attention(q, kv_pages, lengths, table, starts, count, **options):
    out = torch.zeros(q.shape)
    for index in range(int(count)):
        kv = kv_pages[table[index].long()].flatten(0, 1)[: lengths[index]].transpose(0, 1)
        queries = q[starts[index] : starts[index + 1]].transpose(0, 1)
        rows = attention(queries, kv[0::2], kv[1::2], True, offset=int(lengths[index]) - queries.shape[1], **options)
        out[starts[index] : starts[index + 1]] = rows.transpose(0, 1)
    return out


def open_device():
    """Initialize the device. Call this before any backward pass on the CPU, or autograd has no queue for the device."""
    if DEVICE == "xla":
        import torch_xla

        torch_xla.device()


def synchronize_device():
    """Execute all pending operations. This is the point at which a buffer could be reused."""
    if DEVICE == "tpu":
        return torch.accelerator.synchronize()
    import torch_xla

    return torch_xla.sync(wait=True)


def defer_execution():
    """Return a context in which operations only extend a graph, as in torch_xla, since no TPU payload can run here."""
    return torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE) if DEVICE == "tpu" else contextlib.nullcontext()


def get_pending_hlo(*tensors):
    """Return the text of the pending graph of `tensors`: HLO in torch_xla, and StableHLO in torch_tpu."""
    if DEVICE == "tpu":
        from torch_tpu._internal import sync

        return sync.computation_mlir(list(tensors))
    import torch_xla

    return torch_xla._XLAC._get_xla_tensors_hlo(list(tensors))
