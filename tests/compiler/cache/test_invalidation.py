"""Tests that the output of a build depends on exactly one state of the source files."""

import contextlib
import os
import re
import signal
import subprocess
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from support import (
    NEWEST_JAX,
    STACK,
    Project,
    get_builder_python,
    make_manifest,
    run_command,
    skip_without_backend,
)

skip_without_backend()

import torch
import torch_xla  # noqa: F401

import pallas_aot

IMPORTS = """
import glob, os, stat, threading, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
"""


class Change(NamedTuple):
    """Kernel code that computes N, and the shell commands that make N 1 (`before`) and 2 (`after`).

    In `code`, `@` is replaced by the directory in which the commands run.
    """

    code: str
    before: str
    after: str


CREATE_VERSIONS = "mkdir v1 v2; echo 1 > v1/n; echo 2 > v2/n; "
CREATE_DATED_FILES = "echo 1 > a; echo 2 > b; touch -d 2001-01-01 b; touch -d 2002-01-01 a"
EDIT_PRESERVING_MTIME = "echo 2 > a; touch -d 2002-01-01 a"
CHANGES = {
    "resolved_link": Change(
        "N = int(Path('@/n').resolve().read_text())", CREATE_VERSIONS + "ln -s v1/n n", "ln -sf v2/n n"
    ),
    "linked_directory": Change(
        "N = int(open(os.path.realpath('@/now/n')).read())", CREATE_VERSIONS + "ln -s v1 now", "ln -sfn v2 now"
    ),
    "link_to_link": Change(
        "N = int(Path('@/n').resolve().read_text())", CREATE_VERSIONS + "ln -s v1/n m; ln -s m n", "ln -sf v2/n m"
    ),
    "linked_module": Change(
        "from linked_module.k import N",
        CREATE_VERSIONS
        + "echo \"from pathlib import Path; N = int((Path(__file__).resolve().parent / 'n').read_text())\""
        " | tee v1/k.py > v2/k.py; ln -s v1/k.py k.py",
        "ln -sf v2/k.py k.py",
    ),
    "link_target": Change("N = int(os.readlink('@/n'))", "ln -s 1 n", "ln -sf 2 n"),
    "concurrent_read": Change(
        """
        big = ThreadPoolExecutor().submit(Path('@/big').read_bytes)
        time.sleep(0.005)
        N = int(Path('@/n').read_text())
        big.result()
        """,
        "truncate -s 100M big; echo 1 > n",
        "echo 2 > n",
    ),
    "mtime": Change("N = int(open(max(['@/a', '@/b'], key=os.path.getmtime)).read())", CREATE_DATED_FILES, "touch b"),
    "mtime_of_directory_entry": Change(
        "N = int(open(max(os.scandir('@'), key=lambda entry: entry.stat().st_mtime_ns)).read())",
        CREATE_DATED_FILES,
        "touch b",
    ),
    "mtime_of_open_file": Change(
        "with open('@/b') as file: N = 1 + (os.fstat(file.fileno())[stat.ST_MTIME] > 1.1e9)",
        CREATE_DATED_FILES,
        "touch b",
    ),
    "content_with_same_size_and_mtime": Change(
        "N = int(open('@/a').read())", CREATE_DATED_FILES, EDIT_PRESERVING_MTIME
    ),
    "content_read_by_numpy": Change(
        "import numpy\nN = float(numpy.loadtxt('@/a'))", CREATE_DATED_FILES, EDIT_PRESERVING_MTIME
    ),
    "new_file": Change("N = 1 + os.path.exists('@/flag')", CREATE_DATED_FILES, "touch flag"),
    "new_glob_match": Change("N = len(glob.glob('@/*'))", "touch a", "touch b"),
    "new_module": Change(
        """
        try:
            import @.optional
            N = 2
        except ImportError:
            N = 1
        """,
        CREATE_DATED_FILES,
        "touch optional.py",
    ),
    "size": Change("N = os.stat('@/n').st_size", "printf x > n", "printf xx > n"),
    "mode": Change("N = 1 + os.access('@/a', os.X_OK)", CREATE_DATED_FILES, "chmod +x a"),
    "type_of_directory_entry": Change("N = 1 + len(next(os.walk('@'))[1])", CREATE_DATED_FILES, "rm a; mkdir a"),
    "relative_to_descriptor": Change(
        """
        directory_fd = os.open('@', os.O_RDONLY)
        N = int(os.read(os.open('n', os.O_RDONLY, dir_fd=directory_fd), 9))
        """,
        "echo 1 > n",
        "echo 2 > n",
    ),
    "read_by_spawned_process": Change(
        """
        from multiprocessing.util import spawnv_passfds
        N = os.waitstatus_to_exitcode(os.waitpid(spawnv_passfds(b'/bin/sh', ['sh', '@/script'], []), 0)[1])
        """,
        "echo exit 1 > script",
        "echo exit 2 > script",
    ),
    "read_by_subprocess": Change(
        "import subprocess\nN = subprocess.run(['/bin/sh', '@/script']).returncode",
        "echo exit 1 > script",
        "echo exit 2 > script",
    ),
    "access_time": Change(
        "N = 1 + (os.stat('@/a').st_atime > time.mktime((2003, 1, 1, 0, 0, 0, 0, 0, 0)))",
        CREATE_DATED_FILES,
        "touch -a a",
    ),
}
UNTRACKED_KERNELS = {"relative_to_descriptor", "read_by_spawned_process", "read_by_subprocess", "access_time"}
TWO_SIGNATURES = '{matrix: {n: [1, 2]}, args: {x: "f32[n]"}}'


def format_manifest(functions, extra="", signatures='{args: {x: "f32[1]"}}'):
    entries = [
        f"  {name}: {{function: '{function_path}', signatures: {signatures}, {extra}}}"
        for name, function_path in functions.items()
    ]
    return "\n".join(["targets: cpu", "kernels:", *entries])


def get_added_constants(project, size=1):
    """Return the constant that each built kernel adds to its input."""
    kernels = pallas_aot.load(project.registry)
    return {name: kernel(torch.zeros(size, device="xla"))[0].item() for name, kernel in kernels.items()}


def get_trace_count(build_process):
    return int(re.search(r"(\d+) traced,", build_process.stdout)[1])


class BuildResults(NamedTuple):
    """The constants that the kernels add before and after the changes, and a build that ran in between."""

    before: dict
    unchanged: subprocess.CompletedProcess
    after: dict


@pytest.fixture(scope="module")
def build_results(tmp_path_factory):
    """Build a project with one kernel per change twice, apply the changes, and build it again."""
    project = Project(tmp_path_factory.mktemp("changes"))

    def run_scripts(phase):
        script = "\n".join(
            f"mkdir -p {name}; (cd {name}; {getattr(file_change, phase)})" for name, file_change in CHANGES.items()
        )
        run_command("sh", "-ec", script, cwd=project.path)

    for name, change in CHANGES.items():
        code = textwrap.dedent(change.code).replace("@", name)
        project.write(f"{name}_kernel.py", f"{IMPORTS}{code}\ndef f(x): return x + N")
    project.write("kernels.yaml", format_manifest({name: f"{name}_kernel:f" for name in CHANGES}))
    run_scripts("before")
    project.build()
    before = get_added_constants(project)
    unchanged = project.build()
    run_scripts("after")
    project.build()
    return BuildResults(before, unchanged, get_added_constants(project))


@pytest.mark.parametrize("name", CHANGES)
def test_build_after_file_system_change_uses_new_value(build_results, name):
    assert build_results.before[name] == 1
    assert build_results.after[name] == 2


def test_rebuild_retraces_only_kernels_with_untracked_dependencies(build_results):
    assert set(re.findall(r"(\w+) is traced at every build", build_results.unchanged.stdout)) == UNTRACKED_KERNELS
    assert get_trace_count(build_results.unchanged) == len(UNTRACKED_KERNELS)


@pytest.mark.skipif(STACK.startswith("python-"), reason="needs a builder on Python 3.15")
def test_lazy_import_is_tracked_and_leaks_no_state(project):
    project.write("k.py", "lazy import late\ndef f(x): late.N += 1; return x + late.N")
    project.write("kernels.yaml", format_manifest({"f": "k:f"}, signatures=TWO_SIGNATURES))
    for start in 0, 1:
        assert (
            get_trace_count(project.write("late.py", f"N = {start}").build("--python", get_builder_python(NEWEST_JAX)))
            == 2
        )
        assert get_added_constants(project, 1) == get_added_constants(project, 2) == {"f": start + 1}
    assert get_trace_count(project.build("--python", get_builder_python(NEWEST_JAX))) == 0


@pytest.mark.slow
def test_build_after_edit_of_pth_file_retraces(project):
    env = {"PYTHONPATH": str(project.path / "site")}
    project.write_default_project()
    trace_counts = [get_trace_count(project.write("site/hook.pth", text).build(env=env)) for text in "aab"]
    assert trace_counts == [1, 0, 1]


def test_unread_timestamp_does_not_invalidate_cache(project):
    code = "import importlib.metadata as m, inspect, pathlib\nm.version('jax'), pathlib.Path('.').resolve().is_dir()\n"
    project.write_default_project().write("kernel.py", code + "def f(x): return x + len(inspect.getsource(f))").build()
    os.utime(project.path / "kernel.py", (1, 1))
    assert get_trace_count(project.write("unrelated", "").build()) == 0


def test_pycache_prefix_does_not_invalidate_cache(project, tmp_path):
    project.write("kernel.py", "import jax.experimental.pallas.ops.tpu.all_gather\ndef f(x): return x")
    project.write("kernels.yaml", make_manifest())
    # Compiling all of JAX again is slow, so the new directory gets links to the bytecode that the worker imports.
    code = "import sys; print(*(getattr(m, '__cached__', None) or '' for m in list(sys.modules.values())), sep='\\n')"
    for bytecode_path in run_command(
        os.environ["PALLAS_AOT_PYTHON"], "-c", f"import jax.experimental.pallas.tpu; {code}"
    ).stdout.split():
        if os.path.exists(bytecode_path):
            link = tmp_path / "bytecode" / bytecode_path.lstrip("/").replace("/__pycache__", "")
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(bytecode_path)
    first, second = (project.build(env={"PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode")}) for _ in range(2))
    assert "every build" not in first.stdout
    assert get_trace_count(second) == 0


@pytest.mark.parametrize("file", ["k.py", "n.txt", "kernels.yaml"])
def test_edit_during_build_fails_build_and_leaves_no_stale_cache(project, file):
    source = """
        import os, signal, sys
        N = 1 * int(open("n.txt").read())
        def f(x):
            if os.environ:
                with open(os.environ["PID_PIPE"], "w") as pipe:
                    print(os.getpid(), file=pipe)
                os.kill(os.getpid(), signal.SIGSTOP)
            return x + N
        def g(x): return x + N
    """
    project.write("k.py", source).write("n.txt", "1")
    project.write("kernels.yaml", "env: [PID_PIPE] # 1\n" + format_manifest({"f": "k:f", "g": "k:g"}))
    pipe = project.path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(project.build, "--jobs", "1", env={"PID_PIPE": str(pipe)}, status=1)
        pid = int(pipe.read_text())
        project.write(file, (project.path / file).read_text().replace("1", "2", 1))
        while not build.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
            time.sleep(0.02)
    assert f"{file} changed during the build" in build.result().stderr
    assert not project.registry.exists()
    project.build()
    assert set(get_added_constants(project).values()) == {1 if file == "kernels.yaml" else 2}


def test_files_written_by_kernel_code_do_not_fail_build(project):
    temporary_file_source = """
        import os, pathlib, tempfile
        with tempfile.TemporaryDirectory() as directory:
            (path := pathlib.Path(directory, "n")).write_text("1")
            N = int(path.read_text())
        def f(x): return x + N
    """
    subprocess_source = (
        "import os\nos.path.exists('made') or os.system('echo 2 > made')\nf = lambda x: x + int(open('made').read())"
    )
    project.write("a.py", temporary_file_source).write("b.py", subprocess_source).write(
        "kernels.yaml", format_manifest({"a": "a:f", "b": "b:f"})
    )
    assert project.build().stdout.count("is traced at every build") == 2
    assert get_added_constants(project) == {"a": 1, "b": 2}


# In each of these sources, the first `draw()` after an import returns 1, and later calls return other numbers.
STATEFUL_SOURCES = {
    "generator": "rng = np.random.default_rng(0); draw = lambda: 1 + (rng.integers(100) != 85)",
    "global_generators": """
        random.seed(3), np.random.seed(3)
        first = random.Random(3).random(), np.random.RandomState(3).rand()
        draw = lambda: 1 + ((random.random(), np.random.rand()) != first)
    """,
    "iterator": "draw = itertools.count(1).__next__",
    "suspended_function": "draw = (n for n in range(1, 99)).__next__",
    "default_argument": "def draw(seen=[]): return seen.append(0) or len(seen)",
    "class_attribute": "class C: n = 0\ndef draw(): C.n += 1; return C.n",
    "array": "a = np.zeros(1)\ndef draw(): a[0] += 1; return int(a[0])",
    "large_array": "a = np.zeros(10**6)\ndef draw(): a[-1] += 1; return int(a[-1])",
    "cached_value": "box = functools.cache(list); box()\ndraw = lambda: box().append(0) or len(box())",
    "state_that_pickle_skips": """
        class C:
            n = 0
            def __getstate__(self): return {}
        c = C()
        def draw(): c.n += 1; return c.n
    """,
    "environment": "def draw(): os.environ['N'] = os.environ.get('N', '') + '.'; return len(os.environ['N'])",
    "jax_setting": """
        def draw():
            jax.config.update("jax_random_seed_offset", jax.config.jax_random_seed_offset + 1)
            return jax.config.jax_random_seed_offset
    """,
    "module_imported_late": "def draw(): import late; late.N += 1; return late.N",
    "open_file": "file = open('digits', 'rb', buffering=0); draw = lambda: int(file.read(1))",
    "thread": """
        pool, counter = ThreadPoolExecutor(1), itertools.count(1)
        pool.submit(int)
        draw = lambda: pool.submit(next, counter).result()
    """,
    "jax_at_import": """
        one, c = jax.numpy.ones(()) * 1, itertools.count(1)
        def draw():
            with jax.ensure_compile_time_eval():
                return int(jax.numpy.maximum(one, next(c)))
    """,
}


@pytest.fixture(scope="module")
def stateful_kernels(tmp_path_factory):
    """The loaded kernels of `STATEFUL_SOURCES`, and the kernel "unseeded". Each multiplies its input by `draw()`."""
    project = Project(tmp_path_factory.mktemp("states")).write("late.py", "N = 0").write("digits", "123456789")
    sources = STATEFUL_SOURCES | {"unseeded": "draw = lambda: np.random.default_rng().random() + random.random()"}
    for name, code in sources.items():
        imports = IMPORTS + "import functools, itertools, random, jax, numpy as np\n"
        project.write(f"{name}_kernel.py", f"{imports}{textwrap.dedent(code)}\ndef f(x): return x * draw()")
    functions = {name: f"{name}_kernel:f" for name in sources}
    project.write("kernels.yaml", format_manifest(functions, "grad: x", TWO_SIGNATURES))
    project.build("--jobs", "1", "--timeout", "60")
    return pallas_aot.load(project.registry)


def get_factors(kernel):
    """Return the set of factors by which the programs of each signature multiply their input."""
    multipliers = set()
    for size in 1, 2:
        x = torch.ones(size, device="xla", requires_grad=True)
        output = kernel(x)
        output.sum().backward()
        multipliers |= {kernel(x.detach())[0].item(), output[0].item(), x.grad[0].item()}
    return multipliers


@pytest.mark.parametrize("name", STATEFUL_SOURCES)
def test_trace_starts_from_freshly_imported_state(stateful_kernels, name):
    assert get_factors(stateful_kernels[name]) == {1}


def test_unseeded_generator_gives_same_values_in_every_trace(stateful_kernels):
    assert len(get_factors(stateful_kernels["unseeded"])) == 1


def test_traces_without_side_effects_share_process(project):
    source = """
        import dataclasses, enum, functools, logging, os, typing
        import jax, numpy as np
        from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, flash_attention
        import pallas_aot.stock.flash
        LOG, TABLE, SIZES = logging.getLogger(__name__), np.arange(8), BlockSizes.get_default(1, 1, 128, 128, 128)
        class Kind(enum.Enum): A = 1
        class Pair(typing.NamedTuple): a: int
        @dataclasses.dataclass(frozen=True)
        class Config: kind: Kind = Kind.A
        @functools.partial(jax.jit, static_argnames="config")
        def f(x, config=Config()):
            print("process", os.getpid())
            return x * config.kind.value
    """
    project.write("k.py", source)
    project.write("kernels.yaml", format_manifest({"f": "k:f"}, "grad: x", TWO_SIGNATURES))
    pids = re.findall(r"process (\d+)", project.build().stderr)
    assert len(pids) == 4  # Each of the two signatures has a call trace and a gradient trace.
    assert len(set(pids)) == 1
