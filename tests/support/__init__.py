"""Test support: projects in temporary directories, and builder environments. The test process never imports JAX."""

import functools
import json
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pallas_aot
from pallas_aot.compiler.environment.uv_client import provision_environment
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES, get_python_minor_versions, get_undeclared_requirements

ROOT = Path(__file__).parents[2]
KERNELS_DIRECTORY = ROOT / "tests" / "kernels"
JAX_VERSION = os.environ.get("PALLAS_AOT_TEST_JAX", "0.7.1")
OLDEST_JAX, NEWEST_JAX = JAX_RELEASES[0], JAX_RELEASES[-1]
STACK = os.environ.get("PALLAS_AOT_TEST_STACK", "")
TESTED_JAX_RELEASES = JAX_RELEASES if STACK == "every-jax" else [OLDEST_JAX, NEWEST_JAX]
# The torch device type under test: "xla" for torch_xla, or "tpu" for torch_tpu.
DEVICE = os.environ.get("PALLAS_AOT_TEST_DEVICE", "xla")
COMPILE_BACKEND = {"xla": "openxla", "tpu": "tpu"}[DEVICE]  # The `backend` argument of torch.compile.
LIBTPU = "0.0.53" if DEVICE == "tpu" else "0.0.21"
V5E, V6E = f"v5e/libtpu-{LIBTPU}", f"v6e/libtpu-{LIBTPU}"
HISTORY_TARGETS = f'cpu, {{libtpu: "{LIBTPU}", tpu: [v5e, v6e]}}'
HAS_WHEEL = (sys.platform, platform.machine()) == ("linux", "x86_64")
HAS_WHEEL &= DEVICE == "tpu" or sys.version_info < (3, 14)

# A manifest entry whose payload depends on the chip.
RAGGED_MANIFEST_ENTRY = """
  ragged:
    function: jax.experimental.pallas.ops.tpu.ragged_paged_attention:ragged_paged_attention
    signatures:
      - args:
          q: bf16[1024, 32, 128]
          kv_pages: bf16[1024, 16, 16, 128]
          kv_lens: i32[16]
          page_indices: i32[16, 8]
          cu_q_lens: i32[17]
          num_seqs: i32[1]
"""

# The names of the kernels in the `side_effects` fixture of tests/kernels.
SIDE_EFFECT_KERNELS = "one_output", "two_outputs", "no_output", "constant_input", "in_loop"
# The error of XLA's CPU back end for a TPU graph that has passed every pass that is independent of the device.
NO_CPU_IMPLEMENTATION = "(?i)no registered implementation for .*custom call to tpu_custom_call"

requires_backend = pytest.mark.skipif(not HAS_WHEEL, reason="torch_xla has no wheel for this platform or Python")
requires_torch_xla = pytest.mark.skipif(DEVICE != "xla", reason="the test is specific to torch_xla")
requires_pinned_jax = pytest.mark.skipif(
    JAX_VERSION != "0.7.1", reason="the test needs jax 0.7.1, which torch_xla 2.9 pins"
)

# A script that calls the kernel `k`. The placeholders are extra arguments for `load`, and a list of row counts.
CALL_SCRIPT_TEMPLATE = f"""
    import sys, torch, pallas_aot
    kernels = pallas_aot.load("payloads"{{}})
    for rows in {{}}:
        assert kernels["k"](torch.zeros(rows, 128, device="{DEVICE}"))[0, 0].item() == 1
    assert "jax" not in sys.modules
"""


def make_slow_case(*values):
    """Return a `parametrize` case that runs in `scripts/dev.py slow`, and not in `scripts/dev.py test`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def skip_without_backend():
    """Skip the calling module if torch_xla has no wheel here. If it has one, a missing torch_xla fails on import."""
    if not HAS_WHEEL:
        pytest.skip("torch_xla has no wheel for this platform or Python", allow_module_level=True)


@functools.cache
def get_builder_python(jax, *more, like_ours=False):
    """Return an interpreter that has JAX version `jax` and the packages `more`, installing it if necessary.

    It is the newest Python that this JAX supports. With `like_ours`, or in a `python-*` stack, it is the supported
    Python that is nearest to the running one.
    """
    preferred_minor = (
        sys.version_info.minor if like_ours or STACK.startswith("python-") else get_python_minor_versions(jax)[-1]
    )
    minor = min(get_python_minor_versions(jax), key=lambda minor: abs(minor - preferred_minor))
    directory = ROOT / ".venvs" / "-".join([f"py{minor}", "jax", jax, *more])
    return provision_environment(
        directory, f"3.{minor}", [f"jax=={jax}", f"jaxlib=={jax}", *get_undeclared_requirements(jax), *more], print
    )


def format_tpu_target(*chips):
    """Return the manifest's target entry for `chips`, with the libtpu and framework under test."""
    framework = 'torch_tpu: "0.3", ' if DEVICE == "tpu" else ""
    return f'{{{framework}libtpu: "{LIBTPU}", tpu: [{", ".join(chips)}]}}'


def format_targets_line(targets="cpu"):
    """Return the manifest's `targets:` line.

    torch_tpu can load the cpu target only if some target names torch_tpu, so a v6e target is added for it. The cpu
    target is traced for a v6e anyway.
    """
    if DEVICE == "tpu" and targets == "cpu":
        targets = f"cpu, {format_tpu_target('v6e')}"
    return f"targets: [{targets}]\n"


def run_command(*command, status=0, env=None, **options):
    """Run `command`, assert that it exits with `status`, and return the completed process."""
    env = os.environ | (env or {})
    # Keep tests/cpu_plugin on PYTHONPATH, because torch_tpu needs it to run without a TPU.
    if DEVICE == "tpu" and env.get("PYTHONPATH"):
        env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    process = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=env,
        timeout=800,
        **options,
    )
    assert process.returncode == status, f"exit status {process.returncode}\n{process.stdout}\n{process.stderr}"
    return process


def get_added_constant(registry, **options):
    """Return the constant that the default project's kernel adds. `registry` is a registry or loaded kernels."""
    import torch

    kernels = registry if hasattr(registry, "revision") else pallas_aot.load(registry, **options)
    return kernels["k"](torch.zeros(8, 128, device=DEVICE))[0, 0].item()


def make_manifest(function="kernel:f", extra="", targets="cpu", signatures='{args: {x: "f32[8, 128]"}}'):
    """Return the text of a manifest with one kernel, `k`."""
    return (
        f"{format_targets_line(targets)}kernels:\n  k: "
        f"{{function: '{function}', signatures: [{signatures}], {extra}}}\n"
    )


def make_add_kernel_source(amount, preamble=""):
    """Return the source of a kernel `f` that adds the expression `amount` to its input."""
    return textwrap.dedent(preamble) + textwrap.dedent(f"""
        import jax
        from jax.experimental import pallas as pl

        def f(x):
            def body(x_ref, out_ref):
                out_ref[...] = x_ref[...] + {amount}
            return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        """)


class Project:
    """A directory with kernel sources, a manifest, a lockfile and a registry."""

    def __init__(self, path):
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.registry = path / "payloads"
        self.lock = path / "kernels.lock"

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return self

    def write_default_project(self, amount=1, **options):
        """Write a manifest, and the source of its kernel `k`, which adds `amount`."""
        return self.write("kernel.py", make_add_kernel_source(amount)).write("kernels.yaml", make_manifest(**options))

    def run_cli(self, *args, **options):
        """Run `pallas-aot` with `args`, and assert that it printed no traceback of its own."""
        process = run_command(sys.executable, "-m", "pallas_aot", *args, cwd=self.path, **options)
        assert "pallas_aot/" not in process.stderr or "Traceback" not in process.stderr, process.stderr
        return process

    def run_python(self, code, **options):
        """Run `code` in a new interpreter, in the project's directory."""
        return run_command(sys.executable, "-c", textwrap.dedent(code), cwd=self.path, **options)

    def build(self, *args, **options):
        """Run `pallas-aot build`, by default with one worker, because each worker takes a second to import JAX."""
        return self.run_cli("build", "--jobs", "1", *args, **options)

    def list_rows(self, *args):
        return json.loads(self.run_cli("list", "--json", *args).stdout)

    def get_digests(self):
        return {(row["kernel"], row["target"]): row["digest"] for row in self.list_rows()}

    def use_fixture(self, name, *targets):
        """Copy the sources in tests/kernels, and write the manifest `name` for `targets`."""
        for file in KERNELS_DIRECTORY.glob("*.py"):
            shutil.copy(file, self.path)
        return self.write(
            "kernels.yaml", format_targets_line(", ".join(targets)) + (KERNELS_DIRECTORY / f"{name}.yaml").read_text()
        )

    def read_files(self):
        """Return the contents of the lockfile and of every registry file, by relative path."""
        return {
            str(path.relative_to(self.path)): path.read_bytes()
            for path in [self.lock, *self.registry.rglob("*")]
            if path.is_file()
        }
