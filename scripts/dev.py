"""The project's development commands, which need only Python and pip. Each installs its environments in .venvs/.

example                 build the root example
test [ARGS]             run the quick tests; ARGS go to pytest
slow [ARGS]             run the other tests: the longer matrices and end-to-end runs
torch-tpu [ARGS]        run the tests of calls, training and stock kernels in torch_tpu, on XLA's CPU plugin
models [ARGS]           compare pretrained models, which it downloads, and long matrices with eager Transformers
lint                    run ruff on all code and mypy on the source
docs                    regenerate the generated parts of docs/reference/
pin                     check the root example against its lockfile
stacks [NAME...]        run the relevant tests on the other supported versions
mutations [ARGS]        inject faults into kernels, and count how many `verify --run` finds
bench [ARGS]            run the benchmarks
bench-torch-tpu [ARGS]  run the benchmarks for torch_tpu
"""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
VENVS = ROOT / ".venvs"
IS_LINUX_X86 = (sys.platform, platform.machine()) == ("linux", "x86_64")
NEWEST_PYTHON = "3.15"
# The interpreters for torch_xla and the oldest JAX: the running Python if they support it. torch_xla has no build after
# Python 3.13, and jaxlib 0.7.1 none after 3.14.
TORCH_XLA_PYTHON = "3.13" if sys.version_info >= (3, 14) and IS_LINUX_X86 else sys.executable
OLDEST_JAX_PYTHON = sys.executable if (3, 11) <= sys.version_info < (3, 15) else ">=3.11,<3.15"
TORCH_XLA_REQUIREMENTS = {"2.8": ["torch==2.8.0", "torch_xla==2.8.1"], "2.9": ["torch==2.9.0", "torch_xla==2.9.0"]}


class Stack(NamedTuple):
    """A combination of versions, and the tests that depend on them.

    Attributes:
        python: The Python version that runs the tests.
        torch_xla: The torch_xla version, or None for an environment without torch.
        jax: The builder's JAX version.
        test_paths: Files and directories, relative to tests/.
    """

    python: str
    torch_xla: str | None
    jax: str
    test_paths: Sequence[str]


CORE_TESTS = ["payloads", "ipc", "registry", "compiler", "runtime", "cli"]
JAX_VERSION_TESTS = [
    "compiler/test_jax_versions.py",
    "compiler/test_trace_order.py",
    "compiler/worker/test_context_pool.py",
    "compiler/worker/test_lowering_fixes.py",
]
STACKS = {
    "torch_xla-2.8": Stack("3.13", "2.8", "0.7.1", ["runtime"]),
    "newest-jax": Stack("3.13", "2.9", "0.12.2", ["runtime", "stock/test_stock.py", "compiler/cache"]),
    "every-jax": Stack("3.13", "2.9", "0.7.1", JAX_VERSION_TESTS),
    "differential": Stack("3.13", None, "0.7.1", ["compiler/differential"]),
    "oldest-libraries": Stack("3.11", "2.9", "0.7.1", ["payloads", "registry", "compiler/manifest", "cli"]),
    "python-3.10": Stack("3.10", "2.9", "0.7.1", CORE_TESTS),
    "python-3.11": Stack("3.11", "2.9", "0.7.1", CORE_TESTS),
    "python-3.12": Stack("3.12", "2.9", "0.7.1", CORE_TESTS),
    "python-3.15": Stack(NEWEST_PYTHON, None, "0.7.1", CORE_TESTS),
}

# `dev.py torch-tpu` runs the quick tests of TORCH_TPU_TESTS. `dev.py stacks torch-tpu` runs all tests of
# TORCH_TPU_TESTS and LONG_TORCH_TPU_TESTS.
TORCH_TPU_TESTS = [
    "runtime/test_calls.py",
    "runtime/test_dropped_loads.py",
    "runtime/device",
    "runtime/dispatch/test_guards.py",
    "runtime/transforms",
    "runtime/backends/test_torch_tpu.py",
    "runtime/backends/test_dtensors.py",
    "runtime/adapters/test_attention.py",
    "runtime/adapters/test_transformers.py",
    "runtime/torch_ops",
    "stock/test_stock.py",
    "compiler/test_build_server.py",
    "compiler/tune/test_tune.py",
    "compiler/verify/test_references.py",
    "cli/test_doctor.py",
]
LONG_TORCH_TPU_TESTS = ["runtime/dispatch/test_arguments.py", "compiler/record"]
MODEL_TESTS = ["runtime/adapters/pretrained.py", "runtime/adapters/long_models.py"]


def run_command(*command: object, check: bool = True, cwd: Path = ROOT, **variables: str) -> int:
    """Run `command` in `cwd` with additional environment `variables`. With `check`, exit if it fails."""
    # Without bytecode caches, every import is several times slower.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | variables
    status = subprocess.run([str(argument) for argument in command], cwd=cwd, env=env).returncode
    if status and check:
        sys.exit(status)
    return status


def install_environment(name: str, python: str, *requirements: str, compile_bytecode: bool = True) -> Path:
    """Install `requirements` into the environment `name`, and return its interpreter."""
    uv = VENVS / "uv" / "bin" / "uv"
    if not uv.exists():
        run_command(sys.executable, "-m", "pip", "install", "--quiet", "--target", VENVS / "uv", "uv>=0.8")
    interpreter = VENVS / name / "bin" / "python"
    if not interpreter.exists():
        # uv fails on pyenv's shim for a Python that is installed but not selected, so the real interpreters come first.
        pyenv_root = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
        path = os.pathsep.join([*map(str, sorted(pyenv_root.glob("versions/3.1?.*/bin"))), os.environ["PATH"]])
        run_command(uv, "venv", "--quiet", "--clear", "--python", python, VENVS / name, PATH=path)
    options = ["--compile-bytecode"] if compile_bytecode else []
    run_command(uv, "pip", "install", "--quiet", *options, "--python", interpreter, *requirements)
    return interpreter


def install_builder() -> Path:
    """Install the environment that builds the root example, and return its interpreter."""
    return install_environment("build", OLDEST_JAX_PYTHON, "-e", ".[build]")


def install_runtime(python: str = TORCH_XLA_PYTHON, torch_xla: str | None = "2.9", name: str = "runtime") -> Path:
    """Install a test environment, and return its interpreter. It has no JAX, to prove that the runtime needs none."""
    framework_requirements = TORCH_XLA_REQUIREMENTS[torch_xla] if torch_xla and IS_LINUX_X86 else []
    return install_environment(name, python, "-e", ".", "--group", "test", *framework_requirements)


def install_torch_tpu() -> Path:
    """Install the test environment for torch_tpu, which has neither JAX nor torch_xla, and return its interpreter."""
    # torch_tpu requires libtpu, so it is installed with --no-deps, and its other requirements are listed here.
    requirements = ["torch==2.15.0", "absl-py", "frozendict", "immutabledict", "numpy", "portpicker", "pyzmq"]
    requirements += ["tensorboard", "expecttest", "hypothesis", "pytest>=8", "pytest-xdist>=3.8", "transformers>=5,<6"]
    # Compiling all of torch and Transformers would take longer than the tests spend on the modules that they import.
    install_environment("torch-tpu", NEWEST_PYTHON, "-e", ".", *requirements, compile_bytecode=False)
    return install_environment(
        "torch-tpu", NEWEST_PYTHON, "--no-deps", "torch-tpu==0.3.0", "xla-cpu-pjrt==0.0.1", compile_bytecode=False
    )


def run_tests(
    interpreter: Path, tier: str, test_paths: Sequence[str], *pytest_args: str, check: bool = True, **variables: str
) -> int:
    """Run the `tier` ("quick", "slow" or "all") of the tests in `test_paths`, or of all tests if it is empty."""
    arguments = [tier, *(f"tests/{path}" for path in test_paths), *pytest_args]
    return run_command(interpreter, "tests/run_suites.py", *arguments, check=check, **variables)


def run_torch_tpu_tests(tier: str, test_paths: Sequence[str], *pytest_args: str, check: bool = True) -> int:
    """Run tests with torch_tpu as the framework."""
    variables = {"PALLAS_AOT_TEST_DEVICE": "tpu", "PALLAS_AOT_TEST_JAX": "0.12.1"}
    return run_tests(install_torch_tpu(), tier, test_paths, *pytest_args, check=check, **variables)


def run_stack(name: str) -> int:
    """Run the tests of one stack, and return the exit status."""
    if name == "torch-tpu":
        return run_torch_tpu_tests("all", TORCH_TPU_TESTS + LONG_TORCH_TPU_TESTS, "-q", check=False)
    stack = STACKS[name]
    interpreter = install_runtime(stack.python, stack.torch_xla, name)
    if name == "oldest-libraries":  # The tests' boto3 must be downgraded together with botocore.
        options = "--upgrade", "--resolution", "lowest-direct"
        install_environment(name, stack.python, *options, "-e", ".[s3]", "boto3>=1.35")
    variables = {"PALLAS_AOT_TEST_JAX": stack.jax, "PALLAS_AOT_TEST_STACK": name}
    return run_tests(interpreter, "all", stack.test_paths, "-q", check=False, **variables)


def run_stacks(names: list[str]) -> None:
    """Run the stacks `names`, or all of them if it is empty. Exit with status 1 if any failed."""
    statuses = {name: run_stack(name) for name in names or [*STACKS, "torch-tpu"]}
    for name, status in statuses.items():
        print(f"{name}: {'FAILED' if status else 'passed'}")
    sys.exit(any(statuses.values()))


def main() -> None:
    """Run the command that `sys.argv` names."""
    match sys.argv[1:]:
        case ["example"]:
            for command in "build", "list":
                run_command(install_builder(), "-m", "pallas_aot", command)
        case ["pin"]:
            run_command(install_builder(), "-m", "pallas_aot", "build", "--locked")
        case ["test", *args]:
            run_tests(install_runtime(), "quick", [], *args)
        case ["slow", *args]:
            run_tests(install_runtime(), "slow", [], *args)
        case ["torch-tpu", *args]:
            run_torch_tpu_tests("quick", TORCH_TPU_TESTS, *args)
        case ["models", *args]:
            run_tests(install_runtime(), "all", MODEL_TESTS, *args)
        case ["lint"]:
            python = install_environment("lint", sys.executable, "-e", ".", "--group", "lint")
            for command in ["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]:
                run_command(python, "-m", *command)
        case ["docs"]:
            run_command(install_runtime(), "scripts/generate_reference.py")
        case ["stacks", *names] if set(names) <= {*STACKS, "torch-tpu"}:
            run_stacks(names)
        case ["mutations", *args]:
            run_command(install_runtime(), ROOT / "scripts/mutations/run.py", *args, cwd=Path.cwd())
        case ["bench", *args]:
            run_command(install_runtime(), "benchmarks/run.py", *args)
        case ["bench-torch-tpu", *args]:
            run_command(install_torch_tpu(), "benchmarks/against_jax_op.py", *args)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
