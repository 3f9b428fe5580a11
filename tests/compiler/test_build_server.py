"""Tests of the build server, which serves `load(..., on_miss="build")`."""

import gc
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from support import (
    CALL_SCRIPT_TEMPLATE,
    COMPILE_BACKEND,
    DEVICE,
    JAX_VERSION,
    NEWEST_JAX,
    OLDEST_JAX,
    Project,
    get_builder_python,
    make_add_kernel_source,
    make_manifest,
    make_slow_case,
    requires_torch_xla,
    skip_without_backend,
)

skip_without_backend()

import torch
from support.models import mark_dynamic

import pallas_aot

EXIT_TIMEOUT_SECONDS = 20
POLL_INTERVAL_SECONDS = 0.05


def load_with_build_on_miss(project, **options):
    return pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml", **options)


def kill_build_server(kernels):
    process = kernels._build_client._server._process
    process.kill()
    process.wait()


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    """A built project whose kernel `k` adds 1 to a tensor of 8 rows. Tests must not modify it."""
    project = Project(tmp_path_factory.mktemp("built")).write_default_project()
    project.build()
    return project


def make_undeclared_input():
    """Return a tensor of 24 rows. Call this after `pallas_aot.load`, which imports the device's framework."""
    return torch.zeros(24, 128, device=DEVICE)


def test_miss_without_build_on_miss_raises_undeclared_call_error(built_project):
    with pytest.raises(pallas_aot.UndeclaredCallError):
        pallas_aot.load(built_project.registry)["k"](make_undeclared_input())


def test_miss_with_interpreter_without_jax_raises_missing_dependency_error(built_project):
    with pytest.raises(pallas_aot.MissingDependencyError, match="cannot import JAX"):
        load_with_build_on_miss(built_project, python=sys.executable)["k"](make_undeclared_input())


def test_miss_is_built_by_requested_interpreter_without_changing_registry(built_project, monkeypatch):
    original_files = built_project.read_files()
    monkeypatch.delenv("PALLAS_AOT_PYTHON")
    kernel = load_with_build_on_miss(built_project, python=get_builder_python(JAX_VERSION))["k"]
    undeclared_input = make_undeclared_input()
    assert not kernel.supports(undeclared_input)
    assert kernel(undeclared_input)[0, 0].item() == 1
    assert kernel.supports(undeclared_input)
    assert built_project.read_files() == original_files


def test_load_with_lock_and_build_on_miss_raises_usage_error(built_project):
    with pytest.raises(pallas_aot.UsageError, match="pinned to a lock"):
        load_with_build_on_miss(built_project, lock=built_project.lock)


def test_miss_with_failing_kernel_raises_build_error_with_source_line(built_project, tmp_path):
    project = Project(shutil.copytree(built_project.path, tmp_path / "copy"))
    project.write("kernel.py", make_add_kernel_source("undefined"))
    with pytest.raises(pallas_aot.BuildError, match=r"(?s)kernel\.py:\d+.*NameError"):
        load_with_build_on_miss(project)["k"](make_undeclared_input())


def test_load_with_build_on_miss_uses_current_sources(project):
    signatures = '{matrix: {size: [1, 3]}, args: {x: "f32[size]"}}'
    project.write_default_project(signatures=signatures).write("kernel.py", "def f(x, n=1): return x + n").build()
    kernel = load_with_build_on_miss(project.write("kernel.py", "def f(x, n=5): return x + n"))["k"]
    one, two, three, four = (torch.zeros(size, device=DEVICE) for size in range(1, 5))
    assert [kernel.supports(x) for x in (one, two)] == [True, False]
    assert [kernel(one).tolist(), kernel(two, n=1).tolist()] == [[5], [1, 1]]
    kernel.preload()

    # One `load` call never mixes two versions of the sources.
    project.write("kernel.py", "def f(x, n=7): return x + n")
    assert kernel(three, n=5).tolist() == [5] * 3
    with pytest.raises(pallas_aot.BuildError, match=r"kernel\.py changed since this load"):
        kernel(four, n=5)
    kernel = load_with_build_on_miss(project)["k"]
    project.write("kernels.yaml", make_manifest(extra="precision: high"))
    with pytest.raises(pallas_aot.BuildError, match=r"kernels\.yaml changed since this load"):
        kernel(four)


LOGGING_KERNEL_SOURCE = """
    import os, jax

    def log_trace(program):
        with open("traces.log", "a") as log:
            print(program, os.getpid(), file=log)

    @jax.custom_vjp
    def f(x):
        log_trace("call")
        return 2 * x

    f.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (log_trace("gradient") or 2 * cotangent,))

    def reference(x):
        log_trace("reference")
        return 2 * x
"""


class LoggedTrace(NamedTuple):
    program: str
    pid: str


def take_logged_traces(project):
    """Return the traces logged since the previous call, each with its process id."""
    lines = (project.path / "traces.log").read_text().splitlines()
    (project.path / "traces.log").unlink()
    return [LoggedTrace(*line.split()) for line in lines]


def is_running(pid):
    return subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout[:1] not in (b"", b"Z")


def wait_for_exit(pid):
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while is_running(pid):
        assert time.monotonic() < deadline, f"The worker {pid} is still running after {EXIT_TIMEOUT_SECONDS} s."
        time.sleep(POLL_INTERVAL_SECONDS)


def test_single_worker_serves_every_miss_and_traces_only_needed_programs(project):
    kernel = load_with_build_on_miss(
        project.write_default_project(extra="grad: x, reference: 'kernel:reference'").write(
            "kernel.py", LOGGING_KERNEL_SOURCE
        )
    )["k"]
    assert [kernel(torch.ones(size, device=DEVICE)).sum().item() for size in (1, 2)] == [2, 4]
    first, second = take_logged_traces(project)
    assert first.program == "call"
    assert second == first
    # With gradients, each size traces only its gradient programs: size 2 has its call program, and size 3 needs none.
    for size in 2, 3:
        x = torch.ones(size, device=DEVICE, requires_grad=True)
        kernel(x).sum().backward()
        assert x.grad.tolist() == [2] * size
        assert take_logged_traces(project) == [("gradient", first.pid)]
    assert kernel(torch.ones(3, device=DEVICE)).tolist() == [2] * 3
    assert take_logged_traces(project) == [first]
    # `pallas-aot build` traces again, because the entries that were built on a miss lack the reference.
    project.write("kernels.yaml", (project.path / "kernels.yaml").read_text().replace("8, 128", "3"))
    project.build()
    assert "reference" in dict(take_logged_traces(project))
    del kernel
    gc.collect()
    wait_for_exit(first.pid)


def test_forward_program_is_not_used_for_call_without_gradient(project):
    source = """
        import jax
        f = jax.custom_vjp(lambda x: 2 * x)
        f.defvjp(lambda x: (3 * x, x * x), lambda saved, cotangent: (saved * cotangent,))
    """
    kernel = load_with_build_on_miss(project.write_default_project(extra="grad: x").write("kernel.py", source))[
        "k"
    ].preload()
    for size in 1, 2:
        x = torch.ones(size, device=DEVICE, requires_grad=True)
        assert [kernel(x).tolist(), kernel(x.detach()).tolist()] == [[3] * size, [2] * size]


def test_forward_rule_outputs_must_match_function_outputs(project):
    source = """
        import jax
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x.astype("bfloat16"), None), lambda _, cotangent: (cotangent.astype("float32"),))
    """
    kernel = load_with_build_on_miss(project.write_default_project(extra="grad: x").write("kernel.py", source))["k"]
    with pytest.raises(pallas_aot.BuildError, match="its forward rule return different"):
        kernel(torch.ones(1, device=DEVICE, requires_grad=True))
    assert "returns f32[8, 128], but its forward rule returns bf16[8, 128]" in project.build(status=1).stderr


def test_crashed_build_server_is_restarted_with_source_snapshot(project):
    kernels = load_with_build_on_miss(project.write_default_project().write("kernel.py", "def f(x): return x + 1"))

    def call_after_crash(size):
        kill_build_server(kernels)
        return kernels["k"](torch.zeros(size, device=DEVICE)).tolist()

    assert [call_after_crash(1), call_after_crash(2)] == [[1], [1, 1]]
    project.write("kernel.py", "def f(x): return x + 2")
    with pytest.raises(pallas_aot.BuildError, match=r"kernel\.py changed since this load"):
        call_after_crash(3)


@pytest.mark.slow
def test_fork_gets_own_build_server_and_workers_exit_when_program_is_killed(project):
    program = f"""
        import os, torch, pallas_aot
        kernel = pallas_aot.load(on_miss="build", target="cpu")["k"]
        kernel.payloads(torch.ones(1))
        if not os.fork():
            kernel.payloads(torch.ones(2))
            os._exit(0)
        os.wait()
        kernel.payloads(torch.ones(3))
        os.kill(os.getpid(), {signal.SIGKILL:d})
    """
    project.write_default_project().write("kernel.py", LOGGING_KERNEL_SOURCE).run_python(
        program, status=-signal.SIGKILL
    )
    first, forked, last = (pid for _, pid in take_logged_traces(project))
    assert first == last != forked
    wait_for_exit(first)
    wait_for_exit(forked)


@pytest.mark.slow
def test_concurrent_misses_in_several_processes_build_once(project):
    project.write_default_project()
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(project.run_python, [CALL_SCRIPT_TEMPLATE.format(", on_miss='build'", [40])] * 3))
    assert sum(result.stderr.count("pallas-aot: built k for cpu") for result in runs) == 1


def test_dynamic_size_is_built_on_miss_after_torch_compile(project):
    kernel = load_with_build_on_miss(project.write_default_project())["k"]
    function = torch.compile(lambda x: kernel(x) + x, backend=COMPILE_BACKEND, fullgraph=True)
    for rows in 24, 48:
        x = torch.ones(rows, 128, device=DEVICE)
        mark_dynamic(x, 0)
        assert function(x).sum().item() == 3 * rows * 128


@pytest.mark.parametrize(
    "result", ["x[: len(x) // 3]", "x.astype('bfloat16') if len(x) > 24 else x"], ids=["shape", "dtype"]
)
@requires_torch_xla
def test_size_built_after_torch_compile_must_match_graph_output_shape(project, result):
    """A graph compiled with one known size cannot infer how the output shape depends on that size."""
    torch._dynamo.reset()
    kernel = load_with_build_on_miss(project.write_default_project().write("kernel.py", f"def f(x): return {result}"))[
        "k"
    ]

    @torch.compile(backend=COMPILE_BACKEND, fullgraph=True)
    def mean(x):
        output = kernel(x)
        return output.sum(0) / output.shape[0]

    first, second = (torch.ones(rows, 128, device=DEVICE) for rows in (24, 48))
    torch._dynamo.mark_dynamic(first, 0)
    assert mean(first)[0].item() == 1
    with pytest.raises(
        pallas_aot.UndeclaredCallError, match=r"(?s)compiled before this size was built.*f32\[48, 128\]"
    ):
        mean(second)


@pytest.mark.slow
def test_miss_raises_build_error_after_builder_requirements_change(project):
    def write_manifest(six_version):
        return project.write("kernels.yaml", f"builder: [jax=={JAX_VERSION}, six=={six_version}]\n{make_manifest()}")

    project.write("kernel.py", "import six\ndef f(x): return x + int(six.__version__.split('.')[1])")
    kernel = load_with_build_on_miss(write_manifest("1.16.0"))["k"]
    assert kernel(torch.zeros(1, device=DEVICE)).tolist() == [16]

    write_manifest("1.17.0")

    with pytest.raises(pallas_aot.BuildError, match="builder changed since this load"):
        kernel(torch.zeros(2, device=DEVICE))
    assert load_with_build_on_miss(project)["k"](torch.zeros(2, device=DEVICE)).tolist() == [17, 17]


@pytest.mark.parametrize("setting", ["env", make_slow_case("interpreter")])
def test_load_rejects_second_kernel_after_builder_setting_changes(project, monkeypatch, setting):
    manifest = make_manifest() + "  other: {function: 'kernel:f'}\n"
    kernels = load_with_build_on_miss(project.write_default_project().write("kernels.yaml", manifest))
    kernels["k"]

    if setting == "env":
        project.write("kernels.yaml", "env: {AMOUNT: 2}\n" + manifest)
    else:  # A restarted build server reads the variable again, as does the server of a forked process.
        monkeypatch.setenv(
            "PALLAS_AOT_PYTHON", get_builder_python(OLDEST_JAX if JAX_VERSION != OLDEST_JAX else NEWEST_JAX)
        )
        kill_build_server(kernels)

    with pytest.raises(pallas_aot.BuildError, match="changed since this load"):
        kernels["other"]


# A trace of 1 element writes its process id to the file `tracing`, and then blocks until the file `resume` exists.
BLOCKING_KERNEL_SOURCE = """
    import subprocess

    def f(x):
        if len(x) == 1:
            subprocess.run("echo $PPID > pid; mv pid tracing; until [ -e resume ]; do sleep 0.05; done", shell=True)
        return x + 1
"""
MISS_IN_THREAD_SCRIPT = """
    import faulthandler, os, pathlib, threading, time, torch, pallas_aot
    kernel = pallas_aot.load(on_miss="build", target="cpu")["k"]
    thread = threading.Thread(target=kernel.payloads, args=[torch.ones(1)], daemon=True)
    thread.start()
    while not os.path.exists("tracing"):
        time.sleep(0.05)
"""


def test_fork_during_miss_in_another_thread_can_build(project):
    epilogue = """
    if not os.fork():
        faulthandler.dump_traceback_later(60, exit=True)
        kernel.payloads(torch.ones(2))
        os._exit(0)
    pathlib.Path("resume").touch()
    thread.join()
    assert os.wait()[1] == 0
    assert kernel.supports(torch.ones(1))
    """
    project.write_default_project().write("kernel.py", BLOCKING_KERNEL_SOURCE).run_python(
        MISS_IN_THREAD_SCRIPT + epilogue
    )


@pytest.mark.slow
def test_exit_does_not_wait_for_trace_of_daemon_thread(project):
    epilogue = "    faulthandler.dump_traceback_later(60, exit=True)"

    stderr = (
        project.write_default_project()
        .write("kernel.py", BLOCKING_KERNEL_SOURCE)
        .run_python(MISS_IN_THREAD_SCRIPT + epilogue)
        .stderr
    )

    assert "Traceback" not in stderr
    assert "Fatal" not in stderr
    wait_for_exit((project.path / "tracing").read_text().strip())


@pytest.mark.slow
def test_trace_stops_when_program_exits_while_its_forked_child_lives(project):
    epilogue = """
    if not os.fork():
        while not os.path.exists("resume"):
            time.sleep(0.05)
    os._exit(0)
    """
    project.write_default_project().write("kernel.py", BLOCKING_KERNEL_SOURCE).write(
        "main.py", MISS_IN_THREAD_SCRIPT + epilogue
    )
    try:
        subprocess.run([sys.executable, "main.py"], cwd=project.path, check=True)
        wait_for_exit((project.path / "tracing").read_text().strip())
    finally:
        project.write("resume", "")
