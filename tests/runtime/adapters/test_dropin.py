"""Tests of `replace_torch_xla_kernels`: redirecting torch_xla's kernels to a registry, and undoing that."""

import sys

import pytest
from support import Project, make_manifest, requires_pinned_jax, run_command, skip_without_backend

skip_without_backend()

import torch
from support import references as ref
from support.references import assert_close, make_random_tensors, to_device
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.custom_kernel import FlashAttention, flash_attention, gmm

import pallas_aot

pytestmark = requires_pinned_jax


GMM_INPUTS = ref.randn(128, 128), ref.randn(1, 128, 128), ref.make_int32_tensor(128)


@pytest.fixture(scope="module")
def gmm_kernels(tmp_path_factory):
    """A load whose only kernel is the stock gmm, under the name `k`."""
    signature = '{args: {lhs: "f32[128, 128]", rhs: "f32[1, 128, 128]", group_sizes: "i32[1]"}}'
    project = Project(tmp_path_factory.mktemp("dropin"))
    project.write_default_project(function="pallas_aot.stock:gmm", signatures=signature).build()
    return pallas_aot.load(project.registry)


@pytest.fixture
def gmm_replacement(gmm_kernels):
    with pallas_aot.replace_torch_xla_kernels(gmm_kernels):
        yield


@pytest.fixture
def compiled_gmm(gmm_replacement):
    return torch.compile(lambda *args: custom_kernel.gmm(*args), backend="openxla", fullgraph=True)


def test_replacement_finds_stock_kernel_under_another_name(gmm_replacement):
    assert_close(gmm(*to_device(*GMM_INPUTS)), ref.gmm(*GMM_INPUTS))


def test_compiled_replacement_matches_reference(compiled_gmm):
    assert_close(compiled_gmm(*to_device(*GMM_INPUTS)), ref.gmm(*GMM_INPUTS))


def test_compiled_replacement_checks_range_of_int64_input(compiled_gmm):
    lhs, rhs, group_sizes = to_device(*GMM_INPUTS[:2], GMM_INPUTS[2].long())
    assert_close(compiled_gmm(lhs, rhs, group_sizes), ref.gmm(*GMM_INPUTS))
    with pytest.raises(pallas_aot.CallError, match=f"group_sizes of k has the value {128 + 2**32}"):
        compiled_gmm(lhs, rhs, group_sizes + 2**32)


def test_replacement_raises_for_undeclared_signature(gmm_replacement):
    with pytest.raises(pallas_aot.UndeclaredCallError):
        gmm(*to_device(*GMM_INPUTS), transpose_rhs=True)


def test_replacement_raises_for_kernel_missing_from_registry(gmm_replacement):
    with pytest.raises(pallas_aot.UnknownKernelError, match=r"pallas_aot\.stock:flash_attention"):
        flash_attention(*to_device(*make_random_tensors(3, 1, 2, 128, 128)))


def test_compiled_operator_uses_latest_replacement(project):
    function = torch.compile(lambda *args: torch.ops.xla.gmm(*args), backend="openxla", fullgraph=True)
    signature = '{args: {lhs: "f32[8, 8]", rhs: "f32[1, 8, 8]", group_sizes: "i32[1]"}}'
    project.write("kernels.yaml", make_manifest(signatures=signature).replace("  k:", "  gmm:"))
    for amount in 1, 2:
        source = f"def f(lhs, rhs, group_sizes, tiling=None, offset=None, transpose=False): return lhs + {amount}"
        project.write("kernel.py", source).build()
        with pallas_aot.replace_torch_xla_kernels(pallas_aot.load(project.registry)):
            assert (
                function(*to_device(torch.zeros(8, 8), torch.zeros(1, 8, 8), ref.make_int32_tensor(8)))[0, 0].item()
                == amount
            )


@pytest.mark.slow
def test_launch_threads_replace_and_undo_independently(project):
    qkv = ", ".join(f'{name}: "f32[1, 1, 128, 128]"' for name in "qkv")
    project.write_default_project(
        function="pallas_aot.stock:flash_attention", extra="grad: []", signatures=f"{{args: {{{qkv}}}}}"
    )
    program = """
        import threading, torch, torch_xla, pallas_aot
        from torch_xla.experimental.custom_kernel import FlashAttention, flash_attention

        barrier = threading.Barrier(4, timeout=60)
        totals = []

        def main(index):
            kernels, q = pallas_aot.load(), torch.ones(1, 1, 128, 128).to(torch_xla.device())
            barrier.wait()
            replacement = pallas_aot.replace_torch_xla_kernels(kernels)
            for round_index in range(4):  # In each round, one more thread undoes its replacement.
                if round_index <= index:
                    totals.append(flash_attention(q, q, q).mean().item())
                barrier.wait()
                if round_index == index:
                    replacement.undo()
                barrier.wait()
            assert totals == [1] * 10
            assert "apply" not in vars(FlashAttention)
            print("done")

        if __name__ == "__main__":
            torch_xla.launch(main)
        """
    project.write("program.py", program).build()
    assert (
        run_command(sys.executable, "program.py", cwd=project.path, env={"CPU_NUM_DEVICES": "4"}).stdout.count("done")
        == 4
    )


def test_overridden_torch_xla_defaults_require_matching_kernel_parameters(project, monkeypatch):
    source = """
        def flash(q, k, v, causal=False, q_segment_ids=None, kv_segment_ids=None, sm_scale=1.0, *, ab=None): return v
        def ragged(q, *, mask_value=None): return q
        """
    manifest = """
        targets: cpu
        kernels:
          flash_attention: {function: "kernel:flash", signatures: [{args: {q: "f32[1]", k: "f32[1]", v: "f32[1]"}}]}
          ragged_paged_attention: {function: "kernel:ragged", signatures: [{args: {q: "f32[1]"}}]}
        """
    project.write("kernel.py", source).write("kernels.yaml", manifest).build()
    (x,) = to_device(torch.ones(1))
    with pallas_aot.replace_torch_xla_kernels(pallas_aot.load(project.registry)):
        assert flash_attention(x, x, x).item() == custom_kernel.ragged_paged_attention(x).item() == 1
        monkeypatch.setitem(FlashAttention.DEFAULT_BLOCK_SIZES, "block_q", 128)
        with pytest.raises(pallas_aot.CallError, match=r"block_q with 128 \(the default is 512\).*Rebuild the kernel"):
            flash_attention(x, x, x)
        monkeypatch.setattr(custom_kernel, "DEFAULT_MASK_VALUE", -1e9)
        with pytest.raises(pallas_aot.UndeclaredCallError, match=r"mask_value: -1000000000\.0"):
            custom_kernel.ragged_paged_attention(x)
