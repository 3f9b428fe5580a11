"""Integrity checks for a cached environment, which detect added or removed packages and missing files."""

import csv
import os
from pathlib import Path

_INVENTORY_FILE = "inventory"  # Lists the environment's `.dist-info` directories.


def write_inventory(environment: Path) -> None:
    """Record which packages the environment has now."""
    (environment / _INVENTORY_FILE).write_text(_list_packages(environment))


def is_intact(environment: Path) -> bool:
    """Return whether the environment has exactly its recorded packages, and every file of each one."""
    inventory = environment / _INVENTORY_FILE
    if inventory.exists() and inventory.read_text() != _list_packages(environment):
        return False
    return all(map(_has_all_files, _find_metadata_directories(environment)))


def _find_metadata_directories(environment: Path) -> list[Path]:
    """Return the `.dist-info` directories in site-packages, or in `environment` itself for a `--target` install."""
    return sorted([*environment.glob("lib/*/site-packages/*.dist-info"), *environment.glob("*.dist-info")])


def _list_packages(environment: Path) -> str:
    return "".join(f"{directory.name}\n" for directory in _find_metadata_directories(environment))


def _has_all_files(metadata_directory: Path) -> bool:
    # RECORD is parsed directly, because from Python 3.12 `importlib.metadata` omits the files that are missing.
    try:
        with open(metadata_directory / "RECORD", encoding="utf-8", newline="") as record:
            paths = [row[0] for row in csv.reader(record) if row and not row[0].endswith(".pyc")]
    except (OSError, UnicodeError, csv.Error):
        return False
    root = str(metadata_directory.parent)
    return all(os.access(f"{root}/{path}", os.F_OK) for path in paths)
