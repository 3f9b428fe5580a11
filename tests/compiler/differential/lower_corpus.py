"""Lowers the corpus with the interpreter's JAX, and writes each kernel's payloads, or its error, as JSON.

Usage: lower_corpus.py LOWERING_OPTIONS_JSON OUTPUT_PATH [NAME_PATTERN]
"""

import json
import re
import sys
import traceback
import warnings
from pathlib import Path

import jax

from pallas_aot.compiler.toolchain.releases import LoweringOptions
from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.jax_patches.internals import JAX_VERSION, import_private_module
from pallas_aot.compiler.worker.jax_patches.target import TargetContext, install_common_patches
from pallas_aot.compiler.worker.lowering.pipeline import Lowerer
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.serialization import decode_json
from pallas_aot.payloads.targets import CHIPS


class LastBlobStore:
    """A stub of a store that keeps only the last blob written."""

    def write_blob(self, blob):
        self.blob = blob
        return BlobRef.from_content(blob)


def lower_kernel(target_context, make_kernel):
    function, inputs = make_kernel()
    structs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
    store = LastBlobStore()
    program = Lowerer(target_context, store).lower_function(lambda *arrays: jax.tree.leaves(function(*arrays)), structs)
    return program.extract_payloads(store.blob)


def is_internal_error(error):
    """Return whether pallas-aot's own code crashed, as opposed to JAX or pallas-aot rejecting the kernel."""
    innermost_path = traceback.extract_tb(error.__traceback__)[-1].filename
    return not isinstance(error, LoweringError) and "/pallas_aot/" in innermost_path


def main(options_json, output_path, name_pattern=""):
    warnings.simplefilter("ignore")
    options = decode_json(LoweringOptions, options_json)
    install_common_patches()
    target_context = TargetContext(CHIPS["v6e"], options)
    if not options.as_exported and (0, 7, 2) <= JAX_VERSION < (0, 11, 1):
        # Without a TPU backend, jax 0.7.2 to 0.11.0 assume the oldest libtpu. Their own libtpu passes every build date
        # check, so `is_cloud_tpu_older_than` is patched to return False.
        import_private_module("pallas.mosaic.lowering").LoweringRuleContext.is_cloud_tpu_older_than = lambda *date: (
            False
        )
    import expression_corpus  # Imported late: the corpus imports Pallas, which must load after JAX is patched.
    import pattern_corpus

    results = {}
    for name, make_kernel in *pattern_corpus.list_kernels(), *expression_corpus.list_kernels():
        if re.search(name_pattern, name):
            try:
                results[name] = {"payloads": lower_kernel(target_context, make_kernel)}
            except Exception as error:
                results[name] = {
                    "error": f"{type(error).__name__}: {error}"[:300],
                    "is_internal": is_internal_error(error),
                }
    Path(output_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
