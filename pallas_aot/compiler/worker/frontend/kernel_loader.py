"""Imports the function, reference and sample of a kernel, and completes its settings with a stock kernel's defaults."""

from collections.abc import Mapping
from typing import NamedTuple

import jax

from pallas_aot.compiler.manifest.types import FunctionRole, KernelSettings
from pallas_aot.compiler.protocol import KernelInfo, MissingFunctions
from pallas_aot.compiler.worker.frontend.binding import FunctionBinder
from pallas_aot.compiler.worker.frontend.importer import FunctionNotFoundError, get_definition_frame, import_function
from pallas_aot.stock.metadata import get_stock_defaults


class ImportedKernel(NamedTuple):
    """The result of importing a kernel.

    Attributes:
        info: The kernel's metadata, or the errors for the functions that do not exist.
        binders: The binder of each function that was imported.
    """

    info: KernelInfo | MissingFunctions
    binders: Mapping[FunctionRole, FunctionBinder]


def import_kernel(settings: KernelSettings) -> ImportedKernel:
    """Import the functions that `settings` names. Any error but a missing function propagates."""
    import_paths: dict[FunctionRole, str | None] = {
        "function": settings.function,
        "reference": settings.reference,
        "sample": settings.sample,
    }
    functions = {}
    missing_messages = {}
    for role, import_path in import_paths.items():
        try:
            if import_path:
                functions[role] = import_function(import_path)
        except FunctionNotFoundError as error:
            missing_messages[role] = str(error)
    if "function" not in functions:
        return ImportedKernel(MissingFunctions(missing_messages, None), {})

    function = functions["function"]
    grad = settings.grad
    tolerance = settings.tolerance
    stock_defaults = get_stock_defaults(function)
    if stock_defaults:
        functions = {"reference": stock_defaults.reference, "sample": stock_defaults.sample, **functions}
        grad = stock_defaults.grad if grad is None else grad
        tolerance = stock_defaults.tolerance if tolerance is None else tolerance
    binders = {role: FunctionBinder(value) for role, value in functions.items()}
    parameters = binders["function"].get_parameters()
    if missing_messages:
        return ImportedKernel(MissingFunctions(missing_messages, parameters), binders)
    info = KernelInfo(
        parameters=parameters,
        stock=function.__name__ if stock_defaults else None,
        jax=jax.__version__,
        frame=get_definition_frame(function),
        roles=tuple(functions),
        grad=grad or (),
        tolerance=tolerance,
        candidates=stock_defaults.candidates if stock_defaults else (),
    )
    return ImportedKernel(info, binders)
