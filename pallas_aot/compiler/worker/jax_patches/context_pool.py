"""Makes older JAX releases reuse MLIR contexts across traces, as later releases do.

Creating a context and loading its dialects takes a quarter of a small kernel's trace. Reuse cannot change the output,
because the attributes and types that a context interns are immutable.
"""

import collections
import sys
import types

from jaxlib.mlir import ir

from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.worker.jax_patches.internals import JAX_VERSION, import_private_module, patch_attributes

_MAX_POOLED_CONTEXTS = 8
_TRACES_PER_CONTEXT = 16


class MlirContextPool:
    """The pool from which JAX gets its MLIR contexts. Constructing it installs the patch.

    A context is reused only by the function that created it, so it has the dialects that this function expects.
    """

    def __init__(self) -> None:
        # The unused MLIR contexts, keyed by the code object of the function that created them.
        self._free_contexts: dict[types.CodeType, list[ir.Context]] = collections.defaultdict(list)
        # These contexts are in use by the current trace. A nested lowering needs a context of its own.
        self._used_contexts: list[tuple[types.CodeType, ir.Context]] = []
        self._trace_count = 0
        lowering = import_private_module("interpreters.mlir")
        self._create_context = lowering.JaxIrContext
        if JAX_VERSION < jax_changes.MLIR_CONTEXT_REUSE:
            patch_attributes(lowering, JaxIrContext=self._acquire_context)

    def _acquire_context(self) -> ir.Context:
        creator = sys._getframe(1).f_code
        context = self._free_contexts[creator].pop() if self._free_contexts[creator] else self._create_context()
        context.allow_unregistered_dialects = False
        if len(self._used_contexts) < _MAX_POOLED_CONTEXTS:
            self._used_contexts.append((creator, context))
        return context

    def end_trace(self) -> None:
        """Return this trace's contexts to the pool.

        The pool is emptied periodically, since a context never frees the constants that it has interned.
        """
        self._trace_count += 1
        for creator, context in self._used_contexts:
            self._free_contexts[creator].append(context)
        self._used_contexts.clear()
        if self._trace_count % _TRACES_PER_CONTEXT == 0:
            self._free_contexts.clear()
