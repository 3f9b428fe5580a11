"""Derives each automatic `collective_id` from its barrier's tag.

JAX numbers the tags of one module from 0. Every kernel here is a module of its own, so all would get the same id.
"""

import dataclasses
import enum
import hashlib
from typing import Any

import jax

from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.jax_patches.internals import JAX_VERSION, import_private_module, patch_attributes
from pallas_aot.payloads.barriers import FIRST_DERIVED_ID, derive_collective_id

_HAS_AUTOMATIC_IDS = JAX_VERSION >= jax_changes.AUTOMATIC_COLLECTIVE_IDS


def patch_collective_ids(barrier_keys: set[str]) -> None:
    """Replace each id that JAX assigns, and add the key from which the new id is derived to `barrier_keys`."""
    custom_call = import_private_module("tpu_custom_call")
    make_config = custom_call._lowered_to_custom_call_config

    def make_config_with_derived_id(bytecode: bytes, **options: Any) -> Any:
        config = make_config(bytecode, **options)
        if config.collective_id is None:
            return config
        is_overridden = _HAS_AUTOMATIC_IDS and jax.config.jax_pallas_auto_assign_collective_ids == "override"
        if options["collective_id"] is not None and not is_overridden:
            _check_explicit_id(config.collective_id)
            return config
        tag = options.get("collective_id_tag")
        barrier_key = f"payload {hashlib.sha256(bytecode).hexdigest()}" if tag is None else f"tag {_format_tag(tag)}"
        # Like JAX, give separate collective ids to kernels that differ in `skip_device_barrier`.
        if config.skip_device_barrier:
            barrier_key += " and skip_device_barrier"
        barrier_keys.add(barrier_key)
        return dataclasses.replace(config, collective_id=derive_collective_id(barrier_key))

    patch_attributes(custom_call, _lowered_to_custom_call_config=make_config_with_derived_id)


def _check_explicit_id(collective_id: int) -> None:
    if collective_id >= FIRST_DERIVED_ID:
        raise LoweringError(
            f"collective_id is {collective_id}, expected a value below {FIRST_DERIVED_ID}. "
            "Larger ids are reserved for barriers that have a tag."
        )


def _format_tag(tag: object) -> str:
    """Return a text for `tag` that is the same in every process, unlike the `repr` of a set or an object."""
    if isinstance(tag, enum.Enum):
        return f"{type(tag).__qualname__}.{tag.name}"
    if tag is None or isinstance(tag, str | bytes | int | float):
        return ascii(tag)
    if isinstance(tag, tuple):
        return f"({', '.join(map(_format_tag, tag))})"
    if isinstance(tag, frozenset):
        return f"{{{', '.join(sorted(map(_format_tag, tag)))}}}"
    if dataclasses.is_dataclass(tag) and not isinstance(tag, type):
        values = tuple(getattr(tag, field.name) for field in dataclasses.fields(tag) if field.compare)
        return type(tag).__qualname__ + _format_tag(values)
    raise LoweringError(
        f"The tag of get_barrier_semaphore has the type {type(tag).__qualname__}, which has no reproducible form. "
        "Use a string, a number or an enum member, or a tuple, frozenset or dataclass of those."
    )
