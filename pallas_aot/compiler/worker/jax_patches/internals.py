"""Helpers that import and patch JAX's private modules."""

import importlib
import types
from collections.abc import Iterator

import jax
from jax.extend.core import Jaxpr, JaxprEqn

# Patches branch on JAX_VERSION instead of `hasattr`, so that they fail loudly if JAX has moved a private name.
JAX_VERSION = jax.version.__version_info__[:3]


def import_private_module(name: str) -> types.ModuleType:
    """Import the module `jax._src.<name>`."""
    return importlib.import_module(f"jax._src.{name}")


def patch_attributes(owner: types.ModuleType | type, **values: object) -> None:
    """Set existing attributes of `owner`.

    Unlike an assignment, this raises AttributeError if JAX has moved a name, which would leave the patch without
    effect.
    """
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


def get_inner_jaxprs(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """Return the jaxprs in the parameters of `equation`, such as a loop's body."""
    return import_private_module("core").jaxprs_in_params(equation.params)
