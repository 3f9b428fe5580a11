"""The manifest defaults of a stock kernel: its reference, sample inputs, gradients and tuning candidates."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")

Function = Callable[..., jax.Array]
# Valid input values, by parameter name. A parameter that is missing or None gets random values.
Sample = Mapping[str, jax.typing.ArrayLike | None]
BlockSizeConfig = Mapping[str, int | tuple[int, ...]]  # Block sizes, by parameter name.


class StockDefaults(NamedTuple):
    """The settings that a stock kernel has unless its manifest entry overrides them.

    `reference` and `sample` take the kernel's parameters. `grad` lists the parameters that have a gradient.
    """

    # The kernel itself. `functools.wraps` copies the defaults to a wrapper, and this field detects such a copy.
    owner: Function
    reference: Function
    sample: Callable[..., Sample]
    grad: tuple[str, ...]
    # The tolerance against `reference`. None unless the kernel is less precise than its dtypes imply.
    tolerance: float | None
    # The block size configurations that `pallas-aot tune` tries. An untuned build uses the first one.
    candidates: tuple[BlockSizeConfig, ...]


def define_stock_kernel(
    *,
    reference: Function,
    sample: Callable[..., Sample],
    grad: tuple[str, ...] = (),
    tolerance: float | None = None,
    candidates: Sequence[BlockSizeConfig] = (),
) -> Callable[[Callable[P, jax.Array]], Callable[P, jax.Array]]:
    """Return a decorator that attaches `StockDefaults` to a kernel.

    `reference` and `sample` may declare any subset of the kernel's parameters. They receive their arguments by name.
    """

    def attach_defaults(kernel: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
        defaults = StockDefaults(
            owner=kernel,
            reference=_adapt_signature(kernel, reference),
            sample=_adapt_signature(kernel, sample),
            grad=grad,
            tolerance=tolerance,
            candidates=tuple(candidates),
        )
        vars(kernel)["pallas_aot_defaults"] = defaults
        return kernel

    return attach_defaults


def make_candidates(**sizes: Sequence[int]) -> list[BlockSizeConfig]:
    """Return the Cartesian product of `sizes`, which maps each parameter name to the values to try."""
    return [dict(zip(sizes, values)) for values in itertools.product(*sizes.values())]


def get_stock_defaults(function: Callable[P, R]) -> StockDefaults | None:
    """Return the defaults of a stock kernel, or None for any other function, including a stock kernel's wrapper."""
    defaults = getattr(function, "pallas_aot_defaults", None)
    return defaults if defaults and defaults.owner is function else None


def _adapt_signature(kernel: Callable[P, jax.Array], function: Callable[..., R]) -> Callable[P, R]:
    """Return a function that takes the parameters of `kernel`, and passes `function` the ones that it declares."""

    def call_with_declared_arguments(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = inspect.signature(kernel).bind(*args, **kwargs)
        bound.apply_defaults()
        return function(**{name: bound.arguments[name] for name in inspect.signature(function).parameters})

    return call_with_declared_arguments
