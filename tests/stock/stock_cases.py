"""Calls of torch_xla's bundled kernels, with torch references. The tests run them on the stock kernels."""

import collections
import contextlib
import functools
import json
import types
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from support import DEVICE
from support import references as ref
from support.references import make_int32_tensor, make_random_tensors, randn

import pallas_aot
from pallas_aot.runtime.dispatch.executable_table import ExecutableTable


class TorchXlaStub:
    """A stub of torch_xla's kernel modules that calls the stock kernels, which have the same names and parameters."""

    kernels = None

    def __getattr__(self, name):
        return types.SimpleNamespace(apply=self.gmm) if name == "GMM" else self.kernels[name]


if DEVICE == "xla":
    from torch_xla.experimental import custom_kernel
    from torch_xla.experimental import splash_attention as splash_module

    ops = torch.ops.xla
else:
    custom_kernel = splash_module = ops = TorchXlaStub()


def use_kernels(kernels):
    """Return a context manager in which the cases call `kernels`."""
    if DEVICE == "xla":
        return pallas_aot.replace_torch_xla_kernels(kernels)
    return mock.patch.object(TorchXlaStub, "kernels", kernels)


BF16 = torch.bfloat16
FLASH_SCALE = 0.125
SEGMENT_LENGTH = 90
SINGLE_DEVICE_MESH = "{'device_ids': [0], 'mesh_shape': (1, 1), 'axis_names': ('data', 'fsdp')}"


class Case(NamedTuple):
    """A call of a kernel, with its inputs, its reference and the indices of its differentiable inputs."""

    make_inputs: Callable
    call: Callable
    reference: Callable
    grad_indices: tuple = ()
    # True if the graph equals torch_xla's, "forward" if only torch_xla's backward pass fails, and False if torch_xla's
    # forward pass fails or differs.
    same_as_torch_xla: bool | str = True


def make_segment_ids(*shape):
    return (torch.arange(shape[-1]) // SEGMENT_LENGTH).int().expand(shape).contiguous()


def make_flash_case(
    batch_shape,
    q_length,
    kv_length,
    *,
    dtype=torch.float32,
    causal=False,
    has_segment_ids=False,
    has_bias=False,
    same_as_torch_xla=True,
):
    def make_inputs():
        inputs = [randn(*batch_shape, 2, q_length, 128, dtype=dtype)]
        inputs += make_random_tensors(2, *batch_shape, 2, kv_length, 128, dtype=dtype)
        if has_segment_ids:
            inputs += [make_segment_ids(*batch_shape, q_length), make_segment_ids(*batch_shape, kv_length)]
        if has_bias:
            inputs.append(randn(*batch_shape, 2, q_length, kv_length, dtype=dtype))
        return inputs

    def call(q, k, v, *optional_inputs):
        segment_ids = optional_inputs[:2] if has_segment_ids else (None, None)
        bias = optional_inputs[-1] if has_bias else None
        return custom_kernel.flash_attention(q, k, v, causal, *segment_ids, FLASH_SCALE, ab=bias)

    def compute_reference(q, k, v, *optional_inputs):
        segment_ids = optional_inputs[:2] if has_segment_ids else None
        bias = optional_inputs[-1] if has_bias else None
        return ref.attention(q, k, v, causal, FLASH_SCALE, segment_ids, bias)

    grad_indices = (0, 1, 2, 3) if has_bias else (0, 1, 2)
    return Case(make_inputs, call, compute_reference, grad_indices, same_as_torch_xla)


def make_splash_case(
    length, *, kv_heads=2, has_segment_ids=False, causal=True, cap=None, window=None, same_as_torch_xla=True, **settings
):
    sliding = {"attentiontype_local_sliding": window is not None, "slide_window_size": window}
    settings |= {"mesh": SINGLE_DEVICE_MESH, **sliding}
    config = splash_module.SplashAttentionConfig(**settings).to_json() if DEVICE == "xla" else json.dumps(settings)

    def make_inputs():
        inputs = [randn(1, 2, length, 128), *make_random_tensors(2, 1, kv_heads, length, 128)]
        if has_segment_ids:
            inputs.append(make_segment_ids(1, length))
        return inputs

    def call(q, k, v, segment_ids=None):
        return splash_module.splash_attention(q, k, v, config, segment_ids, causal, cap)

    def compute_reference(q, k, v, segment_ids=None):
        segment_id_pair = None if segment_ids is None else (segment_ids, segment_ids)
        return ref.attention(q, k, v, causal, 1, segment_id_pair, None, cap, window)

    return Case(make_inputs, call, compute_reference, (0, 1, 2), same_as_torch_xla)


def make_gmm_inputs(group_sizes, k=256, n=384, dtype=torch.float32):
    lhs = randn(sum(group_sizes), k, dtype=dtype)
    rhs = randn(len(group_sizes), k, n, dtype=dtype)
    return [lhs, rhs, make_int32_tensor(*group_sizes)]


def make_paged_inputs(pages_per_sequence, q_length=None, head_count=8, dtype=BF16):
    """Return the inputs of paged attention for two sequences, or with `q_length` of multi-query paged attention."""
    caches = [cache.to(dtype) for cache in make_random_tensors(2, 2, 32, 16, 128, dtype=BF16)]
    lengths = make_int32_tensor(16 * pages_per_sequence, 37)
    page_table = (torch.arange(2 * pages_per_sequence) * 7 % 32).reshape(2, -1).int()
    if q_length is None:
        return [randn(2, head_count, 128, dtype=dtype), *caches, lengths, page_table]
    q = randn(2, q_length, head_count, 128, dtype=dtype)
    return [q, *caches, lengths, page_table, make_int32_tensor(q_length, q_length)]


def compute_single_query_reference(q, *rest, **options):
    return ref.compute_paged_attention(q[:, None], *rest, **options)[:, 0]


def make_ragged_inputs(dtype=BF16):
    table = (torch.arange(4 * 8) * 5 % 32).reshape(4, 8).int()
    tensors = randn(32, 8, 128, dtype=dtype), randn(32, 16, 4, 128, dtype=dtype)
    return [
        *tensors,
        make_int32_tensor(100, 21, 10, 0),
        table,
        make_int32_tensor(0, 1, 22, 32, 0),
        make_int32_tensor(3),
    ]


def make_quantized_inputs(batch_size, out_features, in_features):
    weights = torch.randint(
        -127, 128, (out_features, in_features), generator=torch.Generator().manual_seed(0), dtype=torch.int8
    )
    return [randn(batch_size, in_features, dtype=BF16), weights, randn(out_features).abs().to(BF16) / 50]


def compute_dequantized_product(x, w, scale):
    return x.float() @ (w.float() * scale.float()[:, None]).T


def convert_inputs_to_float(case):
    return case._replace(make_inputs=lambda: [tensor.float() for tensor in case.make_inputs()])


CASES = {
    "flash causal bf16": make_flash_case((2,), 1024, 1024, dtype=BF16, causal=True),
    "flash segments": make_flash_case((3,), 256, 256, has_segment_ids=True),
    "flash float segments": convert_inputs_to_float(make_flash_case((1,), 128, 128, has_segment_ids=True)),
    "flash bias": make_flash_case((1,), 256, 256, has_bias=True),
    "flash rank 5": make_flash_case((2, 2), 128, 128, causal=True, has_segment_ids=True),
    "flash rank 3": make_flash_case((), 128, 256),
    "flash short": make_flash_case((1,), 100, 77, same_as_torch_xla="forward"),
    "flash padded causal": make_flash_case((1,), 600, 600, causal=True, same_as_torch_xla="forward"),
    "flash padded bias": make_flash_case((1,), 130, 600, has_bias=True, same_as_torch_xla="forward"),
    "flash padded": make_flash_case((1,), 130, 600, same_as_torch_xla=False),
    "flash padded segments": make_flash_case((1,), 600, 600, has_segment_ids=True, same_as_torch_xla=False),
    "splash": make_splash_case(256, has_segment_ids=True),
    "splash grouped heads": make_splash_case(256, kv_heads=1, sa_block_q=128, sa_use_fused_bwd_kernel=False),
    "splash causal window": make_splash_case(384, window=70, same_as_torch_xla=False, sa_block_q=128, sa_block_kv=128),
    "splash capped": make_splash_case(128, causal=False, cap=3.0, same_as_torch_xla=False),
    "splash padded": make_splash_case(200, causal=False, window=70, same_as_torch_xla=False),
    "gmm": Case(
        lambda: make_gmm_inputs([200, 0, 312, 0], dtype=BF16),
        lambda *args: custom_kernel.gmm(*args),
        ref.gmm,
        (0, 1),
        same_as_torch_xla="forward",
    ),
    "gmm large": Case(
        lambda: make_gmm_inputs([100, 28], 2560, 128),
        lambda *args: ops.gmm(*args),
        ref.gmm,
        (0, 1),
        same_as_torch_xla="forward",
    ),
    "gmm padded": Case(
        lambda: make_gmm_inputs([0, 150, 0, 150], 100, 70),
        lambda *args: custom_kernel.gmm(*args),
        ref.gmm,
        (0, 1),
        same_as_torch_xla=False,
    ),
    "gmm transposed with an offset": Case(
        lambda: [randn(256, 128), randn(2, 384, 128), make_int32_tensor(50, 106, 100), make_int32_tensor(1)[0]],
        lambda lhs, rhs, sizes, offset: custom_kernel.gmm(lhs, rhs, sizes, (128, 128, 128), offset, True),
        lambda lhs, rhs, sizes, offset: ref.gmm(lhs, rhs.transpose(1, 2), sizes, offset),
        (0, 1),
        same_as_torch_xla="forward",
    ),
    "GMM": Case(
        lambda: make_gmm_inputs([500, 0, 524], 512, 512),
        lambda *args: custom_kernel.GMM.apply(*args, (512, 512, 512)),
        ref.gmm,
        (0, 1),
    ),
    "tgmm": Case(
        lambda: [randn(128, 256), randn(256, 384), make_int32_tensor(56, 0, 200)],
        lambda *args: custom_kernel.tgmm(*args),
        ref.tgmm,
    ),
    "tgmm padded": Case(
        lambda: [randn(100, 600), randn(600, 70), make_int32_tensor(0, 599, 1)],
        lambda *args: custom_kernel.tgmm(*args),
        ref.tgmm,
        same_as_torch_xla=False,
    ),
    "paged": Case(
        lambda: make_paged_inputs(8),
        lambda *args: custom_kernel.paged_attention(*args, 4),
        compute_single_query_reference,
    ),
    "paged capped f32": Case(
        lambda: make_paged_inputs(8, head_count=16, dtype=torch.float32),
        lambda *args: ops.paged_attention(*args, 4, None, 2.0),
        functools.partial(compute_single_query_reference, cap=2.0),
    ),
    "paged padded": Case(
        lambda: make_paged_inputs(7),
        lambda *args: custom_kernel.paged_attention(*args, 4),
        compute_single_query_reference,
        same_as_torch_xla=False,
    ),
    "multi-query": Case(
        lambda: make_paged_inputs(8, q_length=13),
        lambda *args: custom_kernel.multi_queries_paged_attention(*args, 8, 8),
        ref.compute_paged_attention,
    ),
    "multi-query padded": Case(
        lambda: make_paged_inputs(7, q_length=5),
        lambda *args: ops.multi_queries_paged_attention(*args, 8, 8, True, 2.0),
        functools.partial(ref.compute_paged_attention, cap=2.0),
        same_as_torch_xla=False,
    ),
    "ragged": Case(
        make_ragged_inputs,
        lambda *args: custom_kernel.ragged_paged_attention(*args, sm_scale=0.25),
        functools.partial(ref.compute_ragged_attention, scale=0.25),
    ),
    "ragged windowed f32": Case(
        functools.partial(make_ragged_inputs, torch.float32),
        lambda *args: ops.ragged_paged_attention(*args, sliding_window=9, soft_cap=2.0),
        functools.partial(ref.compute_ragged_attention, window=8, cap=2.0),
    ),
    "quantized tuned": Case(
        lambda: make_quantized_inputs(16, 1280, 8192),
        lambda *args: custom_kernel.quantized_matmul_int8(*args, quantize_activation=True),
        compute_dequantized_product,
    ),
    "quantized untuned": Case(
        lambda: make_quantized_inputs(5, 70, 100),
        lambda *args: ops.quantized_matmul_int8(*args),
        compute_dequantized_product,
        same_as_torch_xla=False,
    ),
    "quantized one block": Case(
        lambda: make_quantized_inputs(5, 200, 100),
        lambda *args: custom_kernel.quantized_matmul_int8(*args, None, None, False, 128, 128, 128),
        compute_dequantized_product,
        same_as_torch_xla=False,
    ),
    "quantized blocks": Case(
        lambda: make_quantized_inputs(5, 200, 300),
        lambda *args: custom_kernel.quantized_matmul_int8(*args, None, None, False, 128, 128, 128),
        compute_dequantized_product,
        same_as_torch_xla=False,
    ),
}


def replace_case_inputs(name, replacements):
    """Return the case `name` with inputs replaced by index. The shapes do not change, so it needs no new build."""
    make_inputs = CASES[name].make_inputs
    return CASES[name]._replace(
        make_inputs=lambda: [replacements.get(index, tensor) for index, tensor in enumerate(make_inputs())]
    )


def fill_nan_from_row(row, tensor):
    tensor[row:] = torch.nan
    return tensor


# Calls whose result has rows that belong to no group or sequence. The inputs in those rows must be ignored.
UNUSED_ROW_CASES = {
    "gmm past the last group": replace_case_inputs(
        "gmm padded", {0: fill_nan_from_row(110, randn(300, 100)), 2: make_int32_tensor(0, 100, 10, 0)}
    ),
    "gmm with empty groups only": replace_case_inputs("gmm padded", {2: make_int32_tensor(0, 0, 0, 0)}),
    "gmm with an offset and a matrix for every group": Case(
        lambda: [
            fill_nan_from_row(200, randn(256, 128)),
            randn(3, 128, 128),
            make_int32_tensor(50, 100, 50),
            make_int32_tensor(1)[0],
        ],
        lambda lhs, rhs, sizes, offset: custom_kernel.gmm(lhs, rhs, sizes, None, offset),
        ref.gmm,
        (0, 1),
    ),
    "tgmm past the last group": Case(
        lambda: [
            fill_nan_from_row(200, randn(256, 128)).T,
            fill_nan_from_row(200, randn(256, 128)),
            make_int32_tensor(50, 100, 50),
            make_int32_tensor(1)[0],
        ],
        lambda lhs, rhs, sizes, offset: custom_kernel.tgmm(lhs, rhs, sizes, group_offset=offset),
        ref.tgmm,
    ),
    "paged with no keys": replace_case_inputs("paged", {3: make_int32_tensor(0, 37)}),
    "multi-query past the last query": replace_case_inputs("multi-query", {5: make_int32_tensor(13, 3)}),
    "multi-query with no keys": replace_case_inputs("multi-query", {3: make_int32_tensor(0, 37)}),
    "ragged with every slot in use": replace_case_inputs(
        "ragged",
        {
            0: fill_nan_from_row(20, randn(32, 8, 128, dtype=BF16)),
            2: make_int32_tensor(99, 21, 10, 5),
            4: make_int32_tensor(0, 1, 9, 15, 20),
            5: make_int32_tensor(4),
        },
    ),
    "ragged past the last sequence": replace_case_inputs(
        "ragged",
        {
            1: fill_nan_from_row(31, randn(32, 16, 4, 128, dtype=BF16)),
            2: make_int32_tensor(40, 21, 10, 50),
            3: make_int32_tensor(*range(16), *[31] * 16).reshape(4, 8),
            4: make_int32_tensor(0, 1, 12, 0, 0),
            5: make_int32_tensor(2),
        },
    ),
}


class SignatureMissError(Exception):
    """Raised instead of building a missing signature."""


def build_selected_cases(kernels, request):
    """Build the signatures of all selected tests with one build for each kernel, instead of one for each case."""
    names = {
        item.callspec.params.get("name")
        for item in request.session.items
        if item.module is request.module and hasattr(item, "callspec") and request.fixturename in item.fixturenames
    }
    missing_keys = collections.defaultdict(set)

    def record_miss(table, keys, gradient):
        missing_keys[table].update(keys)
        raise SignatureMissError

    with use_kernels(kernels), mock.patch.object(ExecutableTable, "_build_signatures", record_miss):
        for case in [case for name, case in (CASES | UNUSED_ROW_CASES).items() if name in names]:
            with contextlib.suppress(SignatureMissError):
                case.call(*ref.to_device(*case.make_inputs()))
    for table, keys in missing_keys.items():
        for gradient in True, False:  # The build with `gradient=False` reuses the traces that the first build cached.
            table._build_signatures(sorted(keys), gradient=gradient)
    return kernels
