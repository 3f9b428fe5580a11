"""Running uv with a project's index settings, and reporting its errors."""

import glob
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from pallas_aot.compiler.environment.indexes.settings import IndexSettings
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.registry.redaction import redact_urls

REQUIREMENTS_FILE = "pyproject.toml"  # The file in uv's working directory that lists the `requirements`.
# The number of characters that are kept from each end of a long error. uv prints the root cause last.
_HEAD_LENGTH = 400
_TAIL_LENGTH = 1200
# uv's progress lines, and its warning about the two files that `IndexSettings.write_project` writes.
_PROGRESS_LINE = re.compile(
    r"^ *(Using |Resolved |Download(ing|ed) |Prepared |warning: Found both a `uv.toml`.*\n- ).*", re.MULTILINE
)
# The environment variables that configure the user's own project, and are removed when uv runs for pallas-aot. The
# index variables are kept.
_PROJECT_VARIABLES = (
    "UV_OVERRIDE",
    "UV_CONSTRAINT",
    "UV_EXCLUDE",
    "UV_PYTHON",
    "UV_RESOLUTION",
    "UV_PROJECT",
    "UV_WORKING_DIR",
    "UV_NO_SOURCES",
)


def run_uv(settings: IndexSettings, arguments: Sequence[str], requirements: Sequence[str] = ()) -> None:
    """Run uv in a temporary project, so that it sees no setting of the user's project except `settings`.

    Raises:
        subprocess.CalledProcessError: uv failed. `describe_failure` gives a reason that is safe to print.
    """
    variables = _get_inherited_variables() | settings.get_variables()
    command = [find_uv_bin(), *arguments, *settings.get_arguments()]
    with tempfile.TemporaryDirectory() as directory:
        settings.write_project(Path(directory), requirements)

        def run_command(*options: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run(
                [*command, *options], cwd=directory, env=variables, capture_output=True, text=True, errors="replace"
            )

        # uv takes a package only from the first index that has its name, so a private name reaches no other index.
        result = run_command()
        if result.returncode and settings.extra_index_policy == "fallback" and _is_missing_version(result.stderr):
            # Retry on all indexes. To resolve, use `unsafe-first-match`, with which a higher version on a later index
            # cannot replace a private package. To install, use `unsafe-best-match`, the only strategy that tries the
            # next index when one has the pinned version but no wheel for this platform.
            is_install = tuple(arguments[:2]) == ("pip", "install")
            result = run_command("--index-strategy=" + ("unsafe-best-match" if is_install else "unsafe-first-match"))
    result.check_returncode()


def describe_failure(error: Exception) -> str:
    """Return the reason for a failure on one line, with no credentials and without uv's progress messages."""
    output = redact_urls(str(getattr(error, "stderr", error)))
    reason = " ".join(_PROGRESS_LINE.sub("", output).split())
    if len(reason) > _HEAD_LENGTH + _TAIL_LENGTH:
        reason = f"{reason[:_HEAD_LENGTH]} ... {reason[-_TAIL_LENGTH:]}"
    if re.search("No space left on device|Disk quota exceeded", output):
        return (
            f"{escape_control_characters(reason)}\n"
            "Free some disk space, or set PALLAS_AOT_CACHE and UV_CACHE_DIR to another disk."
        )
    return escape_control_characters(reason)


def _is_missing_version(stderr: str) -> bool:
    """Return whether uv's `stderr` reports that no solution exists, and no index returned HTTP 401 or 403."""
    return "No solution found" in stderr and not re.search(r"\b40[13] (Unauthorized|Forbidden)", stderr)


def _get_inherited_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _PROJECT_VARIABLES}
    for name in filter(variables.get, ("UV_CONFIG_FILE", "UV_CACHE_DIR")):
        variables[name] = os.path.abspath(variables[name])
    variables["UV_NO_WRAP"] = "1"  # A line break inside a URL would hide the rest of it from `redact_urls`.
    # uv fails on pyenv's shim for a Python that is installed but not selected, so the real interpreters go first.
    pyenv = glob.escape(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    python_directories = sorted(glob.glob(f"{pyenv}/versions/3.1?.*/bin"))
    variables["PATH"] = os.pathsep.join([*python_directories, variables.get("PATH", os.defpath)])
    return variables
