"""The platform queries of kernel code describe the target, not the build machine."""

import re

import pytest
from support import (
    NEWEST_JAX,
    RAGGED_MANIFEST_ENTRY,
    V5E,
    V6E,
    format_tpu_target,
    get_builder_python,
    make_add_kernel_source,
    make_manifest,
)


def test_digests_differ_by_target_only_if_kernel_queries_chip(project):
    project.use_fixture("conventions", format_tpu_target("v5e", "v6e", "v5p"))
    project.write("kernels.yaml", (project.path / "kernels.yaml").read_text() + RAGGED_MANIFEST_ENTRY)
    project.build(
        *(argument for name in ("ragged", "chip", "subtract", "interpreted") for argument in ("--only", name))
    )
    digests = project.get_digests()
    v5p = V5E.replace("v5e", "v5p")
    assert digests["ragged", V5E] != digests["ragged", V6E]
    assert digests["chip", V5E] != digests["chip", v5p]
    assert digests["subtract", V5E] == digests["subtract", V6E] == digests["interpreted", V6E]


def test_chip_query_at_import_gives_each_target_its_own_trace(project):
    project.write("kernel.py", make_add_kernel_source("N", "import jax\nN = int(jax.devices()[0].device_kind[5])"))
    project.write("kernels.yaml", make_manifest(targets=format_tpu_target("v5e", "v6e"))).build()
    assert "5.000000e+00" in project.run_cli("inspect", "k", "--target", "v5e", "--mlir").stdout
    assert "6.000000e+00" in project.run_cli("inspect", "k", "--target", "v6e", "--mlir").stdout


@pytest.mark.parametrize(("jax", "libtpu"), [("0.7.1", "0.0.21"), (NEWEST_JAX, "0.0.55")])
def test_tensorcore_mesh_has_core_count_of_target(project, jax, libtpu):
    source = """
        import jax, jax.numpy as jnp
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu

        def f(x):
            if jax.__version__ != "0.7.1":
                mesh = pltpu.TensorCoreMesh(axis_name="core")
                assert pltpu.get_tpu_info().num_cores == mesh.shape["core"]
                return pl.kernel(pltpu.sync_copy, jax.ShapeDtypeStruct(x.shape, x.dtype), mesh=mesh, interpret=True)(x)
            mesh = pltpu.create_tensorcore_mesh("core")

            def copy(refs):
                pl.core_map(mesh, interpret=True)(lambda: pltpu.sync_copy(*refs))

            return pl.run_state(copy)((x, jnp.zeros_like(x)))[1]
    """
    project.write_default_project(targets=f"{{libtpu: {libtpu}, tpu: [v5p, v6e]}}").write("kernel.py", source)
    project.build("--python", get_builder_python(jax))
    assert re.findall(r"grid +(.*)", project.run_cli("inspect", "k").stdout) == ["(2)", "(1)"]


PLATFORM_QUERY_SOURCE = """
    import warnings
    import jax, jax.numpy as jnp
    from jax.extend import backend

    def check_platform_queries():
        with jax.ensure_compile_time_eval():
            array = jnp.zeros(1)
        clients = [backend.get_backend(), backend.get_backend("tpu"), backend.backends()["tpu"]]
        if jax.__version__ == "0.7.1":
            warnings.simplefilter("ignore")
            clients.append(jax.lib.xla_bridge.get_backend())
        devices = [*jax.devices(), *jax.local_devices(), *jax.devices("tpu"), backend.get_default_device()]
        devices += [array.device, *array.devices(), *array.sharding.device_set, *clients[0].local_devices()]
        devices += list(jax.make_mesh((1,), ("x",)).devices.flat)
        clients += [device.client for device in devices]
        assert {owner.platform for owner in clients + devices} == {jax.default_backend()} == {"tpu"}
        assert {device.device_kind for device in devices} == {"TPU v5 lite"}
        assert all("TPU" in str(device) and "Tpu" in repr(device) for device in devices)
        assert all("TPU v5 lite" in client.platform_version for client in clients)
        assert jax.config.jax_platforms.startswith("tpu")
        assert jax.device_count() == jax.device_count("tpu") == jax.local_device_count("tpu") == 1
        assert (jax.process_count("tpu"), jax.process_index("tpu")) == (1, 0)
        assert [jax.devices("cpu")[0].platform, backend.get_backend("cpu").platform] == ["cpu", "cpu"]

    def f(x):
        check_platform_queries()
        return jax.lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos)
"""


@pytest.mark.parametrize(("jax", "libtpu"), [("0.7.1", "0.0.21"), (NEWEST_JAX, "0.0.55")])
def test_platform_queries_describe_target(project, jax, libtpu):
    project.write_default_project(targets=f"{{libtpu: {libtpu}, tpu: v5e}}").write("kernel.py", PLATFORM_QUERY_SOURCE)
    project.build("--python", get_builder_python(jax))
    (module,) = [data for data in project.read_files().values() if b"sine" in data]
    assert b"cosine" not in module


def test_build_output_is_identical_on_tpu_vm(project):
    source = """
        import jax
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu
        def f(n, x):
            def body(n, x, o): pltpu.sync_copy(x.at[pl.ds(0, n[0])], o.at[pl.ds(0, n[0])])
            specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
            return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), in_specs=specs)(n, x)
        def g(n, x): return x
    """
    signature = '{args: {n: "i32[1]", x: "f32[8, 128]"}}'
    manifest = make_manifest(
        extra="reference: kernel:g", targets=f"cpu, {format_tpu_target('v6e')}", signatures=signature
    )
    project.write("kernel.py", source).write("kernels.yaml", manifest).build()
    project.write("kernels.yaml", 'env: {JAX_FORCE_TPU_INIT: "1"}\n' + manifest)
    assert "matches the lock" in project.build("--locked").stdout
