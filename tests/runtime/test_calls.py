"""Calling built kernels on the CPU, in either framework."""

import copy
import importlib.util
import inspect
import math
import pickle
import pydoc
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEVICE, ROOT, V6E, format_tpu_target, requires_torch_xla, run_command, skip_without_backend

skip_without_backend()

import numpy as np
import torch
from support import references as ref
from support.references import (
    assert_close,
    make_int32_tensor,
    make_random_tensors,
    randn,
    synchronize_device,
    to_device,
)

import pallas_aot
from pallas_aot.runtime.backends import get_current_backend
from pallas_aot.runtime.dispatch.binding import TORCH_DTYPES

OTHER_FRAMEWORK = {"xla": "torch_tpu", "tpu": "torch_xla"}[DEVICE]
# The kernel `scaled` adds an offset that identifies the type of its static `factor`, with the sign of `factor`.
TYPE_OFFSETS = {bool: 10, int: 100, float: 1000}
CONVENTIONS_KERNEL_COUNT = 14


def compute_scaled_result(factor, factor_type):
    """Return what the kernel `scaled` gives for an input of 1, if it was traced with `factor` as a `factor_type`."""
    return factor_type(factor) + math.copysign(TYPE_OFFSETS[factor_type], factor_type(factor))


@pytest.fixture(scope="module")
def conventions(build_fixture):
    return build_fixture("conventions", "cpu", format_tpu_target("v6e"))


@pytest.fixture(scope="module")
def kernels(conventions):
    return pallas_aot.load(conventions.registry)


@pytest.fixture(scope="module")
def library(build_fixture):
    return pallas_aot.load(build_fixture("library", "cpu").registry)


def test_environment_has_neither_jax_nor_other_framework():
    for name in "jax", OTHER_FRAMEWORK:
        assert importlib.util.find_spec(name) is None, "run the tests with `python scripts/dev.py`"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
class TestJaxLibrary:
    def test_causal_flash_attention_matches_reference(self, library, dtype):
        q, k, v = make_random_tensors(3, 1, 2, 256, 128, dtype=dtype)
        output = library["flash"](*to_device(q, k, v), causal=True, sm_scale=0.125)
        assert output.dtype == dtype
        assert_close(output, ref.attention(q, k, v, causal=True, scale=0.125))

    def test_flash_attention_with_segments_matches_reference(self, library, dtype):
        q, k, v = make_random_tensors(3, 1, 2, 256, 128, dtype=dtype)
        ids = (torch.arange(256)[None] // 100).int()
        output = library["flash_segments"](*to_device(q, k, v, ids))
        assert_close(output, ref.attention(q, k, v, scale=0.125, segments=(ids, ids)))

    def test_splash_attention_matches_reference(self, library, dtype):
        q, k, v = make_random_tensors(3, 1, 2, 256, 128, dtype=dtype)
        assert_close(library["splash"](*to_device(q, k, v)), ref.attention(q, k, v, causal=True))

    def test_gmm_matches_reference(self, library, dtype):
        inputs = randn(256, 128, dtype=dtype), randn(4, 128, 256, dtype=dtype), make_int32_tensor(100, 0, 27, 129)
        assert_close(library["gmm"](*to_device(*inputs), dtype), ref.gmm(*inputs))

    def test_paged_attention_matches_reference(self, library, dtype):
        q = randn(2, 8, 128, dtype=dtype)
        # The kernel rounds its cache to bf16.
        caches = [cache.to(dtype) for cache in make_random_tensors(2, 2, 16, 16, 128, dtype=torch.bfloat16)]
        rest = *caches, make_int32_tensor(128, 37), torch.arange(16).flip(0).reshape(2, 8).int()
        output = library["paged"](*to_device(q, *rest), pages_per_compute_block=4)
        assert_close(output, ref.compute_paged_attention(q[:, None], *rest)[:, 0])


@pytest.mark.parametrize(
    ("name", "shape", "factor"),
    [
        ("subtract", (8, 128), 1),
        ("swapped", (8, 128), -2),
        ("blocked", (64, 256), 1),
        ("pipelined", (32, 128), 1),
    ],
)
def test_call_preserves_operand_order_and_surrounding_operations(kernels, name, shape, factor):
    x, y = make_random_tensors(2, *shape)
    assert_close(kernels[name](*to_device(x, y)), factor * (x - y))


@pytest.mark.parametrize("name", sorted(TORCH_DTYPES.keys() - {"c64"}))
def test_call_preserves_every_dtype(kernels, name):
    x = (randn(32, 128).abs() * 20).to(TORCH_DTYPES[name])
    output = kernels["copy"](*to_device(x))
    assert output.dtype == x.dtype
    assert torch.equal(output.cpu().float(), x.float())


@pytest.mark.parametrize(
    ("name", "compute"),
    [
        *((name, lambda x: x + x.sum()) for name in ("i32", "i16", "i8", "u8")),
        ("i32", lambda x: x + (256 - x.sum()) // 2),
        ("i16", lambda x: x + x.max().int()),
        ("bool", lambda x: x ^ x[0, 0].long()),
        ("f32", lambda x: x + x.max().double()),
        ("bf16", lambda x: x + x.max().float() / 3),
        ("f16", lambda x: x ** x.max().float()),
        ("bf16", lambda x: torch.linspace(0, 1, x.numel(), dtype=x.dtype, device=x.device).reshape(x.shape)),
    ],
)
@requires_torch_xla
def test_call_casts_tensor_with_different_physical_dtype(kernels, name, compute):
    get_physical_dtype = get_current_backend().get_physical_dtype
    (x,) = to_device((randn(32, 128) * 20).abs().remainder(4).to(TORCH_DTYPES[name]))
    kernels["copy"](x)
    for _ in range(2):  # The second call uses the cached launcher.
        promoted = compute(x)
        assert promoted.dtype == x.dtype
        assert get_physical_dtype(promoted) != get_physical_dtype(x)
        output = kernels["copy"](promoted)
        assert output.dtype == x.dtype
        assert torch.equal(output.cpu(), promoted.cpu())


def test_kernel_with_dynamic_grid_prefetch_scratch_and_alias_matches_reference(kernels):
    cache = randn(6, 8, 128)
    rows = randn(3, 8, 128)
    on_device = to_device(cache, rows, make_int32_tensor(4, 1, 2), make_int32_tensor(2)[0])
    output = kernels["update"](*on_device)
    synchronize_device()
    assert_close(output, cache.index_put((torch.tensor([4, 1]),), 2 * rows[:2]))
    assert torch.equal(on_device[0].cpu(), cache)


def test_call_preserves_nested_arguments_and_results(kernels):
    x, y, a, b = make_random_tensors(4, 8, 128)
    device_x, device_y, device_a, device_b, unused = to_device(x, y, a, b, make_int32_tensor(0)[0])
    for pair, named in (
        ([device_x, device_y], {"a": device_a, "c": None, "b": device_b}),
        ((device_x, device_y), {"c": None, "b": device_b, "a": device_a}),
    ):
        for _ in range(2):  # The second call uses the cached launcher.
            output = kernels["nested"](unused=unused, named=named, pair=pair)
            assert list(output) == ["z", "a"]
            assert type(output["z"]) is tuple
            assert output["z"][1] is None
            assert type(output["a"]) is list
            assert_close(output["z"][0], x + y)
            assert_close(output["a"][0], x * y)
            assert_close(output["a"][1], b + torch.arange(1024).reshape(8, 128) - a)


def test_launcher_cached_for_repeated_tensor_accepts_distinct_tensors(conventions):
    kernel = pallas_aot.load(conventions.registry)["three"]
    q, k, v = make_random_tensors(3, 8, 128)
    device_q, device_k, device_v = to_device(q, k, v)
    kernel(v=device_q, causal=True, k=device_q, q=device_q)
    assert_close(kernel(v=device_v, causal=True, k=device_k, q=device_q), (q - k) * v)
    assert_close(kernel(device_q, device_k, device_v, True), (q - k) * v)


def test_call_cache_distinguishes_equal_static_values_of_different_types(kernels):
    (x,) = to_device(torch.ones(8, 128))
    cases = [
        (1, int),
        (1.0, float),
        (True, bool),
        (0.0, float),
        (-0.0, float),
        (np.float64(1), float),
        (np.int64(1), int),
    ]
    for factor, factor_type in cases * 2:  # The second round uses the cached launchers.
        assert kernels["scaled"](x, factor)[0, 0].item() == compute_scaled_result(factor, factor_type)


@pytest.mark.parametrize("defaults", [{}, {"dtype": torch.float32, "axes": [0]}], ids=["omitted", "explicit"])
def test_default_arguments_match_one_signature(kernels, defaults):
    (x,) = to_device(torch.ones(8, 128))
    assert kernels["scaled"](x, **defaults)[0, 0].item() == compute_scaled_result(1, int)


def test_numpy_scalar_arguments_are_not_confused_by_call_cache(kernels):
    (x,) = to_device(torch.ones(8, 128))
    for factor, factor_type in (
        (np.int64(1), int),
        (np.float32(1), float),
        (np.bool_(True), bool),
        (np.float32(0), float),
    ):
        assert kernels["scaled"](x, factor)[0, 0].item() == compute_scaled_result(factor, factor_type)


def test_call_binds_every_parameter_kind(kernels):
    (x,) = to_device(torch.ones(8, 128))
    axes = (1, 2)
    note = "$5"
    bonus = 3

    output = kernels["scaled"](x, 1, x, dtype=torch.bfloat16, axes=axes, note=note, bonus=bonus)

    # The kernel adds each extra argument to its result.
    expected = compute_scaled_result(1, int) + x[0, 0].item() + sum(axes) + len(note) + bonus
    assert output.dtype == torch.bfloat16
    assert output[0, 0].item() == expected


def test_kernel_without_tensor_arguments_runs(kernels):
    assert torch.equal(kernels["no_inputs"](3).cpu(), torch.full((8, 128), 3.0))


def test_kernel_without_pallas_call_runs(kernels):
    assert torch.equal(kernels["plain"](*to_device(torch.ones(8, 128))).cpu(), torch.full((8, 128), 2.0))


def test_build_reports_kernel_without_pallas_call(conventions):
    assert f"plain on {V6E} (1 signature): contains no payload" in conventions.output


def test_undeclared_call_error_shows_nearest_signature_and_manifest_entry(kernels):
    with pytest.raises(pallas_aot.UndeclaredCallError) as error_info:
        kernels["blocked"](*to_device(*make_random_tensors(2, 48, 256)))
    assert str(error_info.value) == textwrap.dedent("""\
        blocked has no build for this call on cpu.
          called with  x: f32[48, 256], y: f32[48, 256]
          nearest      x: f32[64, 256], y: f32[64, 256]
                       (dimension 0 of x and y differs)
        Add this under kernels.blocked.signatures and run `pallas-aot build`:
          - args:
              x: f32[48, 256]
              y: f32[48, 256]""")


def test_undeclared_call_error_names_static_value_and_dtype(kernels):
    with pytest.raises(pallas_aot.UndeclaredCallError, match="the dtype of q, k and v differs; causal is 1, not true"):
        kernels["three"](*to_device(*make_random_tensors(3, 8, 128, dtype=torch.bfloat16)), causal=1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda kernel, x: kernel(x, x.cpu()), pallas_aot.DeviceError, "y is on cpu"),
        (lambda kernel, x: kernel(x.cpu(), x.cpu()), pallas_aot.DeviceError, "x is on cpu"),
        (lambda kernel, x: kernel(x), pallas_aot.CallError, "missing a required argument: 'y'"),
        (lambda kernel, x: kernel(x, x, z=1), pallas_aot.CallError, "unexpected keyword argument 'z'"),
        (lambda kernel, x: kernel(x, x.long()), pallas_aot.CallError, "int64 is a 64-bit type"),
        (
            lambda kernel, x: kernel(x, np.ones(3)),
            pallas_aot.CallError,
            "ndarray is neither a tensor nor a static value",
        ),
        (lambda kernel, x: kernel(x, {0: x}), pallas_aot.CallError, "the keys of a dict must be strings"),
        (lambda kernel, x: kernel(x, [x, 1]), pallas_aot.CallError, "only tensors and None"),
        (lambda kernel, x: kernel(x, x.clone().requires_grad_()), pallas_aot.GradientError, r"grad: \[y\]"),
    ],
)
def test_invalid_call_is_rejected_after_valid_call(kernels, call, error, message):
    (x,) = to_device(randn(8, 128))
    kernels["subtract"](x, x)
    with pytest.raises(error, match=message):
        call(kernels["subtract"], x)


@pytest.mark.parametrize("name", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16"])
@requires_torch_xla
def test_load_rejects_downcasting_environment_variables(conventions, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(pallas_aot.DeviceError, match=name):
        pallas_aot.load(conventions.registry)


def test_inspect_signature_shows_kernel_parameters(kernels):
    expected_signature = "(x, factor=1, /, *more, dtype=torch.float32, axes=(0,), note='', **extra)"
    assert str(inspect.signature(kernels["scaled"])) == expected_signature
    assert f"scaled{expected_signature}" in pydoc.render_doc(kernels["scaled"], renderer=pydoc.plaintext)


def test_supports_accepts_only_built_calls(kernels):
    x = randn(8, 128)
    kernel = kernels["subtract"]
    assert kernel.supports(x, y=x.to("meta"))
    assert not kernel.supports(x, x[:4])
    assert not kernel.supports(x)
    assert not kernel.supports(x, x.clone().requires_grad_())


def test_kernels_implement_mapping_lookups(kernels):
    assert "subtract" in kernels
    assert "subtrakt" not in kernels
    assert kernels.get("x") is None
    assert len(kernels) == CONVENTIONS_KERNEL_COUNT


def test_unknown_kernel_error_suggests_similar_name(kernels):
    with pytest.raises(pallas_aot.UnknownKernelError, match=r"Did you mean subtract\?"):
        kernels["subtrakt"]


def test_kernels_reject_assignment(kernels):
    with pytest.raises(TypeError):
        kernels["subtract"] = None


def test_call_on_meta_tensors_returns_output_shape(kernels):
    output = kernels["blocked"](*(torch.empty(16, 256, device="meta") for _ in range(2)))
    assert output.shape == (16, 256)
    assert output.device.type == "meta"


@requires_torch_xla
def test_call_works_in_torch_xla_eager_mode(kernels):
    import torch_xla

    x, y = make_random_tensors(2, 8, 128)
    with torch_xla.experimental.eager_mode_context(True):
        assert_close(kernels["subtract"](*to_device(x, y)), x - y)


def test_frozen_format_2_registry_loads_and_runs():
    directory = ROOT / "tests" / "format-2"
    kernels = pallas_aot.load(directory / "payloads", lock=directory / "kernels.lock").preload()
    inputs = randn(128, 1024, dtype=torch.bfloat16), randn(1024, dtype=torch.bfloat16)
    ref.assert_same_gradients(kernels["rms_norm"], lambda x, w: torch.nn.functional.rms_norm(x, [1024], w), *inputs)
    tpu_kernels = pallas_aot.load(directory / "payloads", target="v6e/libtpu-0.0.53").preload()
    assert len(tpu_kernels["rms_norm"].payloads(*inputs)) == 1


def test_concurrent_loads_and_calls_match_reference(conventions):
    shared_kernels = pallas_aot.load(conventions.registry)

    def load_and_call(seed):
        kernels = shared_kernels if seed % 2 else pallas_aot.load(conventions.registry)
        x = randn(8, 128, seed=seed)
        kernels["blocked"](*(torch.empty(64, 256, device="meta") for _ in range(2)))
        return kernels["swapped"](*to_device(x, 2 * x)), 2 * x

    with ThreadPoolExecutor(8) as pool:
        for output, expected in list(pool.map(load_and_call, range(32))):
            assert_close(output, expected)


def test_module_with_kernel_can_be_copied_and_pickled(kernels):
    module = torch.nn.Module()
    module.kernel = kernels["swapped"]
    module.kernels = kernels
    x, y = make_random_tensors(2, 8, 128)
    for clone in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert_close(clone.kernel(*to_device(x, y)), 2 * (y - x))
        assert clone.kernels.revision == kernels.revision


@requires_torch_xla
def test_xla_launch_works_after_module_level_load(conventions, project):
    project.registry.symlink_to(conventions.registry)
    project.write(
        "launch.py",
        """
        import sys, torch, torch_xla, pallas_aot
        kernels = pallas_aot.load("payloads")

        def main(index, subtract):
            x = torch.ones(8, 128, device="xla")
            total = kernels["swapped"](x, 2 * x) + subtract(3 * x, x)
            open(f"launched-{index}", "w").write(str(total.sum().item()))

        if __name__ == "__main__":
            assert not torch_xla._XLAC._xla_runtime_is_initialized()
            torch_xla.launch(main, args=(kernels["subtract"],))
        """,
    )
    run_command(sys.executable, "launch.py", cwd=project.path, env={"CPU_NUM_DEVICES": "2"})
    expected_total = 4.0 * 8 * 128  # Each of the two kernels returns 2 in every element.
    assert [float((project.path / f"launched-{index}").read_text()) for index in range(2)] == [expected_total] * 2


def test_call_imports_no_build_dependency(conventions):
    conventions.run_python(f"""
        import sys, pallas_aot
        assert not {{"torch", "jax"}} & sys.modules.keys()
        import torch, torch_{DEVICE}
        blocked = "click yaml pydantic pydantic_core rich filelock packaging fsspec uv jax".split()
        blocked.append("{OTHER_FRAMEWORK}")
        for name in [name for name in sys.modules if name.split(".")[0] in blocked]:
            del sys.modules[name]
        sys.modules.update(dict.fromkeys(blocked))
        x = torch.ones(8, 128, device="{DEVICE}")
        assert pallas_aot.load("payloads", lock="kernels.lock")["subtract"](x, x).sum().item() == 0
    """)
