"""A startup hook that logs each attempt to import JAX in every Python process of a recorded program.

The interpreter may have neither JAX nor pallas-aot, so this module uses only the standard library. It wraps
`__import__`, because an import hook would see only the first import of an installed JAX.
"""

# The recorded program may start an older Python, which cannot evaluate this module's annotations.
from __future__ import annotations

import builtins
import contextlib
import importlib.util
import json
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from types import FrameType, ModuleType

_STARTUP_DIRECTORY = os.path.dirname(__file__)
_LOG_DIRECTORY = os.environ.get("PALLAS_AOT_JAX_IMPORTS")
_JAX_PACKAGES = "jax", "jaxlib"
# Frames in these packages are never user code, even if they run from a source checkout.
_LIBRARY_PACKAGES = (
    "torch",
    "torch_xla",
    "pallas_aot",
    *_JAX_PACKAGES,
)
_INSTALL_DIRECTORIES = tuple(
    os.path.join(path, "") for path in (sysconfig.get_path("stdlib"), site.getusersitepackages())
)
_original_import = builtins.__import__
_logged_entries: set[str] = set()


def _import_with_tracking(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    if not level and name.partition(".")[0] in _JAX_PACKAGES:
        importer = _get_module_name(caller := sys._getframe(1))
        # `importlib.import_module` bypasses `__import__`, so detect it by the imports in `jax/__init__.py`.
        if importer == "jax" or importer.partition(".")[0] not in _JAX_PACKAGES:
            _log_import(caller, is_installed="jax" in sys.modules or bool(importlib.util.find_spec("jax")))
    return _original_import(name, globals, locals, fromlist or (), level)


def _get_module_name(frame: FrameType) -> str:
    # The code that torch generates for a graph has no `__name__` global, so attribute it to torch.
    return str(frame.f_globals.get("__name__", "torch"))


def _is_user_frame(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_installed = (
        file.startswith((*_INSTALL_DIRECTORIES, _STARTUP_DIRECTORY, "<frozen"))
        or "site-packages" in file
        or "dist-packages" in file
    )
    return not is_installed and _get_module_name(frame).partition(".")[0] not in _LIBRARY_PACKAGES


def log_build_on_miss() -> None:
    """Log the calling `pallas_aot.load(on_miss="build")` as an import of JAX.

    Its builder imports JAX in child processes, where import tracking is disabled.
    """
    _log_import(sys._getframe(1), is_installed=True)


def _log_import(caller: FrameType, *, is_installed: bool) -> None:
    """Log the user's file and line, the functions from there to the import, and whether JAX is installed."""
    user_file = ""
    user_line = 0
    functions: list[str] = []
    for frame, line in traceback.walk_stack(caller):
        module = _get_module_name(frame)
        function = frame.f_code.co_name
        if _is_user_frame(frame):
            user_file = frame.f_code.co_filename
            user_line = line
            break
        is_internal = module.partition(".")[0] in (*_JAX_PACKAGES, "sitecustomize", *sys.stdlib_module_names)
        if not is_internal and not module.endswith(".jax_workarounds"):
            functions.insert(0, module if function == "<module>" else f"{module}.{function}")
    functions = [name for name in functions if name.startswith("torch_xla.")] or functions
    entry = json.dumps({"file": user_file, "line": user_line, "functions": functions, "is_installed": is_installed})
    if entry not in _logged_entries:
        _logged_entries.add(entry)
        _append_to_log(entry + "\n")


def _append_to_log(text: str) -> None:
    # A process may outlive the recording, which deletes the log directory.
    with (
        contextlib.suppress(FileNotFoundError),
        open(os.path.join(_LOG_DIRECTORY or "", str(os.getpid())), "a") as file,
    ):
        file.write(text)


def _run_shadowed_sitecustomize() -> None:
    """Import the user's own `sitecustomize`, if any, which this module shadows on `sys.path`."""
    sys.path[:] = [path for path in sys.path if path != _STARTUP_DIRECTORY]
    this_module = sys.modules.pop(__name__)
    try:
        _original_import(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    if _LOG_DIRECTORY:
        _append_to_log("")  # An empty log file shows that this process was tracked.
        builtins.__import__ = _import_with_tracking
        # Register a second name, because the user's `sitecustomize` replaces this module in `sys.modules`.
        sys.modules["_pallas_aot_import_watcher"] = sys.modules[__name__]
    _run_shadowed_sitecustomize()
