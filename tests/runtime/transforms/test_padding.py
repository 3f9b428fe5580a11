"""`kernel.padded`: signature selection, fill values, tracing and invalid specs."""

import copy
import math
import pickle
import sys

import pytest
from support import DEVICE, make_manifest, requires_torch_xla, skip_without_backend

skip_without_backend()

import torch
from support.models import compile_fullgraph
from support.references import assert_close, assert_same_gradients, make_int32_tensor, randn
from torch.utils._python_dispatch import TorchDispatchMode

import pallas_aot
from pallas_aot import CallError, UndeclaredCallError, UsageError

ROWS = ("rows", None)
SUMMARY_OUT_SPECS = [ROWS, (None,), (), ()]


@pytest.fixture(scope="module")
def kernels(build_fixture):
    return pallas_aot.load(build_fixture("padding", "cpu").registry)


@pytest.fixture
def product(kernels):
    torch._dynamo.reset()
    return kernels["product"].padded([ROWS, ("columns", None)], ("rows", "columns"))


def compute_product(x, y):
    return torch.tanh(x @ y.T)


def make_operands(rows, columns, device=DEVICE):
    return (randn(rows, 128) / 4).to(device), (randn(columns, 128, seed=1) / 4).to(device)


def make_summary_inputs(rows, width=2):
    return [tensor.to(DEVICE) for tensor in (-randn(rows, width).abs(), make_int32_tensor(*range(rows)), randn(width))]


@pytest.mark.parametrize("sizes", [(5, 3), (8, 16), (9, 4)])
def test_padded_values_and_gradients_match_reference(product, maybe_compile, sizes):
    assert_same_gradients(maybe_compile(lambda x, y: product(y=y, x=x)), compute_product, *make_operands(*sizes, "cpu"))


def test_padded_selects_smallest_sufficient_signature(kernels):
    summary = kernels["summary"].padded({"x": ROWS, "ids": ("rows",)}, SUMMARY_OUT_SPECS)
    lengths = [summary(*make_summary_inputs(rows))["length"].item() for rows in (0, 1, 4, 5, 9, 5, 32)]
    # 5 rows pad to 8, not 6, because each 6-row signature has another `ids` tensor or another width.
    assert lengths == [4, 4, 4, 8, 32, 8, 32]
    assert summary(*make_summary_inputs(2, width=3))["length"].item() == 6


def test_padded_supports_fill_values_and_nested_results(kernels, maybe_compile):
    summary = kernels["summary"].padded(
        [ROWS, ("rows",), (None,)], SUMMARY_OUT_SPECS, fill={"x": -math.inf, "ids": 100}
    )
    x, ids, weights = make_summary_inputs(5)
    for _ in range(2):  # The second call uses the cached launcher.
        result = maybe_compile(lambda: summary(weights=weights, ids=ids, x=x))()
        assert_close(result["rows"], (x * weights).cpu())
        assert_close(result["more"][0], x.cpu().amax(0))
        assert result["more"][1] is None
        assert result["more"][2].item() == sum(range(5)) + 3 * 100  # The 5 ids are padded to 8 with the value 100.


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8", "int32", "uint8", "uint16", "uint32", "bool"]
)
def test_padded_supports_every_dtype(kernels, dtype):
    flip = kernels["same"].padded([("n",)], ("n",), fill=1)
    result = flip(torch.zeros(3).to(getattr(torch, dtype)).to(DEVICE))
    assert result.dtype == getattr(torch, dtype)
    assert result.cpu().float().tolist() == [1, 0, 0]


def test_padded_accepts_tensor_with_wider_physical_dtype(kernels):
    x = make_int32_tensor(1, 2, 3).to(DEVICE)
    wide = x + x.sum()
    assert kernels["same"].padded([("n",)], ("n",))(wide).tolist() == [0, 9, 8]


def test_padded_adds_no_operation_for_exact_size(product):
    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            namespaces.append(function.namespace)
            return function(*args, **(kwargs or {}))

    for sizes, pad_operation_count in ((8, 4), 0), ((7, 4), 2):
        namespaces = []
        tensors = make_operands(*sizes)
        with RecordingMode():
            product(*tensors)
        assert sorted(namespaces) == ["aten"] * pad_operation_count + ["pallas_aot"]
        with torch.profiler.profile() as profile:  # Without a dispatch mode, the call takes the eager path.
            product(*tensors)
        assert any("pad" in event.name for event in profile.events()) == bool(pad_operation_count)


@requires_torch_xla
def test_padded_reuses_compiled_graph_for_same_signature(product):
    function = compile_fullgraph(lambda x, y: product(x, y) + 1)
    graph_counts = []
    for rows in 9, 20, 3, 5, 17:
        x, y = make_operands(rows, 4)
        torch._dynamo.mark_dynamic(x, 0)
        assert_close(function(x, y), compute_product(x.cpu(), y.cpu()) + 1)
        graph_counts.append(len(torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__wrapped__)))
    assert graph_counts == [1, 1, 2, 2, 2]


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_padded_matches_reference_under_jit_trace(product):
    x, y = make_operands(5, 3)
    traced_function = torch.jit.trace(lambda x, y: product(x, y), (x, y), check_trace=False)
    assert_close(traced_function(2 * x, y), compute_product(2 * x.cpu(), y.cpu()))


def test_padded_matches_reference_under_vmap(product):
    x, y = make_operands(5, 3)
    outputs = torch.vmap(lambda x: product(x, y))(torch.stack([x, 2 * x]))
    assert_close(outputs[1], compute_product(2 * x.cpu(), y.cpu()))


def test_padded_rejects_call_larger_than_every_signature(product):
    assert product.supports(*make_operands(24, 3, "cpu"))
    assert not product.supports(*make_operands(25, 3, "cpu"))
    with pytest.raises(UndeclaredCallError) as error:
        product(*make_operands(25, 3))
    assert "called with  x: f32[25, 128], y: f32[3, 128]\n  nearest      x: f32[24, 128], y: f32[4" in str(error.value)
    assert str(error.value).endswith("  - args:\n      x: f32[32, 128]\n      y: f32[4, 128]")


def test_padded_returns_unpadded_shape_for_meta_tensors(product):
    assert product(*make_operands(5, 3, "meta")).shape == (5, 3)


def test_deepcopy_returns_same_padded_kernel(product):
    assert copy.deepcopy(product) is product


def test_unpickled_padded_kernel_matches_reference(product):
    assert_close(
        pickle.loads(pickle.dumps(product))(*make_operands(5, 3)), compute_product(*make_operands(5, 3, "cpu"))
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([ROWS, ROWS], ROWS), CallError, "dimension 0 of x and dimension 0 of y together as rows.* 5 and 4"),
        (([ROWS], ROWS), UsageError, "1 input spec for the tensors x and y"),
        (({"x": ("rows",)}, ROWS), UsageError, r"x: f32\[5, 128\] needs a name or None for each dimension"),
        (({"x": (0, None)}, ROWS), UsageError, "needs a name or None"),
        (({"z": ROWS}, ROWS), UsageError, "`in_specs` names z"),
        (({"x": ROWS}, ROWS, {"z": 1}), UsageError, "`fill` names z"),
        (({"x": ROWS}, ROWS, "1"), UsageError, "Invalid `fill` '1'"),
        (({"x": ROWS}, ("row", None)), UsageError, "dimension name row, which is not in `in_specs`"),
        (({"x": ROWS}, (None, "rows")), UsageError, r"Dimension 1 of output 0: f32\[8, 4\] cannot be unpadded"),
    ],
)
def test_padded_rejects_invalid_specs(kernels, arguments, error, message):
    with pytest.raises(error, match=message):
        kernels["product"].padded(*arguments)(*make_operands(5, 4))


def test_padded_rejects_second_call(product):
    with pytest.raises(UsageError, match="already padded"):
        product.padded([ROWS, ROWS], ROWS)


def test_padded_rejects_missing_output_specs(kernels):
    with pytest.raises(UsageError, match="4 outputs"):
        kernels["summary"].padded({"x": ROWS, "ids": ("rows",)}, ROWS)(*make_summary_inputs(3))


def test_padded_rejects_infinite_fill_for_integer_tensor(kernels):
    with pytest.raises(CallError, match=r"cannot fill ids: i32\[3\] with -inf"):
        kernels["summary"].padded({"x": ROWS, "ids": ("rows",)}, SUMMARY_OUT_SPECS, -math.inf)(*make_summary_inputs(3))


@pytest.mark.slow
def test_padded_miss_builds_power_of_two_unless_declared_signature_suffices(project):
    project.write_default_project(1).write("kernels.yaml", make_manifest(signatures='{args: {x: "f32[24, 128]"}}'))
    kernel = pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml")["k"]
    for rows in 40, 3, 33:
        assert kernel.padded([ROWS], ROWS)(torch.zeros(rows, 128, device=DEVICE)).sum().item() == rows * 128
    assert [rows for rows in range(70) if kernel.supports(torch.zeros(rows, 128))] == [24, 64]


@pytest.mark.slow
def test_record_declares_power_of_two_sizes_for_padded_kernel(project):
    program = """
        import torch, pallas_aot
        kernel = pallas_aot.load("payloads")["k"].padded([("rows", None)], ("rows", None))
        for rows in 100, 70, 17, 7, 5:
            assert kernel(torch.zeros(rows, 128, device="meta")).shape == (rows, 128)
    """
    project.write_default_project(signatures='{args: {x: "f32[24, 128]"}}').write("main.py", program)
    assert "3 signatures, 2 of them new" in project.run_cli("record", "--", sys.executable, "main.py").stderr
    project.build()
    assert {row["signature"] for row in project.list_rows()} == {f"x: f32[{rows}, 128]" for rows in (8, 24, 128)}
