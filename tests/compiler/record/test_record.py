"""Tests of the signatures that `pallas-aot record` saves, and of its report on JAX imports."""

import os
import signal
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CALL_SCRIPT_TEMPLATE,
    DEVICE,
    V6E,
    format_targets_line,
    format_tpu_target,
    make_manifest,
    make_slow_case,
    requires_pinned_jax,
    requires_torch_xla,
    skip_without_backend,
)

import pallas_aot
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.recorded import RecordedKernel, format_recorded_kernels, read_recorded_kernels
from pallas_aot.payloads.signatures import Signature

skip_without_backend()


def test_record_preserves_manifest_includes_subprocesses_and_propagates_exit_status(project):
    project.write_default_project().write("kernels.yaml", "# Mine.\n" + make_manifest(targets=format_tpu_target("v6e")))
    manifest = (project.path / "kernels.yaml").read_text()
    project.write("child.py", CALL_SCRIPT_TEMPLATE.format("", [32, 16]))
    project.write(
        "main.py",
        CALL_SCRIPT_TEMPLATE.format("", [8, 16])
        + "    import subprocess\n    subprocess.run([sys.executable, 'child.py'])\n    sys.exit(7)",
    )
    assert "3 signatures, 2 of them new" in project.run_cli("record", "--", sys.executable, "main.py", status=7).stderr
    recorded = (project.path / "kernels.recorded.yaml").read_text()
    second_result = project.run_cli("record", "kernels.yaml", "--", sys.executable, "child.py").stderr
    assert "0 of them new" in second_result
    assert "Nothing in this run needed JAX.\n" in second_result
    assert [(project.path / name).read_text() for name in ("kernels.yaml", "kernels.recorded.yaml")] == [
        manifest,
        recorded,
    ]
    project.build()
    assert [(row["target"], row["signature"]) for row in project.list_rows()] == [
        (V6E, f"x: f32[{n}, 128]") for n in (16, 32, 8)
    ]


def test_truncated_journal_line_does_not_lose_other_signatures(project):
    program = """
        import os
        from pallas_aot.ipc.messages import JournalRecord, RecordingConfig
        from pallas_aot.payloads.serialization import decode_json, encode_json
        from pallas_aot.payloads.signatures import Signature

        keys = [Signature({"x": f"f32[{rows}, 128]"}, {}).key for rows in (16, 32)]
        complete_line, truncated_line = (encode_json(JournalRecord("k", key)) for key in keys)
        config = decode_json(RecordingConfig, os.environ["PALLAS_AOT_RECORDING"])
        with open(config.sources.journal + "/1", "wb") as file:
            file.write(complete_line + b"\\n" + truncated_line[:-9])
        os.kill(os.getpid(), 9)
    """
    project.write_default_project().write("main.py", program).run_cli(
        "record", "--", sys.executable, "main.py", status=128 + signal.SIGKILL
    )
    recorded = (project.path / "kernels.recorded.yaml").read_text()
    assert "f32[16, 128]" in recorded
    assert "f32[32" not in recorded


def test_record_preserves_user_edits_to_recorded_kernel(project):
    project.write_default_project().write("kernels.yaml", format_targets_line()).write(
        "run.py", CALL_SCRIPT_TEMPLATE.format("", [8])
    )
    project.write("kernel.py", "def f(x, n, m): return x + len(n) * m")
    entry = "{function: 'kernel:f', tolerance: 0.5, tune: {n: ['1', 'a, b'], m: {from: 1, to: 4, times: 2}}}"
    project.write("kernels.recorded.yaml", f"kernels: {{k: {entry}}}").run_cli("record", "--", sys.executable, "run.py")
    manifest = read_manifest(project.path / "kernels.yaml")
    kernel = manifest.kernels["k"]
    assert manifest.diagnostics == []
    assert kernel.settings.tolerance == 0.5
    assert len(kernel.candidates) == 2 * 3  # The kernel's `tune` key has two values of n and three of m.
    assert len(kernel.signature_groups) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["--", "/bin/sh", "-c", "kill -9 $$"], 128 + signal.SIGKILL, "Nothing was recorded"),
        (["--", "no-such-program"], 2, "Cannot run"),
        ([], 2, "after `--`"),
    ],
    ids=["killed", "missing-program", "no-command"],
)
def test_record_without_kernel_calls_reports_cause_and_writes_nothing(project, arguments, status, expected):
    assert expected in project.write_default_project().run_cli("record", *arguments, status=status).stderr
    assert sorted(os.listdir(project.path)) == ["kernel.py", "kernels.yaml"]


@requires_torch_xla
@requires_pinned_jax
@pytest.mark.slow
def test_torch_xla_program_is_recorded_built_and_run_without_jax(project):
    project.write("kernels.yaml", f"targets: [cpu, {format_tpu_target('v6e')}]").write(
        "train.py",
        """
        import sys, torch, torch_xla
        from torch_xla.experimental.custom_kernel import flash_attention, gmm
        import pallas_aot; pallas_aot.replace_torch_xla_kernels(pallas_aot.load("payloads"))

        torch.manual_seed(0)
        q, k, v = (torch.randn(1, 2, 128, 128).to("xla") for _ in range(3))
        for tensor in [q, k][: int(sys.argv[1])]:
            tensor.requires_grad_()
        out = flash_attention(q, k, v, causal=True, sm_scale=0.125)
        out.square().sum().backward()
        mixed = gmm(v[0, 0], k[0].detach(), torch.tensor([100, 28], dtype=torch.int32).to("xla"))
        print([t.abs().sum().item() for t in (out, q.grad, mixed)])
        """,
    )
    recorded_file = project.path / "kernels.recorded.yaml"
    project.run_cli("record", "--", sys.executable, "train.py", "1")
    assert [line.strip() for line in recorded_file.read_text().splitlines() if "grad" in line] == [
        'grad: ["q"]',
        "grad: []",
    ]
    recorded = project.run_cli("record", "--", sys.executable, "train.py", "2").stdout
    assert 'grad: ["k", "q"]' in recorded_file.read_text()
    project.build()
    assert len(project.list_rows()) == 4
    assert (
        project.run_python(
            "import sys; sys.argv[1:] = '2'; import train", env={"PALLAS_AOT_PYTHON": "/bin/false"}
        ).stdout
        == recorded
    )


PROGRAM_WITH_JAX_IMPORTS = """\
    import contextlib
    with contextlib.suppress(ImportError):
        import jax.numpy
    import sitecustomize; assert sitecustomize.IS_MINE
    import numpy, torch, torch_xla, torch_xla.debug.profiler as xp, torch_xla.distributed.spmd as xs
    from torch_xla.core.xla_builder import call_jax
    from torch_xla.experimental.assume_pure import assume_pure

    torch_xla.runtime.use_spmd()
    x = torch.ones(4).to("xla")
    xs.mark_sharding(x, xs.Mesh(numpy.arange(1), (1,)), (None,))
    with xp.Trace("step"), contextlib.suppress(Exception):
        call_jax(abs, (x,))
    with contextlib.suppress(Exception):
        assume_pure(torch.sin)(x)
"""


@requires_torch_xla
@pytest.mark.slow
def test_record_reports_remaining_jax_imports(project):
    project.write_default_project().write("main.py", PROGRAM_WITH_JAX_IMPORTS).write(
        "mine/sitecustomize.py", "IS_MINE = True"
    )
    report = project.run_cli("record", "--", sys.executable, "main.py", env={"PYTHONPATH": "mine"}).stderr
    assert report.partition("with no JAX installed, but still tries to import it:\n")[2].splitlines()[:-1] == [
        "  main.py:3: import",
        "  main.py:11: mark_sharding, which works without it",
        "  main.py:12: the profiler, which works without it",
        "  main.py:13: torch_xla.core.xla_builder.call_jax",
        "  main.py:15: torch_xla.experimental.assume_pure.assume_pure",
    ]


def test_record_reports_each_import_of_installed_jax_in_any_process(project):
    program = "import importlib\nimportlib.import_module('jax')\n\ndef later():\n    from jax import lax\nlater()"
    command = "/bin/sh", "-c", '"$PALLAS_AOT_PYTHON" main.py; true'
    report = project.write_default_project().write("main.py", program).run_cli("record", "--", *command).stderr
    assert report.startswith("The program still imports JAX:\n  main.py:2: import\n  main.py:5: import\nNothing was")


UNTRANSLATABLE_SOURCE = """
    import jax
    def f(x): return jax.lax.approx_max_k(x, 4)[0] if len(x) > 8 else 2 * x
"""


@pytest.mark.parametrize("extra", ["", make_slow_case("cpu: skip")], ids=["default", "cpu-skip"])
def test_record_on_meta_tensors_does_not_build_cpu_target(project, extra):
    program = """
        import torch, pallas_aot
        kernels = pallas_aot.load("payloads")
        kernel = kernels["k"]
        assert (kernels.get("k") is kernel) == ("k" in kernels)
        x = torch.empty(16, 4096, device="meta", requires_grad=True)
        kernel.preload()(x).sum().backward()
        assert (kernel(x.detach()).shape, x.grad.shape) == ((16, 4), (16, 4096))
    """
    project.write_default_project(targets=format_tpu_target("v6e"), extra=f"grad: x, {extra}").write(
        "kernel.py", UNTRANSLATABLE_SOURCE
    )

    stderr = project.write("main.py", program).run_cli("record", "--", sys.executable, "main.py").stderr

    assert "x: f32[16, 4096]" in (project.path / "kernels.recorded.yaml").read_text()
    assert "built k for cpu" not in stderr


@pytest.mark.slow
def test_record_uses_tuned_config_for_cpu_call_after_call_on_meta_tensors(project):
    source = """
        import jax
        from jax.experimental import pallas as pl

        def f(x, copy_count):
            def double(x_ref, out_ref):
                out_ref[...] = 2 * x_ref[...]

            # The shape of the residual depends on the tuned parameter.
            function = jax.custom_vjp(pl.pallas_call(double, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype)))
            function.defvjp(lambda x: (function(x), x[None].repeat(copy_count, 0)), lambda saved, _: (saved.sum(0),))
            return function(x)
    """
    program = f"""
        import torch, pallas_aot
        kernel = pallas_aot.load("payloads")["k"]
        for x in [torch.ones(8, 128, device=device, requires_grad=True) for device in ("meta", "{DEVICE}")]:
            output = kernel(x)
            (saved,) = output.grad_fn.saved_tensors
            assert saved.shape == (3, 8, 128), saved.shape
            output.sum().backward()
        assert (output.cpu()[0, 0].item(), x.grad.cpu()[0, 0].item()) == (2, 3)
    """
    project.write_default_project(extra="grad: x, tune: {copy_count: [2, 3]}").write("kernel.py", source).write(
        "main.py", program
    )
    project.write("kernels.tuned.yaml", 'cpu: {k: {signature: {args: {x: "f32[8, 128]"}}, choice: {copy_count: 3}}}')
    project.run_cli("record", "--", sys.executable, "main.py")


@pytest.mark.slow
def test_record_reports_load_with_on_miss_build_as_jax_import(project):
    library = """
        import pallas_aot
        def load_kernels():
            return pallas_aot.load("library-payloads", on_miss="build")
    """
    program = """\
        import pallas_aot, library
        library.load_kernels()
        pallas_aot.load("payloads", on_miss="build")
        pallas_aot.load("payloads")
    """
    project.write_default_project().write("site-packages/library.py", library).write("main.py", program)

    stderr = project.run_cli("record", "--", sys.executable, "main.py", env={"PYTHONPATH": "site-packages"}).stderr

    assert stderr.partition("The program still imports JAX:\n")[2].splitlines()[:-1] == [
        '  main.py:2: pallas_aot.load(on_miss="build") in library.load_kernels',
        '  main.py:3: pallas_aot.load(on_miss="build")',
    ]


@pytest.mark.slow
def test_recorded_string_with_lone_surrogate_builds_and_loads(project):
    program = f"""
        import torch, pallas_aot
        output = pallas_aot.load("payloads")["k"](torch.zeros(8, 128, device="{DEVICE}"), "a" + chr(0xDC80))
        assert output.cpu()[0, 0].item() == 0xDC80
    """
    project.write_default_project().write("kernel.py", "def f(x, name='a'): return x + ord(name[-1])").write(
        "main.py", program
    )
    project.run_cli("record", "--", sys.executable, "main.py")
    project.build()
    project.build("--locked")
    assert 'name="a\\udc80"' in project.run_cli("list").stdout
    project.run_python("import main")


# Single characters, and text that resembles an escape.
text_fragments = st.characters() | st.sampled_from(["\udc80", "\ud800", "\\udc80", "\\", '"', "$", "\x85", "\ufeff"])
any_text = st.lists(text_fragments, max_size=4).map("".join)


@settings(max_examples=60)
@given(st.dictionaries(any_text, any_text | st.lists(any_text, max_size=2), max_size=2), any_text)
def test_recorded_file_round_trips_any_text(tmp_path_factory, static, dict_key):
    path = tmp_path_factory.getbasetemp() / "round-trip.recorded.yaml"
    kernels = {"k": RecordedKernel({}, (Signature({"tensors": {dict_key: "f32[8]"}}, static),))}
    path.write_text(format_recorded_kernels(kernels), encoding="utf-8")
    assert read_recorded_kernels(path) == kernels


@pytest.mark.parametrize(
    "manifest",
    ['registry: "\\udc80"', 'kernels: {"\\udc80": {}}', 'x-a: {static: ["\\udc80", "\\UFFFFFFFF"]}'],
    ids=["path", "kernel-name", "out-of-range"],
)
def test_manifest_rejects_invalid_code_point_outside_signatures(project, manifest):
    with pytest.raises(pallas_aot.ManifestError, match=r"kernels\.yaml:1:\d+: .*(surrogate|Unicode)"):
        read_manifest(project.write("kernels.yaml", manifest).path / "kernels.yaml")
