"""The IR dumps and log messages of the lowering passes."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
from support import NEWEST_JAX, OLDEST_JAX, ROOT, Project, get_builder_python, make_slow_case, run_command

from pallas_aot.compiler.toolchain.selection import get_lowering_options
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.targets import Target

SOURCE = """
    import jax, numpy as np
    from jax.experimental import pallas as pl

    @jax.custom_vjp
    def double(x):
        def body(x, output):
            output[...] = x[...] * 2
        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    double.defvjp(lambda x: (double(x), None), lambda _, cotangent: (double(cotangent),))

    def reference(x): return x * 2
    def sample(x): return np.ones(x.shape)
"""
# Each JAX release maps to a libtpu version that was not released with it, and the pass that converts payloads for it.
CONVERSIONS = {OLDEST_JAX: ("0.0.53", "upgrade-payloads"), NEWEST_JAX: ("0.0.21", "downgrade-payloads")}


class DumpRun(NamedTuple):
    path: Path
    conversion_pass: str
    report: dict


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="module", params=[OLDEST_JAX, make_slow_case(NEWEST_JAX)])
def dump_run(request, tmp_path_factory):
    libtpu, conversion_pass = CONVERSIONS[request.param]
    project = Project(tmp_path_factory.mktemp("ir_dump")).write("kernel.py", SOURCE)
    project.write("failed/call/06-hlo.txt", "a dump of an earlier run").write("failed/call/notes.txt", "")
    process = run_command(
        get_builder_python(request.param),
        Path(__file__).with_name("ir_dump_script.py"),
        encode_json(get_lowering_options(request.param, Target("v6e", libtpu))).decode(),
        env={"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"},
        cwd=project.path,
    )
    return DumpRun(project.path, conversion_pass, json.loads(process.stdout))


@pytest.mark.parametrize("program", ["call", "forward", "backward"])
def test_dump_has_numbered_file_for_each_stage(dump_run, program):
    assert list_file_names(dump_run.path / "dumps" / program) == [
        "00-trace.jaxpr",
        "01-lower.mlir",
        "01-lower.payload-0.mlir",
        "02-legalize-stablehlo.mlir",
        f"03-{dump_run.conversion_pass}.mlir",
        f"03-{dump_run.conversion_pass}.payload-0.after.mlir",
        f"03-{dump_run.conversion_pass}.payload-0.before.mlir",
        "04-strip-locations.mlir",
        "05-name-calls.mlir",
        "06-hlo.txt",
    ]


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("call/00-trace.jaxpr", "pallas_call"),
        ("call/01-lower.mlir", "stablehlo.custom_call @tpu_custom_call"),
        ("call/01-lower.payload-0.mlir", "arith.mulf"),
        ("call/06-hlo.txt", 'custom_call_target="tpu_custom_call"'),
        ("sample/06-hlo.txt", "HloModule"),
        ("reference/call/01-lower.mlir", "stablehlo.multiply"),
        ("cpu/call/05-hlo.txt", "multiply("),
        ("stablehlo/call/01-export-stablehlo.mlir", "@tpu_custom_call"),
        ("stablehlo/reference/call/00-import-hlo.mlir", "stablehlo.multiply"),
    ],
)
def test_dump_file_contains_readable_ir(dump_run, name, expected_text):
    assert expected_text in (dump_run.path / "dumps" / name).read_text()


def test_dump_shows_payload_before_and_after_conversion(dump_run):
    prefix = f"dumps/call/03-{dump_run.conversion_pass}.payload-0"
    has_core_type = [
        "tpu.core_type" in (dump_run.path / f"{prefix}.{state}.mlir").read_text() for state in ("before", "after")
    ]
    assert has_core_type == ([False, True] if dump_run.conversion_pass == "upgrade-payloads" else [True, False])


def test_dumping_does_not_change_results(dump_run):
    assert dump_run.report["with_dumps"]["results"] == dump_run.report["without_dumps"]["results"]


def test_dumping_adds_no_dependency(dump_run):
    assert dump_run.report["with_dumps"]["dependencies"] == []


def test_failing_pass_leaves_earlier_dumps_and_no_stale_dump(dump_run):
    assert "injected failure" in dump_run.report["pass_error"]
    earlier_dumps = [name for name in list_file_names(dump_run.path / "dumps/call") if name < "04"]
    assert list_file_names(dump_run.path / "failed/call") == [*earlier_dumps, "notes.txt"]


def test_unwritable_dump_directory_raises_registry_error(dump_run):
    assert dump_run.report["unwritable_error"].startswith("RegistryError('Cannot write the IR dump to")


def test_log_names_each_pass_before_it_runs(dump_run):
    assert [message for message in dump_run.report["log"] if message.startswith("Running")] == [
        "Running pass legalize-stablehlo",
        f"Running pass {dump_run.conversion_pass}",
        "Running pass strip-locations",
    ]
