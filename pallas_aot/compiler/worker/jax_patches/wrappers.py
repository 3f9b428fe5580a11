"""Finds the user's function inside the wrappers that JAX's transformations return."""

import gc
import types

import jax

from pallas_aot.compiler.worker.frontend.importer import UserFunction

_JIT_WRAPPER_TYPE = type(jax.jit(lambda: None))


def unwrap_jax_wrapper(wrapper: UserFunction) -> UserFunction | None:
    """Return the function inside one of JAX's wrappers, which forward their arguments unchanged, or else None.

    `__wrapped__` alone is not sufficient, since `functools.wraps` can point it at any function.
    """
    if isinstance(wrapper, jax.custom_vjp | jax.custom_jvp):
        return wrapper.fun
    if isinstance(wrapper, _JIT_WRAPPER_TYPE):
        return vars(wrapper)["_fun"]
    inner = getattr(wrapper, "__wrapped__", None)
    return inner if inner and _has_in_closure(wrapper, inner) else None


def _has_in_closure(wrapper: UserFunction, inner: UserFunction, depth: int = 4) -> bool:
    """Return whether `wrapper` is a function of JAX or contextlib that reaches `inner` within `depth` closures."""
    if not isinstance(wrapper, types.FunctionType) or not depth:
        return False
    if not wrapper.__globals__.get("__name__", "").startswith(("jax._src.", "contextlib")):
        return False
    closure_values = [value for cell in wrapper.__closure__ or () for value in gc.get_referents(cell)]
    return any(value is inner or _has_in_closure(value, inner, depth - 1) for value in closure_values)
