"""The `backend_config` keys that each libtpu supports, taken to be those that the JAX of the same release can write.

A proxy jaxlib parses only the Mosaic module, so it cannot check these keys. The table is derived from `to_json` in
`jax/_src/tpu_custom_call.py` at each JAX release.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

from pallas_aot.compiler.toolchain.releases import parse_version

CUSTOM_CALL_CONFIG_KEY = "custom_call_config"


class _KeyGroup(NamedTuple):
    """Dotted key paths, and the range of libtpu versions that supports them."""

    paths: tuple[str, ...]
    since: str = "0"  # The first libtpu whose JAX writes these keys.
    until: str = "999"  # The first libtpu whose JAX no longer writes these keys.


def _make_key_paths(parent: str, keys: str = "") -> tuple[str, ...]:
    """Return the path `parent`, and the path of each of the space-separated `keys` inside it."""
    return parent, *(f"{parent}.{key}" for key in keys.split())


_OUTPUT_MEMORY_SPACE_PATHS = _make_key_paths(
    f"{CUSTOM_CALL_CONFIG_KEY}.output_memory_space_colors", "shape_index color"
)
_KEY_GROUPS = (
    _KeyGroup(
        _make_key_paths(
            CUSTOM_CALL_CONFIG_KEY, "body has_communication collective_id needs_hlo_passes needs_layout_passes"
        )
    ),
    _KeyGroup(
        _make_key_paths(
            CUSTOM_CALL_CONFIG_KEY,
            "serialization_format allow_input_fusion internal_scratch_in_bytes disable_bounds_checks",
        )
    ),
    _KeyGroup(_make_key_paths(f"{CUSTOM_CALL_CONFIG_KEY}.cost_estimate", "flops transcendentals bytes_accessed")),
    _KeyGroup(_make_key_paths(f"{CUSTOM_CALL_CONFIG_KEY}.input_memory_space_colors", "operand_index color")),
    _KeyGroup(_make_key_paths("scoped_memory_configs", "memory_space offset size")),
    _KeyGroup(
        _make_key_paths("flag_configs", "flag_type value value.boolean_value value.integer_value value.double_value")
    ),
    _KeyGroup(_make_key_paths("megachip_parallelism_config", "cores")),
    _KeyGroup(_make_key_paths("device_type"), until="0.0.55"),
    _KeyGroup(_OUTPUT_MEMORY_SPACE_PATHS, until="0.0.21"),
    _KeyGroup(_make_key_paths(CUSTOM_CALL_CONFIG_KEY, "output_memory_colors"), "0.0.21", until="0.0.35"),
    _KeyGroup(_OUTPUT_MEMORY_SPACE_PATHS, "0.0.35"),
    _KeyGroup(_make_key_paths(CUSTOM_CALL_CONFIG_KEY, "skip_device_barrier"), "0.0.21"),
    _KeyGroup(
        _make_key_paths(CUSTOM_CALL_CONFIG_KEY, "shape_invariant_numerics cost_estimate.remote_bytes_transferred"),
        "0.0.24",
    ),
    _KeyGroup(_make_key_paths("sparse_core_config", "tiling"), "0.0.32"),
    _KeyGroup(_make_key_paths(CUSTOM_CALL_CONFIG_KEY, "disable_semaphore_checks"), "0.0.35"),
    _KeyGroup(_make_key_paths("sparse_core_config.comp_env", "backend_opt_level"), "0.0.44"),
    _KeyGroup(_make_key_paths("sparse_core_config.core_ids"), "0.0.50"),
)


def get_supported_keys(libtpu: str) -> frozenset[str]:
    """Return the dotted path of each key that this version of libtpu supports."""
    groups = [
        group
        for group in _KEY_GROUPS
        if parse_version(group.since) <= parse_version(libtpu) < parse_version(group.until)
    ]
    return frozenset(path for group in groups for path in group.paths)


def find_unsupported_keys(config: str, libtpu: str) -> list[str]:
    """Return the dotted paths in the JSON text `config` that `libtpu` does not support, without their children."""
    supported_keys = get_supported_keys(libtpu)

    def iter_unsupported_keys(value: object, prefix: str) -> Iterator[str]:
        if isinstance(value, list):
            for item in value:
                yield from iter_unsupported_keys(item, prefix)
        elif isinstance(value, dict):
            for key, item in value.items():
                path = prefix + key
                if path in supported_keys:
                    yield from iter_unsupported_keys(item, f"{path}.")
                else:
                    yield path

    return sorted(set(iter_unsupported_keys(json.loads(config), "")))
