"""Tests of the output formats and signature selection of `pallas-aot inspect`."""

import json
import re
from pathlib import Path

import pytest
from support import JAX_VERSION, V6E, format_tpu_target, get_builder_python


@pytest.fixture(scope="module")
def conventions_project(build_fixture):
    return build_fixture("conventions", "cpu", format_tpu_target("v6e"))


class TestInspect:
    def test_inspect_shows_calling_convention_without_jax(self, conventions_project):
        stdout = conventions_project.run_cli("inspect", "update", "--python", "/bin/false").stdout
        assert [
            " ".join(line.split()) for line in stdout.splitlines() if "digest" not in line and "cost" not in line
        ] == [
            f"update on {V6E}",
            "signature cache: f32[6, 8, 128], rows: f32[3, 8, 128], slots: i32[3], count: i32[]",
            "outputs f32[6, 8, 128]",
            "gradient none built",
            "",
            "Mosaic call 1 of 1: update",
            "Mosaic version 7",
            "grid (dynamic)",
            "semantics arbitrary",
            "scalar prefetch 1",
            "aliases operand 2 -> output 0",
            "memory VMEM at least 20.0 KiB of 32.0 MiB (the default limit on v6e)",
            "memory SMEM at least 12 B of 1.0 MiB (the capacity of v6e)",
            "",
            "ROLE ARRAY BLOCK SPACE SIZE",
            "operand 0 grid size i32[]",
            "operand 1 prefetch i32[3] i32[3] smem 1 x 12 B",
            "operand 2 input f32[6, 8, 128] f32[6, 8, 128] any",
            "operand 3 input f32[3, 8, 128] f32[1, 8, 128] vmem 2 x 4.0 KiB",
            "output 0 output f32[6, 8, 128] f32[1, 8, 128] vmem 2 x 4.0 KiB",
            "scratch 0 scratch f32[8, 128] vmem 1 x 4.0 KiB",
            "",
            "roofline not counted: the analysis failed in /bin/false (exit status 1). "
            "Pass --python with an interpreter that has JAX.",
        ]
        assert "8,192 bytes_accessed, 1,024 flops" in stdout

    def test_inspect_without_jax_installs_nothing(self, conventions_project, tmp_path):
        env = {"PALLAS_AOT_PYTHON": "", "PALLAS_AOT_CACHE": str(tmp_path)}
        assert "not counted: no JAX is installed" in conventions_project.run_cli("inspect", "update", env=env).stdout
        assert list(tmp_path.iterdir()) == []

    def test_inspect_without_ambient_jax_uses_builder_in_cache(self, conventions_project, tmp_path):
        (tmp_path / "builders").mkdir()
        (tmp_path / "builders/jax").symlink_to(Path(get_builder_python(JAX_VERSION)).parents[1])
        env = {"PALLAS_AOT_PYTHON": "", "PALLAS_AOT_CACHE": str(tmp_path)}
        assert "(i) -> (operand1[i], 0, 0)" in conventions_project.run_cli("inspect", "update", env=env).stdout

    def test_inspect_roofline_option_fails_if_call_is_not_counted(self, conventions_project):
        process = conventions_project.run_cli("inspect", "update", "--roofline", "--python", "/bin/false", status=1)
        assert "--roofline cannot count the call update" in process.stderr

    def test_inspect_json_has_every_property_of_text(self, conventions_project):
        [report] = json.loads(conventions_project.run_cli("inspect", "update", "--json", "--no-roofline").stdout)
        [call] = report.pop("calls")
        buffers = call.pop("buffers")
        assert report | {"digest": len(report["digest"]), "hlo_bytes": report["hlo_bytes"] > 0} == {
            "kernel": "update",
            "target": V6E,
            "signature": "cache: f32[6, 8, 128], rows: f32[3, 8, 128], slots: i32[3], count: i32[]",
            "digest": 64,
            "outputs": ["f32[6, 8, 128]"],
            "gradient": [],
            "devices": None,
            "program": "call",
            "hlo_bytes": True,
            "stablehlo_bytes": None,
            "no_payload_reason": None,
        }
        assert (call["grid"], call["aliases"], call["roofline"]) == ([None], [{"operand": 2, "output": 0}], None)
        assert [(usage["space"], usage["used_bytes"]) for usage in call["memory"]] == [("vmem", 20480), ("smem", 12)]
        assert buffers[2] == {
            "label": "operand 3",
            "role": "input",
            "array": "f32[3, 8, 128]",
            "block": "f32[1, 8, 128]",
            "space": "vmem",
            "bytes": 4096,
            "copies": 2,
            "index_map": None,
        }

    def test_inspect_json_with_code_option_is_usage_error(self, conventions_project):
        assert "only one" in conventions_project.run_cli("inspect", "update", "--json", "--mlir", status=2).stderr

    def test_inspect_vmem_estimate_includes_buffers_of_nested_pipeline(self, conventions_project):
        assert "VMEM at least 24.0 KiB" in conventions_project.run_cli("inspect", "pipelined").stdout

    def test_inspect_prints_payload_without_jax(self, conventions_project):
        payload = conventions_project.run_cli("inspect", "swapped", "--payload", "--python", "/bin/false").stdout
        assert list(json.loads(payload)) == ["custom_call_config"]

    @pytest.mark.parametrize(
        ("option", "pattern"), [("--mlir", r"arith\.subf"), ("--hlo", r"tpu_custom_call(.|\n)*multiply")]
    )
    def test_inspect_prints_disassembly(self, conventions_project, option, pattern):
        assert re.search(pattern, conventions_project.run_cli("inspect", "swapped", option).stdout)

    def test_inspect_explains_missing_payload_of_cpu_target(self, conventions_project):
        assert "payloads are translated" in conventions_project.run_cli("inspect", "swapped", "--target", "cpu").stdout

    def test_inspect_lists_signatures_if_selection_is_ambiguous(self, conventions_project):
        assert "  2  x: f32[64, 256]" in conventions_project.run_cli("inspect", "blocked", "--mlir", status=2).stderr

    @pytest.mark.parametrize("selector", ["2", "f32[64,256]"])
    def test_inspect_selects_signature_by_index_or_text(self, conventions_project, selector):
        stdout = conventions_project.run_cli("inspect", "blocked", "--signature", selector).stdout
        assert re.findall(r"grid +(.*)", stdout) == ["(8, 2)"]

    def test_inspect_suggests_name_for_misspelled_kernel(self, conventions_project):
        assert "Did you mean blocked?" in conventions_project.run_cli("inspect", "bloked", status=2).stderr
