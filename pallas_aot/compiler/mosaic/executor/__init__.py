"""The Mosaic executor, which runs TPU payloads on a CPU by translating them to ordinary JAX operations. Needs JAX.

Modules, from the outermost to the innermost:
    module_translator: Translates or runs a stored HLO module. `call_replacement` rewrites its StableHLO.
    kernel_translator: Translates one kernel call. `operands` allocates its arrays, `pipeline` copies their blocks, and
        `alias_analysis` determines which memory it writes.
    multicore: Schedules cores that signal each other.
    interpreter: Dispatches each operation to its handler in `ops`.
    memory: Models buffers, with `memref`, `semaphores` and `storage_types`. `state` holds their contents.
    faults: Records faults. `taint` decides which out-of-bounds scalar loads are faults.
"""

from pallas_aot.compiler.mosaic.errors import UnsupportedError
from pallas_aot.compiler.mosaic.executor.faults import Fault, FaultKind
from pallas_aot.compiler.mosaic.executor.module_translator import (
    ExecutionResult,
    ModuleRunner,
    TranslatedModule,
    execute_module,
    translate_module,
)
from pallas_aot.compiler.mosaic.executor.storage_types import use_alternate_fill
from pallas_aot.compiler.mosaic.ir.decoder import decode_kernel

__all__ = [
    "ExecutionResult",
    "Fault",
    "FaultKind",
    "ModuleRunner",
    "TranslatedModule",
    "UnsupportedError",
    "decode_kernel",
    "execute_module",
    "translate_module",
    "use_alternate_fill",
]
