"""The tables of JAX and libtpu versions are in `toolchain/`, and name only releases that `TOOLCHAINS` has."""

import ast
import re

from support import ROOT

from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES, TOOLCHAINS, parse_version

COMPILER = ROOT / "pallas_aot" / "compiler"
VERSION_LITERAL = re.compile(r"'0\.\d+\.\d+'|\(0, (?:[7-9]|1\d)(?:, \d+)?\)")
LIBTPU_LITERAL = re.compile(r"'(0\.0\.\d+)'")


def read_code(path):
    """Return the source of a module without comments, and with normalized literals."""
    return ast.unparse(ast.parse(path.read_text()))


def test_version_literals_in_worker_and_mosaic_packages_are_only_in_pattern_and_restriction_files():
    paths = [*(COMPILER / "worker").rglob("*.py"), *(COMPILER / "mosaic").rglob("*.py")]

    names = {path.name for path in paths if VERSION_LITERAL.search(read_code(path))}

    assert {name for name in names if not name.endswith("_patterns.py")} == {"restrictions.py"}


def test_libtpu_versions_in_tables_and_patterns_are_toolchain_rows():
    paths = [*(COMPILER / "toolchain").glob("*.py"), *(COMPILER / "mosaic" / "downgrade").glob("*.py")]

    versions = {version for path in paths for version in LIBTPU_LITERAL.findall(read_code(path))}

    assert versions == {toolchain.libtpu for toolchain in TOOLCHAINS}


def test_every_version_in_jax_changes_is_supported_jax_release():
    releases = {value for name, value in vars(jax_changes).items() if name.isupper()}
    assert releases <= set(map(parse_version, JAX_RELEASES))
