"""Builds with a JAX release that is newer than the target's libtpu, and with each release for its native libtpu."""

import json
import re

import pytest
from support import (
    KERNELS_DIRECTORY,
    NEWEST_JAX,
    OLDEST_JAX,
    TESTED_JAX_RELEASES,
    format_tpu_target,
    get_builder_python,
    make_manifest,
    make_slow_case,
    skip_without_backend,
)

skip_without_backend()

import torch
from support import references as ref

import pallas_aot
from pallas_aot.compiler.toolchain.releases import TOOLCHAINS

NATIVE_TOOLCHAINS = {jax: row for row in TOOLCHAINS for jax in row.jax}


def format_native_target(jax):
    return f'{{libtpu: "{NATIVE_TOOLCHAINS[jax].libtpu}", tpu: v6e}}'


def format_source_line(marker):
    """Return the location that an error prints for the line of newer_jax.py that ends with `marker`."""
    lines = (KERNELS_DIRECTORY / "newer_jax.py").read_text().splitlines()
    line_number = next(line_number for line_number, line in enumerate(lines, 1) if line.endswith(marker))
    return f"at newer_jax.py:{line_number}\n"


@pytest.fixture(scope="module")
def newest_jax_project(build_fixture):
    return build_fixture("newer_jax", format_tpu_target("v6e"), format_native_target(NEWEST_JAX), "cpu", jax=NEWEST_JAX)


def check_outputs_and_payload(project):
    x = ref.randn(16, 128)
    y = x - x.max(1, keepdim=True).values
    expected = (
        y.exp() + y.exp2() + (1 - y).log2() + y.asinh() + y.cumsum(0) + torch.arange(2048).reshape(16, 128) / 1000
    )
    ref.assert_close(pallas_aot.load(project.registry)["around"](*ref.to_device(x)), expected)
    kernel = pallas_aot.load(project.registry, target="v6e/libtpu-0.0.21")["around"]
    (payload,) = kernel.payloads(x)
    assert json.loads(payload)["custom_call_config"]["body"] in ref.get_pending_hlo(kernel(*ref.to_device(x)))


def test_torch_xla_runs_programs_of_newest_jax(newest_jax_project):
    check_outputs_and_payload(newest_jax_project)


def test_proxy_jaxlib_compiles_downgraded_payloads(newest_jax_project):
    reports = json.loads(newest_jax_project.run_cli("verify", "--json").stdout)
    assert [report["status"] for report in reports if "0.0.21" in report["target"]] == ["passed"] * 2


def test_inspect_lists_rewrite_patterns_and_dropped_hints(newest_jax_project):
    downgraded_text, native_text = newest_jax_project.run_cli("inspect", "piped").stdout.split(
        f"piped on v6e/libtpu-{NATIVE_TOOLCHAINS[NEWEST_JAX].libtpu}"
    )
    assert re.search(r"rewritten +tpu.wait_dma becomes tpu.wait_dma2\n", downgraded_text)
    assert re.search(r"hint dropped +the flag XLA_TPU_FORCE_LP_LLO_SCHEDULER\n", downgraded_text)
    assert "rewritten" not in native_text
    assert "dropped" not in native_text
    assert re.findall(r"Mosaic version +(\d+)", downgraded_text + native_text) == [
        "7",
        str(NATIVE_TOOLCHAINS[NEWEST_JAX].mosaic),
    ]


def test_inspect_selects_jaxlib_that_parses_payload(newest_jax_project):
    assert (
        "tpu.wait_dma "
        in newest_jax_project.run_cli(
            "inspect", "piped", "--mlir", "--target", f"v6e/libtpu-{NATIVE_TOOLCHAINS[NEWEST_JAX].libtpu}"
        ).stdout
    )


class TestFeaturesOfNewerLibtpu:
    MANIFEST = """
        targets: [{}]
        kernels:
          erf: {{function: "newer_jax:error_function", signatures: {{args: {{x: "f32[8, 128]"}}}}}}
          gather:
            function: newer_jax:gather
            signatures: {{args: {{table: "f32[64, 128]", rows: "i32[1, 2048]"}}}}
    """

    def build_for_target(self, project, target, **options):
        project.use_fixture("newer_jax").write("kernels.yaml", self.MANIFEST.format(target))
        return project.build("--python", get_builder_python(NEWEST_JAX), **options)

    def test_build_for_old_libtpu_fails_with_source_line(self, project):
        erf, gather = self.build_for_target(project, format_tpu_target("v6e"), status=1).stderr.split("gather failed")
        assert "libtpu 0.0.21 does not support math.erf" in erf
        assert "supports this feature is 0.0.35" in erf
        assert format_source_line("# too new") in erf
        assert "does not support the SparseCore kernels" in gather
        assert format_source_line("# on a SparseCore") in gather

    def test_sparsecore_kernel_can_be_built_listed_and_inspected(self, project):
        assert "makes no Pallas call" not in self.build_for_target(project, format_native_target(NEWEST_JAX)).stdout
        assert [row["kernel"] for row in project.list_rows()] == ["erf", "gather"]
        assert re.search(r"core +SparseCore", project.run_cli("inspect", "gather").stdout)
        assert "jaxlib has no SparseCore passes" in project.run_cli("verify").stdout


@pytest.mark.parametrize("jax", [make_slow_case(jax) for jax in TESTED_JAX_RELEASES])
def test_each_jax_release_builds_for_its_own_libtpu_and_other_libtpu_versions(project, jax):
    project.use_fixture(
        "newer_jax", format_tpu_target("v6e"), format_native_target(jax), '{libtpu: "0.1.5", tpu: v7x}', "cpu"
    )
    mesh_entry = (KERNELS_DIRECTORY / "meshes.yaml").read_text().partition("  shifted:\n")[2]
    project.write("kernels.yaml", (project.path / "kernels.yaml").read_text() + "  shifted:\n" + mesh_entry)
    project.build("--python", get_builder_python(jax))
    assert f"v7x/libtpu-0.1.5 jax={jax} mosaic={NATIVE_TOOLCHAINS[jax].mosaic}" in project.lock.read_text()
    check_outputs_and_payload(project)
    reports = json.loads(project.run_cli("verify", "--json", "--run", "--python", get_builder_python(jax)).stdout)
    for report in [report for report in reports if report["kernel"] != "shifted"]:
        assert report["checks"]["run"]["status"] == "passed", report
    assert {report["checks"]["read"]["status"] for report in reports} == {"passed"}
    assert {item["checks"]["compile"]["status"] for item in reports if "0.0.21" in item["target"]} == {"passed"}


@pytest.mark.parametrize("jax", [make_slow_case(jax) for jax in TESTED_JAX_RELEASES if jax != OLDEST_JAX])
def test_jax_release_builds_every_stock_kernel(project, jax):
    """The tests of `doctor` and `verify` cover the oldest release, which loads three of the kernels from torch_xla."""
    project.use_fixture("stock", format_tpu_target("v6e")).build("--python", get_builder_python(jax))
    assert {report["status"] for report in json.loads(project.run_cli("verify", "--json").stdout)} == {"passed"}


def test_old_jax_payload_with_reshaped_slice_passes_verify_for_new_libtpu(project):
    source = """
        import jax
        from jax.experimental import pallas as pl

        def f(x):
            def body(x, output):
                output[...] = x.at[1].reshape(16, 128)[...]
            return pl.pallas_call(body, jax.ShapeDtypeStruct((16, 128), x.dtype))(x)

        def reference(x):
            return x[1].reshape(16, 128)
    """
    signature = '{args: {x: "f32[2, 2, 8, 128]"}}'
    manifest = make_manifest(
        extra="reference: 'kernel:reference'", targets=format_native_target("0.10.2"), signatures=signature
    )
    project.write("kernel.py", source).write("kernels.yaml", manifest).build("--python", get_builder_python(OLDEST_JAX))

    [report] = json.loads(
        project.run_cli("verify", "--json", "--run", "--python", get_builder_python(OLDEST_JAX)).stdout
    )

    assert (report["checks"]["read"]["status"], report["checks"]["run"]["status"]) == ("passed", "passed")


@pytest.mark.slow
def test_newest_jax_scalar_reduction_and_bf16_silu_pass_verify_for_torch_xla(project):
    source = """
        import jax, jax.numpy as jnp
        from jax.experimental import pallas as pl

        def reference(x):
            return jax.nn.silu(x) - jnp.max(x.astype(jnp.float32)).astype(x.dtype)

        def f(x):
            def body(x, output):
                output[...] = reference(x[...])
            return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    """
    manifest = make_manifest(
        extra="reference: 'kernel:reference'",
        targets=format_tpu_target("v6e"),
        signatures='{args: {x: "bf16[32, 128]"}}',
    )
    project.write("kernel.py", source).write("kernels.yaml", manifest).build("--python", get_builder_python(NEWEST_JAX))

    [report] = json.loads(
        project.run_cli("verify", "--json", "--run", "--python", get_builder_python(NEWEST_JAX)).stdout
    )

    assert report["status"] == "passed"
    assert re.findall(r"arith.negf .*x(\w+)>", project.run_cli("inspect", "k", "--mlir").stdout) == ["f32"]
