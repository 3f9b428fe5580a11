"""Reading pip's settings, which uv ignores. pip itself may not be installed."""

import configparser
import os
import sys
from pathlib import Path

from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.formatting import escape_control_characters


def read_pip_variables() -> dict[str, str]:
    """Return the options that `PIP_*` variables set, by their name on pip's command line."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("PIP_") and value}
    return {_normalize_option_name(name.removeprefix("PIP_")): value for name, value in variables.items()}


def read_pip_files() -> dict[str, str]:
    """Return the options that pip's configuration files set for `pip install`."""
    parser = configparser.RawConfigParser()
    parser.optionxform = _normalize_option_name  # type: ignore[method-assign, assignment]
    for path in _list_pip_files():
        try:
            parser.read(path, encoding="utf-8")
        except (configparser.Error, UnicodeError):
            # Omit the parser's message: it quotes a line of the file, which may contain credentials.
            raise MissingDependencyError(
                f"Cannot read the package index settings in {escape_control_characters(str(path))}: invalid syntax. "
                "Correct the file."
            ) from None
    sections = [parser[name] for name in ("global", "install") if name in parser]
    return {name: value for section in sections for name, value in section.items() if value}


def get_user_config_directory() -> Path:
    """Return the user's XDG configuration directory."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


def get_system_config_directories() -> list[Path]:
    """Return the system's XDG configuration directories, followed by `/etc`."""
    return [*map(Path, (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)), Path("/etc")]


def _list_pip_files() -> list[Path]:
    """Return pip's configuration files. A later file overrides an earlier one."""
    requested_file = os.environ.get("PIP_CONFIG_FILE", "")
    if requested_file == os.devnull:
        return []
    directories = [directory / "pip" for directory in get_system_config_directories()]
    directories += [Path("/etc"), Path("/Library/Application Support/pip")]
    if not os.path.exists(requested_file):
        directories += [Path(os.path.expanduser(path)) for path in ("~/.pip", "~/Library/Application Support/pip")]
        directories.append(get_user_config_directory() / "pip")
    files = [directory / "pip.conf" for directory in (*directories, Path(sys.prefix))]
    return [*files, Path(requested_file)] if requested_file else files


def _normalize_option_name(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")
