"""Tests for the eighth TPU generation, which needs a recent JAX. v8t has tiles of 16 sublanes."""

import json

import pytest
from support import NEWEST_JAX, OLDEST_JAX, get_builder_python, make_manifest

SOURCE = """
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def f(x):
        \"""Copies with a pipeline, whose last DMA is rounded up to full tiles: from 4 rows to 8, or to 16 on v8t.\"""
        def copy_block(x, output):
            output[...] = x[...]
        def body(x, output):
            block = pl.BlockSpec((32, 128), lambda i: (i, 0))
            pltpu.emit_pipeline(copy_block, grid=(2,), in_specs=[block], out_specs=[block])(x, output)
        in_hbm = pl.BlockSpec(memory_space=pl.ANY)
        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), in_specs=[in_hbm], out_specs=in_hbm)(x)

    def reference(x):
        return x
"""
TARGETS = '{torch_tpu: "0.3", libtpu: "0.0.55", tpu: [TPU8t, v8i]}'


@pytest.mark.slow
def test_verify_run_uses_tile_size_of_each_chip(project):
    manifest = make_manifest(
        extra="reference: 'kernel:reference'", targets=TARGETS, signatures='{args: {x: "f32[36, 128]"}}'
    )
    project.write("kernel.py", SOURCE).write("kernels.yaml", manifest).build("--python", get_builder_python(NEWEST_JAX))

    reports = json.loads(
        project.run_cli("verify", "--run", "--json", "--python", get_builder_python(NEWEST_JAX)).stdout
    )

    statuses = {report["target"]: report["checks"]["run"]["status"] for report in reports}
    assert statuses == {"v8i/libtpu-0.0.55": "passed", "v8t/libtpu-0.0.55": "passed"}
    assert len(set(project.get_digests().values())) == 2


@pytest.mark.slow
def test_stock_kernels_build_for_eighth_generation(project):
    project.use_fixture("stock", TARGETS).build("--python", get_builder_python(NEWEST_JAX))
    assert {row["target"] for row in project.list_rows()} == {"v8i/libtpu-0.0.55", "v8t/libtpu-0.0.55"}


def test_build_rejects_jax_that_does_not_support_chip(project):
    stderr = (
        project.write_default_project(targets=TARGETS)
        .build("--python", get_builder_python(OLDEST_JAX), status=1)
        .stderr
    )
    assert f"jax {OLDEST_JAX} does not support the chip v8" in stderr
    assert f"builder: [jax=={NEWEST_JAX}]" in stderr


def test_build_rejects_targets_that_no_single_jax_supports(project):
    project.write_default_project(targets=f'{TARGETS}, {{torch_xla: "2.8", tpu: v6e}}')
    project.write("kernels.yaml", (project.path / "kernels.yaml").read_text() + "builder: [numpy]\n")

    assert "No JAX release builds for all of" in project.build(status=2).stderr
