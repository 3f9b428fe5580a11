"""Tests that bytecode that a build writes for an installed package is never a dependency."""

import pytest
from support import make_add_kernel_source, make_slow_case

PREAMBLE = """
import compileall, glob, importlib.util, os, pathlib
import library
ROOT = library.__path__[0]
N = {expression}
import library.sibling, library.subpackage.module
"""


@pytest.mark.parametrize(
    "expression",
    [
        "sum(len(directories + files) for _, directories, files in os.walk(ROOT))",
        make_slow_case("sum(len(path.read_bytes()) for path in pathlib.Path(ROOT).rglob('*') if path.is_file())"),
        make_slow_case("len(os.listdir(ROOT + '/subpackage')) + len(glob.glob(ROOT + '/**', recursive=True))"),
        make_slow_case("1 + 0 * os.path.exists(importlib.util.cache_from_source(ROOT + '/subpackage/module.py'))"),
        make_slow_case("1 + 0 * os.path.getmtime(ROOT + '/subpackage') + 0 * os.stat(ROOT + '/subpackage').st_nlink"),
        make_slow_case("len(os.listdir(ROOT + '/subpackage')) * compileall.compile_dir(ROOT, quiet=1)"),
    ],
)
def test_first_build_succeeds_when_kernel_inspects_package_before_import(project, expression):
    for name in "__init__", "sibling", "subpackage/__init__", "subpackage/module":
        project.write(f"site-packages/library/{name}.py", "# A module.")
    project.write_default_project().write(
        "kernel.py", make_add_kernel_source("N", PREAMBLE.format(expression=expression))
    )
    env = {"PYTHONPATH": str(project.path / "site-packages")}

    project.build(env=env)

    assert (project.path / "site-packages/library/subpackage/__pycache__").is_dir()
    assert "0 traced" in project.build(env=env).stdout
    assert "matches the lock" in project.build("--locked", env=env).stdout
