"""The list of passes that convert the StableHLO module that JAX lowered, and the loop that runs them."""

import logging
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.mlir_utils import strip_locations
from pallas_aot.compiler.toolchain.releases import LoweringOptions
from pallas_aot.compiler.worker.lowering.call_metadata import KernelLayout, set_call_names
from pallas_aot.compiler.worker.lowering.convert_calls import downgrade_calls, upgrade_calls
from pallas_aot.compiler.worker.lowering.ir_dump import IrDumper
from pallas_aot.compiler.worker.lowering.legalize_stablehlo import legalize_stablehlo
from pallas_aot.compiler.worker.lowering.remove_shardy import remove_shardy
from pallas_aot.compiler.worker.lowering.shard_side_effects import replicate_side_effects

Platform = Literal["tpu", "cpu"]
_logger = logging.getLogger(__name__)


class PassContext(NamedTuple):
    """The settings of one run of the passes.

    Attributes:
        platform: The platform for which JAX lowered the module.
        options: The JAX release and the libtpu version to lower for.
        device_count: The number of devices in the module's meshes, or 0 if it has no mesh.
        keep_locations: Whether rewritten payloads keep their source locations.
        layouts: The layout of each payload, by its bytecode. A pass that rewrites a payload adds the new layout.
    """

    platform: Platform
    options: LoweringOptions
    device_count: int
    keep_locations: bool
    layouts: dict[bytes, KernelLayout]


class LoweringPass(NamedTuple):
    """One transformation of the module.

    Attributes:
        name: The name in log messages and in the names of dump files.
        run: Transforms the module in place.
        is_enabled: Returns whether the pass applies to this run.
        rewrites_payloads: Whether the pass changes Mosaic payloads, which are then dumped before and after it.
    """

    name: str
    run: Callable[[ir.Module, PassContext], None]
    is_enabled: Callable[[PassContext], bool] = lambda context: True
    rewrites_payloads: bool = False


def _has_mesh(context: PassContext) -> bool:
    return context.device_count > 0


def _needs_downgrade(context: PassContext) -> bool:
    return context.platform == "tpu" and context.options.downgrades


def _needs_upgrade(context: PassContext) -> bool:
    return context.platform == "tpu" and bool(context.options.upgrades)


def _downgrade_payloads(module: ir.Module, context: PassContext) -> None:
    context.layouts.update(downgrade_calls(module, context.options, keep_locations=context.keep_locations))


def _upgrade_payloads(module: ir.Module, context: PassContext) -> None:
    context.layouts.update(upgrade_calls(module, context.options, keep_locations=context.keep_locations))


# Passes that can reject a module come before `strip-locations`, so that their errors have a source line.
PASSES = (
    LoweringPass("remove-shardy", lambda module, context: remove_shardy(module, context.device_count), _has_mesh),
    LoweringPass("replicate-side-effects", lambda module, _: replicate_side_effects(module), _has_mesh),
    LoweringPass("legalize-stablehlo", lambda module, _: legalize_stablehlo(module)),
    LoweringPass("downgrade-payloads", _downgrade_payloads, _needs_downgrade, rewrites_payloads=True),
    LoweringPass("upgrade-payloads", _upgrade_payloads, _needs_upgrade, rewrites_payloads=True),
    LoweringPass("strip-locations", lambda module, _: strip_locations(module)),
    LoweringPass("name-calls", lambda module, _: set_call_names(module)),
)


def run_lowering_passes(module: ir.Module, context: PassContext, dumper: IrDumper) -> None:
    """Run each enabled pass of `PASSES` on `module`, in place. Log its duration, and dump its result."""
    for lowering_pass in PASSES:
        if not lowering_pass.is_enabled(context):
            _logger.debug("Skipping pass %s", lowering_pass.name)
            continue
        _logger.debug("Running pass %s", lowering_pass.name)
        dumper.begin_stage(lowering_pass.name)
        if lowering_pass.rewrites_payloads:
            dumper.write_payloads(module, ".before.mlir")
        start_time = time.perf_counter()
        lowering_pass.run(module, context)
        _logger.debug("Pass %s took %.1f ms", lowering_pass.name, (time.perf_counter() - start_time) * 1000)
        dumper.write_module(module)
        if lowering_pass.rewrites_payloads:
            dumper.write_payloads(module, ".after.mlir")
