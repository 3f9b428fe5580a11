"""Translates a TPU program for the cpu target, by replacing its Mosaic calls with the executor's operations."""

from pallas_aot.compiler.mosaic import executor
from pallas_aot.compiler.worker.jax_patches.target import TargetContext
from pallas_aot.compiler.worker.lowering.ir_dump import NO_DUMP, DumpDirectory
from pallas_aot.compiler.worker.lowering.pipeline import Lowerer
from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.targets import DeviceGeometry
from pallas_aot.registry.stores import Store


def translate_for_cpu(
    program: Program,
    program_name: str,
    *,
    target_context: TargetContext,
    store: Store,
    geometry: DeviceGeometry,
    dump_directory: DumpDirectory = NO_DUMP,
) -> Program:
    """Return `program` with its Mosaic calls replaced by HLO. `program_name` is the subdirectory of its IR dumps.

    Raises:
        UnsupportedError: The executor does not implement one of the program's operations.
    """
    hlo = store.read_blob(program.hlo)
    if b"custom-call" not in hlo:  # Every XLA backend supports a module without custom calls.
        return program
    target_context.begin_trace()
    translation = executor.translate_module(hlo, geometry=geometry)
    lowerer = Lowerer(target_context, store, "cpu", dump_directory)
    translated_program = lowerer.lower_function(translation.function, translation.inputs, program_name)
    return translated_program._replace(devices=program.devices)
