"""The downgrade, which rewrites a Mosaic payload into one that the JAX of an older libtpu could have emitted.

pipeline          `downgrade_payload`, which runs the stages on one payload
rewriter          the pattern driver, and the functions with which patterns emit operations
*_patterns        the rewrite patterns of the module, which `inspect` lists as "rewritten": elementwise_patterns,
                  memref_patterns, rank_patterns, reduction_patterns, vector_patterns and widening_patterns
config_patterns   the rewrites of the JSON keys of the `backend_config`
allowlist         the check of a module against `toolchain/mosaic_features.py`, and `TooNewError`
restrictions      the operand types and ranks of allowed operations that an older libtpu rejects
bytecode_writer   an MLIR bytecode writer that uses only the encodings that every libtpu reads
"""

from pallas_aot.compiler.mosaic.downgrade.allowlist import TooNewError
from pallas_aot.compiler.mosaic.downgrade.pipeline import PATTERNS, RewrittenPayload, downgrade_payload

__all__ = ["PATTERNS", "RewrittenPayload", "TooNewError", "downgrade_payload"]
