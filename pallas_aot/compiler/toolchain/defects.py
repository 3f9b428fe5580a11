"""The defects with which pallas-aot 0.2.0 and earlier built some programs, recognized without JAX or jaxlib.

A stored program does not name the release that built it. A defect is recognized by the conditions under which it
occurred. A current build that meets those conditions lists the defect in `Program.fixed_defects`, so that `verify` does
not report it.
"""

from collections.abc import Callable
from typing import NamedTuple

from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.toolchain.releases import UPGRADES, LoweringOptions, parse_version
from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode
from pallas_aot.payloads.protobuf import read_fields

_COMPUTATIONS_FIELD = 3  # The protobuf field number of `HloModuleProto.computations`.
_INSTRUCTIONS_FIELD = 2  # The protobuf field number of `HloComputationProto.instructions`.
_HAS_SIDE_EFFECT_FIELD = 65  # The protobuf field number of `HloInstructionProto.custom_call_has_side_effect`.


class BuiltProgram(NamedTuple):
    """A program for a TPU, with its serialized HLO module and the options with which it was lowered."""

    program: Program
    hlo: bytes
    options: LoweringOptions

    def is_jax_before(self, release: tuple[int, ...]) -> bool:
        """Return whether the program was built with a JAX older than `release`."""
        return parse_version(self.options.jax) < release

    def has_in_payload(self, text: bytes) -> bool:
        """Return whether the bytecode of a payload contains `text`. Names and Mosaic attributes are stored as text."""
        return any(text in extract_mosaic_bytecode(payload) for payload in self.program.extract_payloads(self.hlo))


class Defect(NamedTuple):
    """One kind of incorrect build.

    Attributes:
        name: The value that `Program.fixed_defects` stores.
        description: The clause with which `verify` reports the defect.
        is_certain: False if only some of the programs that match have the defect.
        matches: Returns whether a program meets the conditions under which the defect occurred.
    """

    name: str
    description: str
    is_certain: bool
    matches: Callable[[BuiltProgram], bool]


def _is_missing_entry_function(built: BuiltProgram) -> bool:
    if built.is_jax_before(jax_changes.CORE_TYPE_ON_ENTRY_FUNCTION):
        return False
    return parse_version(built.options.libtpu) < parse_version(UPGRADES["the entry function gets tpu.core_type"])


def _has_strided_layout(built: BuiltProgram) -> bool:
    return "strided layouts are removed" in built.options.upgrades and built.has_in_payload(b"strided<")


def _has_precision(built: BuiltProgram) -> bool:
    return built.is_jax_before(jax_changes.PRODUCT_PRECISION_FIXED) and built.has_in_payload(b"#tpu.contract_precision")


def _has_collective_id(built: BuiltProgram) -> bool:
    return not built.is_jax_before(jax_changes.AUTOMATIC_COLLECTIVE_IDS) and b'"collective_id"' in built.hlo


def _has_side_effect(built: BuiltProgram) -> bool:
    computations = read_fields(built.hlo, _COMPUTATIONS_FIELD)
    instructions = (instruction for item in computations for instruction in read_fields(item, _INSTRUCTIONS_FIELD))
    mosaic_calls = (instruction for instruction in instructions if b"tpu_custom_call" in instruction)
    return any(read_fields(call, _HAS_SIDE_EFFECT_FIELD) for call in mosaic_calls)


def _has_unsigned_operand(built: BuiltProgram) -> bool:
    arrays = (buffer.array or "" for call in built.program.calls for buffer in call.buffers)
    if not built.is_jax_before(jax_changes.UNSIGNED_OPERANDS_FIXED) or not any(
        array.startswith("u") for array in arrays
    ):
        return False
    return built.has_in_payload(b"tpu.matmul") or built.has_in_payload(b"math.powf")


DEFECTS = (
    Defect("entry", "its payloads have no entry function", True, _is_missing_entry_function),
    Defect(
        "downgrade",
        "its payloads may have an element type or a rank that this libtpu lacks",
        False,
        lambda built: built.options.downgrades,
    ),
    Defect("layout", "its payloads have strided layouts, which this libtpu may reject", False, _has_strided_layout),
    Defect("precision", "a bf16 product may have a precision that libtpu rejects", False, _has_precision),
    Defect("barrier", "barriers with different tags may share a collective_id", False, _has_collective_id),
    Defect("side-effect", "a call with side effects may fail in torch_tpu and SPMD mode", False, _has_side_effect),
    Defect("unsigned", "a product or power may read unsigned operands as signed", False, _has_unsigned_operand),
)


def find_defects(built: BuiltProgram) -> list[Defect]:
    """Return the defects that the program has or may have."""
    if not len(built.program.calls):
        return []
    return [defect for defect in DEFECTS if defect.name not in built.program.fixed_defects and defect.matches(built)]
