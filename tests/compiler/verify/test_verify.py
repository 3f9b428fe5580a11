"""Tests of the read, compile and memory checks of `pallas-aot verify`."""

import json
import re
import textwrap

import pytest
from support import (
    KERNELS_DIRECTORY,
    OLDEST_JAX,
    ROOT,
    V5E,
    V6E,
    format_tpu_target,
    get_builder_python,
    make_add_kernel_source,
    make_manifest,
    requires_pinned_jax,
)

from pallas_aot.compiler import build
from pallas_aot.compiler.scheduling.scheduler import ProgressListener, SchedulerOptions
from pallas_aot.compiler.toolchain import selection
from pallas_aot.compiler.toolchain.releases import parse_version


@pytest.fixture(scope="module")
def invalid_project(build_fixture):
    return build_fixture("invalid", format_tpu_target("v6e"))


@pytest.fixture(scope="module")
def payload_reports(invalid_project):
    return {
        report["kernel"]: report for report in json.loads(invalid_project.run_cli("verify", "--json", status=1).stdout)
    }


@requires_pinned_jax
class TestVerify:
    @pytest.mark.parametrize(
        ("kernel", "check", "cause"),
        [
            ("half", "compile", "f16|type"),
            ("reshape", "compile", "shape cast"),
            ("unaligned", "compile", "multiple of 128"),
            ("huge", "memory", r"VMEM at least 96\.0 MiB of 32\.0 MiB"),
            ("scalars", "memory", r"SMEM at least 1\.1 MiB of 1\.0 MiB"),
        ],
    )
    def test_verify_failure_reports_cause_and_source_line(self, payload_reports, kernel, check, cause):
        report = payload_reports[kernel]
        source_lines = (KERNELS_DIRECTORY / "invalid.py").read_text().splitlines()
        assert report["status"] == "failed"
        assert report["target"] == V6E
        assert report["checks"][check]["status"] == "failed"
        assert re.search(cause, report["checks"][check]["detail"])
        file, _, line = report["checks"][check]["location"].rpartition(":")
        assert file.endswith("invalid.py")
        assert source_lines[int(line) - 1].endswith(f"# {kernel}")

    def test_memory_check_honors_vmem_limit_of_kernel(self, payload_reports):
        assert payload_reports["allowed"]["status"] == "passed"

    def test_memory_check_honors_scoped_vmem_option(self, invalid_project):
        raised_limit_reports = json.loads(
            invalid_project.run_cli("verify", "--json", "--scoped-vmem-kib", "102400", status=1).stdout
        )
        assert [report["status"] for report in raised_limit_reports if report["kernel"] == "huge"] == ["passed"]

    def test_read_check_is_undecided_for_known_limitation_of_proxy_jaxlib(self, payload_reports):
        statuses = {name: check["status"] for name, check in payload_reports["argmax"]["checks"].items()}
        assert statuses == {"read": "undecided", "compile": "not run", "memory": "passed"}

    def test_verify_text_report_uses_cached_results(self, invalid_project, payload_reports):
        # No worker can start with `--python /bin/false`, so the results must come from the cache.
        result = invalid_project.run_cli("verify", "--python", "/bin/false", status=1)
        assert f"reshape on {V6E}: compile failed for kernel (call)\n  x: f32[8, 300]\n" in result.stdout
        assert result.stdout.endswith("7 payloads: 1 passed, 5 failed and 1 undecided.\n")

    def test_read_check_fails_version_8_payload_for_libtpu_0_0_21(self, project, monkeypatch):
        incorrect_toolchains = tuple(row._replace(mosaic=8) for row in selection.TOOLCHAINS)
        # Unpatched jax 0.7.1 writes Mosaic version 8.
        monkeypatch.setattr(selection, "TOOLCHAINS", incorrect_toolchains)
        build.build_manifest(
            project.write_default_project(targets=format_tpu_target("v6e")).path / "kernels.yaml",
            SchedulerOptions(),
            ProgressListener(),
        )
        assert re.search(r"read failed(.|\n)*expected <= 7 but got 8", project.run_cli("verify", status=1).stdout)

    def test_verify_reports_features_that_old_libtpu_or_proxy_jaxlib_may_lack(self, project):
        source = """
            import jax, jax.numpy as jnp
            from jax.experimental import pallas as pl
            from jax.experimental.pallas import tpu as pltpu

            def barrier(a, v):
                def body(a, o): o[...] = a[...]
                options = pltpu.CompilerParams(skip_device_barrier=True, vmem_limit_bytes=2**20, flags={"A_FLAG": 1})
                return pl.pallas_call(body, jax.ShapeDtypeStruct(a.shape, a.dtype), compiler_params=options)(a)

            def product(a, v):
                def body(a, v, o): o[...] = jnp.dot(a[...], v[...])
                return pl.pallas_call(body, jax.ShapeDtypeStruct(v.shape, v.dtype))(a, v)
        """
        manifest = """
            targets: [{torch_xla: "2.8", tpu: v6e}, {torch_xla: "2.9", tpu: v6e}]
            kernels:
              barrier: {function: k:barrier, signatures: &one {args: {a: "f32[128, 128]", v: "f32[128]"}}}
              product: {function: k:product, signatures: *one}
        """
        project.write("k.py", source).write("kernels.yaml", manifest).build()
        read_checks = [
            payload_report["checks"]["read"]
            for payload_report in json.loads(project.run_cli("verify", "--json", status=1).stdout)
        ]
        assert [read["status"] for read in read_checks] == ["undecided", "passed", "failed", "undecided"]
        assert "not known to read the key custom_call_config.skip_device_barrier." in read_checks[0]["detail"]
        assert all("a matrix-vector product" in read["detail"] for read in read_checks[2:])

    @pytest.mark.slow
    def test_verify_has_no_false_positive_at_production_sizes(self, build_fixture):
        reports = json.loads(
            build_fixture("production", format_tpu_target("v5e", "v6e")).run_cli("verify", "--json").stdout
        )
        # With untuned blocks and no vmem_limit_bytes, this kernel slightly exceeds the default limit reported for v5e.
        unpassed_reports = [
            (payload_report["kernel"], payload_report["target"], payload_report["status"])
            for payload_report in reports
            if payload_report["status"] != "passed"
        ]
        assert unpassed_reports == [("ragged", V5E, "undecided")]
        assert {report["target"] for report in reports} == {V5E, V6E}
        assert len(reports) == 30

    def test_verify_fails_if_proxy_jaxlib_cannot_be_installed(self, project, tmp_path):
        project.write_default_project(targets=format_tpu_target("v6e")).build()
        env = {"PALLAS_AOT_CACHE": str(tmp_path / "empty"), "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
        stdout = project.run_cli("verify", env=env, status=1).stdout
        assert "Not run: Cannot install jaxlib==0.7.0" in stdout
        assert stdout.endswith("1 not fully checked.\n")


def test_compile_check_is_not_run_if_jaxlib_lacks_passes(project):
    project.write_default_project(targets="{libtpu: 0.0.42, tpu: v7x}").build("--python", get_builder_python("0.10.2"))
    assert re.search(
        r"1 passed +1 not run +1 passed\nNot run: jaxlib 0.10.2 has no Mosaic passes",
        project.run_cli("verify").stdout,
    )


def test_read_check_fails_payload_without_entry_function(project):
    source = """
        from jaxlib.mlir import ir

        def f(x):
            from jax._src import tpu_custom_call
            serialize = tpu_custom_call._lower_mosaic_module_to_asm

            def rename_entry(module, **options):
                with module.context:
                    module.body.operations[0].attributes["sym_name"] = ir.StringAttr.get("renamed")
                return serialize(module, **options)

            tpu_custom_call._lower_mosaic_module_to_asm = rename_entry
            return add(x)
    """
    project.write("kernel.py", make_add_kernel_source(1).replace("def f(", "def add(") + textwrap.dedent(source))
    project.write("kernels.yaml", make_manifest(targets=format_tpu_target("v6e"))).build(
        "--python", get_builder_python(OLDEST_JAX)
    )

    [report] = json.loads(project.run_cli("verify", "--json", status=1).stdout)

    assert report["checks"]["read"]["status"] == "failed"
    assert "no entry function" in report["checks"]["read"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("libtpu", ["0.0.30", "0.0.32"])
def test_compile_check_runs_as_compatibility_page_documents(project, libtpu):
    project.write_default_project(targets=f"{{libtpu: {libtpu}, tpu: v6e}}").build(
        "--python", get_builder_python(OLDEST_JAX)
    )
    page = (ROOT / "docs" / "reference" / "compatibility.md").read_text()
    [newest_libtpu] = re.findall(r"can compile with the proxy jaxlib only up to libtpu ([\d.]+\d)", page)
    expected_status = "passed" if parse_version(libtpu) <= parse_version(newest_libtpu) else "not run"

    [report] = json.loads(project.run_cli("verify", "--json").stdout)

    assert report["checks"]["compile"]["status"] == expected_status
