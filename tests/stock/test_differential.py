"""Tests that compare pallas-aot's TPU graphs with those of JAX and of torch_xla. This process imports JAX."""

import base64
import functools
import inspect
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support import JAX_VERSION, KERNELS_DIRECTORY, Project, format_tpu_target, get_builder_python, make_slow_case

BUILDER_ENVIRONMENT = Path(get_builder_python(JAX_VERSION, "flax", like_ours=True)).parent.parent
sys.path += [str(KERNELS_DIRECTORY), *map(str, BUILDER_ENVIRONMENT.glob("lib/*/site-packages"))]

import conventions
import jax
import torch
from jax._src import stages
from jax._src.interpreters import mlir
from jax._src.lib import tpu as tpu_dialect
from jax.experimental.pallas import tpu as pltpu
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from stock_cases import CASES, UNUSED_ROW_CASES, build_selected_cases, make_segment_ids
from support import references as ref
from torch_xla.distributed.spmd import xla_sharding
from torch_xla.experimental import custom_kernel

import pallas_aot
import pallas_aot.stock
from pallas_aot.runtime.backends import xla as backend

QUICK_CASES = {"flash segments", "splash", "gmm", "tgmm", "paged", "multi-query", "ragged", "quantized tuned"}
MULTI_QUERY_BLOCKS = {"num_kv_pages_per_compute_block": 8, "num_queries_per_compute_block": 8}


class FakeV6eDevice:
    device_kind = "TPU v6 lite"
    platform = "tpu"
    num_cores = 1

    def __init__(self, device):
        self.id = device.id


@pytest.fixture(autouse=True)
def _v6e_host(monkeypatch):
    """Patch the lowering platform and the device kind to those of a v6e host, and nothing else."""
    lower = stages.Traced.lower
    devices = jax.devices()
    monkeypatch.setattr(stages.Traced, "lower", lambda self, **_: lower(self, lowering_platforms=("tpu",)))
    monkeypatch.setattr(
        jax, "devices", lambda: devices if "mesh" in sys._getframe(1).f_code.co_name else [FakeV6eDevice(devices[0])]
    )


def decode_payload(config):
    """Return the options of a payload and the text of its module, without locations or the Mosaic version."""
    options = json.loads(config)
    with mlir.make_ir_context() as context:
        tpu_dialect.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(options["custom_call_config"].pop("body")))
        PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
        if "splash" in str(module.operation.attributes["sym_name"]):
            # torch_xla traces splash attention under shard_map, where JAX adds casts from a shape to itself.
            PassManager.parse("builtin.module(canonicalize)").run(module.operation)
        return options, module.operation.get_asm(enable_debug_info=False)


class CustomCall(NamedTuple):
    """The parts of a `tpu_custom_call` instruction that the tests compare."""

    shapes: list[str]
    aliases: list[str]
    options: dict
    module_text: str


def parse_custom_calls(text, *, with_layouts=False):
    """Return the Mosaic calls in the HLO `text`. With `with_layouts`, their shapes include the layouts."""
    calls = []
    for line in text.splitlines():
        if '"tpu_custom_call"' in line:
            config = json.JSONDecoder().raw_decode(line.partition("backend_config=")[2])[0]
            operands = re.search(r"operand_layout_constraints=\{(.*?\})\}", line)[1]
            aliases = re.findall(r"output_to_operand_aliasing=\{.*?\)\}", line)
            result = re.search(r"= (.*?) custom-call\(", line)[1]
            shapes = [operands, result] if with_layouts else re.findall(r"\w+\[[\d,]*\]", operands + result)
            calls.append(
                CustomCall(shapes, aliases, *decode_payload(config if isinstance(config, str) else json.dumps(config)))
            )
    return calls


@pytest.fixture(scope="module")
def built_conventions(build_fixture):
    return pallas_aot.load(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry, target="v6e")


@pytest.mark.parametrize("name", ["swapped", "blocked", "update", "nested"])
def test_graph_has_same_custom_calls_as_jax(built_conventions, name):
    x = ref.randn(8, 128)
    args = {
        "swapped": (x, x),
        "blocked": ref.make_random_tensors(2, 64, 256),
        "update": (
            ref.randn(6, 8, 128),
            ref.randn(3, 8, 128),
            ref.make_int32_tensor(0, 1, 2),
            ref.make_int32_tensor(2)[0],
        ),
        "nested": ([x, x], {"a": x, "b": x, "c": None}, ref.make_int32_tensor(2)[0]),
    }[name]
    output = built_conventions[name](*jax.tree.map(lambda tensor: tensor.to("xla"), args))
    lowered = jax.jit(getattr(conventions, name)).trace(*jax.tree.map(lambda tensor: tensor.numpy(), args)).lower()
    expected = parse_custom_calls(lowered.compiler_ir("hlo").as_hlo_module().to_string(), with_layouts=True)
    assert len(expected) == (2 if name == "nested" else 1)
    assert parse_custom_calls(ref.get_pending_hlo(*jax.tree.leaves(output)), with_layouts=True) == expected


@pytest.fixture(scope="module")
def stock_kernels(tmp_path_factory, request):
    project = Project(tmp_path_factory.mktemp("stock")).write("kernels.yaml", f"targets: [{format_tpu_target('v6e')}]")
    kernels = pallas_aot.load(project.registry, target="v6e", on_miss="build", manifest=project.path / "kernels.yaml")
    return build_selected_cases(kernels, request)


def trace_custom_calls(case):
    """Return the distinct Mosaic calls of a case's forward and backward passes, sorted by kernel name."""
    inputs = ref.to_device(*case.make_inputs())
    grad_inputs = [inputs[index].requires_grad_() for index in case.grad_indices]
    output = case.call(*inputs)
    gradients = torch.autograd.grad(output, grad_inputs, torch.ones_like(output)) if grad_inputs else []
    calls = parse_custom_calls(ref.get_pending_hlo(output, *gradients))
    return sorted({repr(call): call for call in calls}.values(), key=lambda call: call.module_text[:60])


@pytest.mark.parametrize(
    ("name", "training"),
    [
        (name, False) if name in QUICK_CASES else make_slow_case(name, False)
        for name, case in CASES.items()
        if case.same_as_torch_xla
    ]
    + [
        make_slow_case(name, True)
        for name, case in CASES.items()
        if case.same_as_torch_xla is True and case.grad_indices
    ],
)
def test_stock_kernel_emits_same_custom_calls_as_torch_xla(stock_kernels, name, training):
    case = CASES[name] if training else CASES[name]._replace(grad_indices=())
    expected = trace_custom_calls(case)
    with pallas_aot.replace_torch_xla_kernels(stock_kernels):
        actual = trace_custom_calls(case)
    assert len(expected) >= (2 if training else 1)
    if training and name.startswith("splash"):
        # torch_xla runs the forward kernel once for the result and again for the residuals. The stock
        # kernel runs it once.
        expected = [call for call in expected if "no_residuals" not in call.module_text]
    if training and name.startswith("flash"):
        # JAX widens the dq kernel's last operand to a block of keys, of which the kernel reads 128 lanes.
        for shapes, *_ in [call for call in actual + expected if "_dq_" in call.module_text]:
            position = -3 if "bias" in name else -2
            shapes[position] = shapes[position].rpartition(",")[0]
    assert actual == expected


@pytest.mark.slow
def test_flash_with_edited_block_sizes_emits_same_custom_calls_as_torch_xla(stock_kernels, monkeypatch):
    sizes = {"block_b": 1, "block_q": 256, "block_k_major": 1024, "block_k": 128}
    sizes |= {"block_q_major_dkv": 1024, "block_q_dkv": 128, "block_k_major_dkv": 256, "block_k_dkv": 128}
    sizes |= {"block_q_dq": 512, "block_k_major_dq": 256, "block_k_dq": 128}
    monkeypatch.setattr(custom_kernel.FlashAttention, "DEFAULT_BLOCK_SIZES", sizes)
    test_stock_kernel_emits_same_custom_calls_as_torch_xla(stock_kernels, "flash causal bf16", True)


@pytest.mark.parametrize("name", [name for name in pallas_aot.stock.KERNELS if hasattr(custom_kernel, name)])
def test_stock_kernel_has_same_parameters_as_torch_xla(name):
    actual, expected = (
        [
            (parameter.name, parameter.kind, parameter.default)
            for parameter in inspect.signature(getattr(module, name)).parameters.values()
        ]
        for module in (pallas_aot.stock, custom_kernel)
    )
    if name == "flash_attention":  # The stock kernel takes block sizes instead of a partition spec and a mesh.
        sizes = custom_kernel.FlashAttention.DEFAULT_BLOCK_SIZES
        expected[-2:] = [(key, inspect.Parameter.KEYWORD_ONLY, size) for key, size in sizes.items()]
    assert actual == expected


@pytest.mark.parametrize(
    ("name", "training", "error_pattern"),
    [
        ("flash short", True, "multiple of 128|divisible|incompatible shapes"),
        ("flash padded causal", True, "divisible"),
        ("splash capped", True, "save_for_backward"),
        ("splash padded", False, "multiple of 128|divi"),
        ("gmm padded", False, "divisible"),
        ("tgmm padded", False, "divisible"),
        ("paged padded", False, "divisible"),
        ("multi-query padded", False, "smaller or equal"),
    ],
)
@pytest.mark.slow
def test_torch_xla_rejects_calls_that_stock_kernels_accept(name, training, error_pattern):
    case = CASES[name]
    with pytest.raises(Exception, match=error_pattern):
        trace_custom_calls(case if training else case._replace(grad_indices=()))


@pytest.mark.slow
def test_torch_xla_leaves_padded_keys_unmasked(stock_kernels):
    case = CASES["flash padded"]._replace(grad_indices=())
    ((expected, *_),) = trace_custom_calls(case)
    with pallas_aot.replace_torch_xla_kernels(stock_kernels):
        ((actual, *_),) = trace_custom_calls(case)
    assert expected == ["f32[1,2,130,128]", "f32[1,2,1024,128]", "f32[1,2,1024,128]", "f32[1,2,130,128]"]
    assert actual == [*expected[:3], "s32[1,130,128]", "s32[1,8,1024]", expected[3]]


def to_jax(tensors):
    return [jax.numpy.asarray(tensor.float().numpy(), str(tensor.dtype).removeprefix("torch.")) for tensor in tensors]


def to_torch(array):
    return torch.tensor(jax.device_get(array.astype("float32")))


def run_flash_in_interpreter(*tensors, causal=False):
    q, k, v, *ids = to_jax(tensors)
    with pltpu.force_tpu_interpret_mode():
        return to_torch(pallas_aot.stock.flash_attention(q, k, v, causal, *ids))


@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("multi-query past the last query", "multi_queries_paged_attention", MULTI_QUERY_BLOCKS),
        ("multi-query with no keys", "multi_queries_paged_attention", MULTI_QUERY_BLOCKS),
        ("ragged past the last sequence", "ragged_paged_attention", {"sm_scale": 0.25}),
    ],
)
def test_wrapper_zeroes_rows_that_kernel_does_not_write(name, function, options):
    """Evaluate the jaxpr around the Pallas call, with an all-NaN array as the result of that call."""
    inputs = UNUSED_ROW_CASES[name].make_inputs()
    traced = jax.make_jaxpr(functools.partial(getattr(pallas_aot.stock, function), **options))(*to_jax(inputs))
    (kernel,) = [equation for equation in traced.eqns if "pallas_call" in str(equation)]
    wrapper_jaxpr = traced.jaxpr.replace(
        eqns=[equation for equation in traced.eqns if equation is not kernel],
        invars=[*traced.jaxpr.invars, *kernel.outvars],
    )
    (output,) = jax.core.eval_jaxpr(wrapper_jaxpr, traced.consts, *to_jax([*inputs, inputs[0] * torch.nan]))
    assert torch.equal((to_torch(output) == 0).all(-1), (UNUSED_ROW_CASES[name].reference(*inputs) == 0).all(-1))


@pytest.mark.parametrize("name", ["gmm with an offset and a matrix for every group", "tgmm past the last group"])
def test_grouped_references_ignore_rows_outside_groups(name):
    *tensors, offset = inputs = UNUSED_ROW_CASES[name].make_inputs()
    reference = getattr(pallas_aot.stock, name.split()[0]).pallas_aot_defaults.reference
    reference = functools.partial(reference, group_offset=offset.numpy())
    ref.assert_close(to_torch(reference(*to_jax(tensors))), UNUSED_ROW_CASES[name].reference(*inputs))
    assert to_torch(jax.grad(lambda *arrays: reference(*arrays).sum(), 1)(*to_jax(tensors))).isfinite().all()


@pytest.mark.parametrize("length", [1024, 1000])
@pytest.mark.parametrize("window", [None, 300, 2**40])
@pytest.mark.parametrize("causal", [True, False])
def test_splash_attention_mask_constants_grow_at_most_linearly_with_length(causal, window, length):
    config = json.dumps({"attentiontype_local_sliding": window is not None, "slide_window_size": window})
    q = jax.ShapeDtypeStruct((1, 1, length, 128), "bfloat16")
    traced = jax.make_jaxpr(lambda q: pallas_aot.stock.splash_attention(q, q, q, config, None, causal))(q)
    assert 0 < sum(constant.size for constant in traced.consts) < 4 * length


@pytest.mark.parametrize(
    ("function", "invalid_argument", "shapes"),
    [
        ("flash_attention", "v", {"v": (1, 1, 590, 128)}),
        ("flash_attention", "ab", {"ab": (1, 1, 600, 1)}),
        ("flash_attention", "q_segment_ids", {"q_segment_ids": (1, 590), "kv_segment_ids": (1, 600)}),
        ("flash_attention", "kv_segment_ids", {"q_segment_ids": (1, 600), "kv_segment_ids": (1, 590)}),
        ("splash_attention", "v", {"v": (1, 1, 590, 128)}),
        ("splash_attention", "decoder_segment_ids", {"decoder_segment_ids": (1, 590)}),
        ("tgmm", "rhs", {"lhs": (128, 600), "rhs": (590, 128), "group_sizes": (2,)}),
    ],
)
def test_stock_kernel_rejects_wrong_length_before_padding(function, invalid_argument, shapes):
    shapes = (dict.fromkeys("qkv", (1, 1, 600, 128)) if "attention" in function else {}) | shapes
    arrays = {
        name: jax.ShapeDtypeStruct(shape, "int32" if "_" in name else "float32") for name, shape in shapes.items()
    }
    with pytest.raises(ValueError, match=f"^{invalid_argument} has shape"):
        jax.eval_shape(getattr(pallas_aot.stock, function), **arrays)


def test_flash_accepts_segment_ids_padded_to_key_block():
    (q, k, v) = ref.make_random_tensors(3, 1, 1, 600, 128)
    ids = make_segment_ids(1, 1024)
    output = run_flash_in_interpreter(q, k, v, ids[:, :600], ids)
    ref.assert_close(output, ref.attention(q, k, v, segments=(ids[:, :600], ids[:, :600])))


def test_flash_padding_id_differs_from_every_segment_id():
    (q, k, v) = ref.make_random_tensors(3, 1, 1, 100, 128)
    ids = torch.arange(100, dtype=torch.uint8)[None] % 3 - 1
    ref.assert_close(run_flash_in_interpreter(q, k, v, ids, ids), ref.attention(q, k, v, segments=(ids, ids)))


def test_flash_single_causal_query_attends_to_first_key():
    q = ref.randn(1, 1, 1, 128)
    (k, v) = ref.make_random_tensors(2, 1, 1, 1024, 128)
    ref.assert_close(run_flash_in_interpreter(q, k, v, causal=True), v[:, :, :1])


def test_splash_returns_zeros_for_query_with_empty_window():
    q = ref.randn(1, 1, 384, 128)
    (k, v) = ref.make_random_tensors(2, 1, 1, 128, 128)
    config = json.dumps({"attentiontype_local_sliding": True, "slide_window_size": 9, "sa_block_q": 128})
    with pltpu.force_tpu_interpret_mode():
        output = pallas_aot.stock.splash_attention(*to_jax([q, k, v]), config)
    ref.assert_close(to_torch(output), ref.attention(q, k, v, causal=True, window=9).nan_to_num())


def test_shard_as_emits_same_annotations_as_torch_xla():
    def get_annotations(function):
        _, annotated = function(
            *([tensor, None] for tensor in ref.to_device(*ref.make_random_tensors(2, 4, 3, dtype=torch.bfloat16)))
        )
        calls = re.findall(r"= (\S+) custom-call\(.*?\), (.*?shard_as) (\d+)", ref.get_pending_hlo(annotated[0]))
        assert len(calls) == 2
        assert len({group for *_, group in calls}) == 1
        assert annotated[1] is None
        return [call[:2] for call in calls]

    assert get_annotations(backend._shard_as) == get_annotations(xla_sharding.shard_as)
