"""The downgrade of one payload: Mosaic's own version conversion, then the rewrite patterns, then the checks."""

import base64
from dataclasses import dataclass

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.downgrade import (
    elementwise_patterns,
    memref_patterns,
    rank_patterns,
    reduction_patterns,
    vector_patterns,
    widening_patterns,
)
from pallas_aot.compiler.mosaic.downgrade.allowlist import TooNewError, check_allowlist
from pallas_aot.compiler.mosaic.downgrade.bytecode_writer import to_bytecode
from pallas_aot.compiler.mosaic.downgrade.config_patterns import downgrade_config
from pallas_aot.compiler.mosaic.downgrade.restrictions import check_restrictions
from pallas_aot.compiler.mosaic.downgrade.rewriter import apply_patterns
from pallas_aot.compiler.mosaic.ir.mlir_utils import (
    get_source_frames,
    is_sparsecore_function,
    make_mosaic_context,
    run_passes,
    strip_locations,
)
from pallas_aot.compiler.toolchain.releases import TOOLCHAINS, parse_version
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode

_PATTERN_MODULES = (
    memref_patterns,
    widening_patterns,
    elementwise_patterns,
    rank_patterns,
    vector_patterns,
    reduction_patterns,
)
PATTERNS = tuple(pattern for module in _PATTERN_MODULES for pattern in module.PATTERNS)
_DESERIALIZE_PASS = "mosaic-serde{serialize=false}"


@dataclass(frozen=True)
class RewrittenPayload:
    """The result of a downgrade or an upgrade."""

    config: str  # The new `backend_config`.
    module: ir.Module  # The Mosaic module in `config`, as this jaxlib deserializes it.
    rules: tuple[str, ...]  # The names of the rewrites that were applied.
    hints: tuple[str, ...]  # The names of the compiler hints that were dropped.


def downgrade_payload(
    config: str, output_count: int, libtpu: str, version: int, *, keep_locations: bool = False
) -> RewrittenPayload:
    """Rewrite a payload for an older libtpu.

    Args:
        config: The `backend_config` of the `tpu_custom_call`.
        output_count: The number of results of that call.
        libtpu: The target's libtpu version, which must be in `TOOLCHAINS`.
        version: The Mosaic serialization version that `libtpu` reads.
        keep_locations: Whether to keep MLIR source locations in the new payload.

    Raises:
        TooNewError: The payload uses a feature that `libtpu` does not support, and that no pattern rewrites.
    """
    with make_mosaic_context(), ir.Location.unknown():
        module = _convert_to_version(extract_mosaic_bytecode(config), version, libtpu)
        applied_patterns = apply_patterns(module, (pattern for pattern in PATTERNS if pattern.is_needed(libtpu)))
        check_allowlist(module, libtpu)
        check_restrictions(module, libtpu)
        bytecode, module = write_and_read_back(module, keep_locations=keep_locations)
    downgraded = downgrade_config(config, base64.b64encode(bytecode).decode(), output_count, libtpu)
    rules = {pattern.name for pattern in applied_patterns if not pattern.is_hint}
    hints = {pattern.name for pattern in applied_patterns if pattern.is_hint}
    return RewrittenPayload(
        downgraded.config, module, (*sorted(rules), *downgraded.rules), (*sorted(hints), *downgraded.hints)
    )


def write_and_read_back(module: ir.Module, *, keep_locations: bool) -> tuple[bytes, ir.Module]:
    """Return the bytecode of the serialized `module`, and that bytecode as this jaxlib deserializes and verifies it."""
    if not keep_locations:
        strip_locations(module)
    bytecode = to_bytecode(module)
    deserialized = ir.Module.parse(bytecode)
    run_passes(deserialized, _DESERIALIZE_PASS)
    return bytecode, deserialized


def _serialize_body(bytecode: bytes, version: int) -> ir.Module:
    """Deserialize `bytecode`, and serialize the module again in `version`."""
    module = ir.Module.parse(bytecode)
    run_passes(module, _DESERIALIZE_PASS)
    if any(map(is_sparsecore_function, module.body.operations)):
        raise TooNewError("the SparseCore kernels of this JAX release", None)
    run_passes(module, f"mosaic-serde{{serialize=true target-version={version}}}", verify=False)
    return module


def _convert_to_version(bytecode: bytes, version: int, libtpu: str) -> ir.Module:
    """Serialize the Mosaic module `bytecode` in the serialization version `version`.

    If that fails, raise `TooNewError`, which names the oldest libtpu whose serialization version can express the
    module.
    """
    try:
        return _serialize_body(bytecode, version)
    except ir.MLIRError as error:
        cause = error.error_diagnostics[0]
    for toolchain in (toolchain for toolchain in TOOLCHAINS if parse_version(toolchain.libtpu) > parse_version(libtpu)):
        try:
            _serialize_body(bytecode, toolchain.mosaic)
        except ir.MLIRError:
            continue
        raise TooNewError(
            f"Mosaic version {toolchain.mosaic} ({cause.message})", toolchain.libtpu, get_source_frames(cause)
        )
    raise TooNewError(f"a later Mosaic version ({cause.message})", None, get_source_frames(cause))
