"""Rewrites of the JSON keys of a `backend_config` for an older libtpu."""

import json
import re
from typing import NamedTuple

from pallas_aot.compiler.mosaic.downgrade.allowlist import TooNewError
from pallas_aot.compiler.toolchain.backend_config import (
    CUSTOM_CALL_CONFIG_KEY,
    find_unsupported_keys,
    get_supported_keys,
)
from pallas_aot.compiler.toolchain.releases import TOOLCHAINS, parse_version

# These keys of `custom_call_config` are hints. Without them, respectively, libtpu checks semaphores, uses the same
# summation order for all shapes, and estimates the cost differently.
_DROPPABLE_KEYS = "disable_semaphore_checks", "shape_invariant_numerics", "cost_estimate.remote_bytes_transferred"
# No JAX release lists the compiler flags of its libtpu, so no flag is known to be supported. The flags that match this
# pattern only affect instruction scheduling, so they can be dropped.
_SCHEDULING_FLAG = re.compile(r"\w*SCHEDULER\w*|XLA_TPU_EVENLY_DISTRIBUTE_CRITICAL_NODES")
NO_COLOR = -1  # The entry of `output_memory_colors` for an output in the default memory space.
COLORS_RULE = "output_memory_space_colors becomes output_memory_colors"


class DowngradedConfig(NamedTuple):
    """A rewritten `backend_config`, with the names of the applied rewrites and of the dropped keys and flags."""

    config: str
    rules: tuple[str, ...]
    hints: tuple[str, ...]


def downgrade_config(config: str, body: str, output_count: int, libtpu: str) -> DowngradedConfig:
    """Put the base64 bytecode `body` in `config`, and rewrite or drop each key that `libtpu` does not support.

    Raises:
        TooNewError: `config` has an unsupported key or compiler flag that cannot be rewritten or dropped.
    """
    parsed_config = json.loads(config)
    supported_keys = get_supported_keys(libtpu)
    rules = []
    hints = []
    options = parsed_config[CUSTOM_CALL_CONFIG_KEY]
    options["body"] = body
    for path in _DROPPABLE_KEYS:
        parent_key, _, key = path.rpartition(".")
        parent = options.get(parent_key, {}) if parent_key else options
        if f"{CUSTOM_CALL_CONFIG_KEY}.{path}" in supported_keys or key not in parent:
            continue
        # A dropped cost estimate of 0 loses no information, so it is not listed in `hints`.
        if str(parent.pop(key)) != "0":
            hints.append(path)
    for flag in (entry["flag_type"] for entry in parsed_config.pop("flag_configs", [])):
        if not _SCHEDULING_FLAG.fullmatch(flag):
            raise TooNewError(f"the flag {flag}", None)
        hints.append(f"the flag {flag}")
    entries = None
    if f"{CUSTOM_CALL_CONFIG_KEY}.output_memory_colors" in supported_keys:
        entries = options.pop("output_memory_space_colors", None)
    if entries:
        colors = {color_entry.get("shape_index", [0])[0]: color_entry["color"] for color_entry in entries}
        options["output_memory_colors"] = [colors.get(index, NO_COLOR) for index in range(output_count)]
        rules.append(COLORS_RULE)
    new_config = json.dumps(parsed_config)
    _check_keys(new_config, libtpu)
    return DowngradedConfig(new_config, tuple(rules), tuple(hints))


def _check_keys(config: str, libtpu: str) -> None:
    """Raise `TooNewError` for the first key of `config` that `libtpu` does not support."""
    for key in find_unsupported_keys(config, libtpu):
        newer_versions = [row.libtpu for row in TOOLCHAINS if parse_version(row.libtpu) > parse_version(libtpu)]
        supported_since = next((version for version in newer_versions if key in get_supported_keys(version)), None)
        raise TooNewError(f"the key {key}", supported_since)
