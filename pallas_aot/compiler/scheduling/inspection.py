"""The semantic check of a manifest, which compares each kernel's entry with the functions that a worker imports."""

from collections.abc import Iterable
from typing import NamedTuple

from pallas_aot.compiler.manifest.model import KernelSpec
from pallas_aot.compiler.protocol import Failure, KernelInfo, KernelTarget, MissingFunctions
from pallas_aot.compiler.scheduling.scheduler import Scheduler
from pallas_aot.compiler.scheduling.tuned_configs import TuningTable, make_tuned_parameters_optional
from pallas_aot.compiler.toolchain.selection import get_lowering_options
from pallas_aot.payloads.errors import MissingDependencyError
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.tables import TableHeader
from pallas_aot.payloads.targets import CPU, Target


class Inspection(NamedTuple):
    """The result of `inspect_manifest`.

    Attributes:
        kernel_infos: The metadata of each kernel that was imported, with its tuned parameters made optional.
        tuning_table: The candidate and selected tuning configs of the kernels in `kernel_infos`.
        failures: The error of each kernel whose import raised an exception, crashed or timed out.
    """

    kernel_infos: dict[KernelTarget, KernelInfo]
    tuning_table: TuningTable
    failures: dict[KernelTarget, Failure]


def inspect_manifest(
    scheduler: Scheduler, kernel_targets: Iterable[KernelTarget], *, will_tune: bool = False
) -> Inspection:
    """Import the kernels of `kernel_targets`, and check the scheduler's manifest against their functions.

    `will_tune` treats each kernel as if the tuned file already had an entry for it.

    Raises:
        ManifestError: The manifest has errors. The message lists all of them.
    """
    manifest = scheduler.manifest
    inspection = Inspection({}, TuningTable(manifest, will_tune=will_tune), {})
    try:
        results = scheduler.inspect_kernels([pair for pair in kernel_targets if manifest.kernels[pair.kernel].settings])
    except MissingDependencyError:
        manifest.raise_diagnostics()  # Errors in the manifest take precedence over a missing JAX.
        raise
    missing_functions: dict[str, MissingFunctions] = {}  # Keyed by kernel, so that several targets give one report.
    for kernel_target, result in results.items():
        if isinstance(result, Failure):
            inspection.failures[kernel_target] = result
        elif isinstance(result, MissingFunctions):
            missing_functions[kernel_target.kernel] = result
        else:
            kernel_info = inspection.tuning_table.add_kernel(kernel_target, result)
            inspection.kernel_infos[kernel_target] = kernel_info
            manifest.kernels[kernel_target.kernel].check_parameters(ParameterList(kernel_info.parameters))
    for name, missing in missing_functions.items():
        _report_missing_functions(manifest.kernels[name], missing)
    manifest.raise_diagnostics()
    return inspection


def _report_missing_functions(kernel: KernelSpec, missing: MissingFunctions) -> None:
    """Add a diagnostic for each missing function. If the kernel's own function exists, check its parameters too."""
    for role, message in missing.messages.items():
        kernel.node.get_child(role).report_error(message)
    if missing.parameters is not None:
        tuned_names = kernel.settings.tuned if kernel.settings else ()
        kernel.check_parameters(ParameterList(make_tuned_parameters_optional(missing.parameters, tuned_names)))


def make_table_header(kernel_info: KernelInfo, target: Target) -> TableHeader:
    """Return the header of a kernel's registry table for `target`."""
    mosaic_version = None if target == CPU else get_lowering_options(kernel_info.jax, target).mosaic
    return TableHeader(
        kernel_info.parameters, kernel_info.stock, kernel_info.jax, mosaic_version, kernel_info.stablehlo
    )
