"""The code that a generated entry module runs in a worker, in place of a plain import of the kernel's function."""

import importlib
import inspect
import json
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import jax

import pallas_aot
from pallas_aot.compiler.worker.frontend.importer import UserFunction, import_function
from pallas_aot.stock.metadata import get_stock_defaults

_JAX_DIRECTORY = Path(jax.__file__).parent
_PALLAS_PREFIX = f"{_JAX_DIRECTORY}/_src/pallas/"
_PALLAS_AOT_DIRECTORY = Path(pallas_aot.__file__).parent
# The files of JAX and pallas-aot are not kernel sources, except in these directories.
_KERNEL_DIRECTORIES = _JAX_DIRECTORY / "experimental/pallas/ops", _PALLAS_AOT_DIRECTORY / "stock"


def _enter_directory(manifest_directory: str) -> None:
    """Resolve modules and paths as for the user's manifest, which is not the manifest that is being built."""
    os.chdir(manifest_directory)
    sys.path.insert(0, manifest_directory)


def import_mutant(manifest_directory: str, function: str, source_path: str, mutant_path: str) -> UserFunction:
    """Import `function`, with the code of the file `mutant_path` in place of that of `source_path`."""
    _enter_directory(manifest_directory)
    get_original_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if os.path.realpath(loader.path) != source_path:
            return get_original_code(loader, name)
        return compile(Path(mutant_path).read_bytes(), mutant_path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]
    for module in list(sys.modules.values()):  # A worker has already imported some of JAX's kernels.
        if inspect.ismodule(module) and vars(module).get("__file__") == source_path:
            importlib.reload(module)
    return import_function(function)


def _is_kernel_source(path: Path) -> bool:
    if path == Path(__file__) or not path.is_file():
        return False
    is_library_file = path.is_relative_to(_JAX_DIRECTORY) or path.is_relative_to(_PALLAS_AOT_DIRECTORY)
    if is_library_file and not any(map(path.is_relative_to, _KERNEL_DIRECTORIES)):
        return False
    return b"pallas" in path.read_bytes()


class _LineRecorder:
    """A `sys.settrace` function that logs each executed line of a kernel source, as `[role, path, line number]`.

    The role is "check" below one of `check_codes`, "kernel" below Pallas, and otherwise "wrapper".
    """

    def __init__(self, log_path: str, check_codes: set[CodeType]) -> None:
        self._log_path = log_path
        self._check_codes = check_codes
        self._is_kernel_source: dict[str, bool] = {}
        self._records: set[tuple[str, str, int]] = set()

    def trace_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Return the line tracer for `frame`, or None if its code is not in a kernel source."""
        path = frame.f_code.co_filename
        if path not in self._is_kernel_source:
            self._is_kernel_source[path] = _is_kernel_source(Path(path))
        if not self._is_kernel_source[path]:
            return None
        role = self._get_role(frame)

        def trace_line(frame: FrameType, event: str, argument: object) -> Any:
            if event == "line" and (role, path, frame.f_lineno) not in self._records:
                self._records.add((role, path, frame.f_lineno))
                with open(self._log_path, "a") as log:  # A worker's forks exit without flushing files.
                    print(json.dumps([role, os.path.realpath(path), frame.f_lineno]), file=log)
            return trace_line

        return trace_line

    def _get_role(self, frame: FrameType | None) -> str:
        role = "wrapper"
        while frame:
            if frame.f_code in self._check_codes:
                return "check"
            if frame.f_code.co_filename.startswith(_PALLAS_PREFIX):
                role = "kernel"
            frame = frame.f_back
        return role


def import_and_record_lines(manifest_directory: str, function: str, checks: list[str], log_path: str) -> UserFunction:
    """Import `function`, and log the lines that this process runs. `checks` names its reference and its sample."""
    _enter_directory(manifest_directory)
    kernel = import_function(function)
    check_functions = list(map(import_function, checks))
    if defaults := get_stock_defaults(kernel):
        check_functions += [defaults.reference, defaults.sample]
    check_codes = {inspect.unwrap(getattr(check, "func", check)).__code__ for check in check_functions}
    sys.settrace(_LineRecorder(log_path, check_codes).trace_call)
    return kernel
