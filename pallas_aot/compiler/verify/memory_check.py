"""The memory check, which compares a Mosaic call's buffer sizes with the chip's VMEM and SMEM limits.

The totals are lower bounds: they exclude tile padding, spills and the compiler's own scratch memory.
"""

from typing import NamedTuple

from pallas_aot.compiler.protocol import FAILED, NOT_RUN, PASSED, UNDECIDED, CheckResult
from pallas_aot.payloads.formatting import format_byte_size
from pallas_aot.payloads.mosaic_calls import MosaicCall
from pallas_aot.payloads.targets import CHIPS, Chip

_MAX_DEFAULT_VMEM_LIMIT = max(chip.default_vmem_limit or 0 for chip in CHIPS.values())


class MemoryUsage(NamedTuple):
    """A Mosaic call's usage of one memory space.

    Attributes:
        space: "VMEM" or "SMEM".
        used_bytes: A lower bound on the usage.
        limit_bytes: The limit that is expected to apply.
        limit_source: Where that limit comes from, for messages.
        hint: The suggestion to show if the limit is exceeded.
        hard_limit_bytes: The usage above which the call is certain not to fit.
    """

    space: str
    used_bytes: int
    limit_bytes: int
    limit_source: str
    hint: str
    hard_limit_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.space} at least {format_byte_size(self.used_bytes)} of {format_byte_size(self.limit_bytes)} "
            f"({self.limit_source})"
        )


class _VmemLimit(NamedTuple):
    """The VMEM limit that is expected to apply, the usage above which a call is certain to fail, and their source."""

    expected_bytes: int
    hard_bytes: int
    source: str


def check_memory(call: MosaicCall, chip: Chip, default_vmem_limit: int | None) -> CheckResult:
    """Return whether `call` fits on `chip`. Usage between the expected limit and the hard limit is undecided."""
    if call.sparsecore:
        return CheckResult(NOT_RUN, "SparseCore memory is not accounted for")
    usages = compute_memory_usage(call, chip, default_vmem_limit)
    exceeded = [usage for usage in usages if usage.used_bytes > usage.limit_bytes]
    if not exceeded:
        return CheckResult(PASSED, "; ".join(map(str, usages)))
    is_certain = any(usage.used_bytes > usage.hard_limit_bytes for usage in exceeded)
    detail = " ".join(f"The call needs {usage}. {usage.hint}" for usage in exceeded)
    return CheckResult(FAILED if is_certain else UNDECIDED, detail)


def compute_memory_usage(call: MosaicCall, chip: Chip, default_vmem_limit: int | None = None) -> list[MemoryUsage]:
    """Return the VMEM and SMEM usage of `call`. `default_vmem_limit` overrides the chip's default limit."""
    buffers = call.buffers
    output_indices = [index for index, buffer in enumerate(buffers) if buffer.role == "output"]
    # An output that aliases an entire input may share that input's buffer, so it is not counted.
    aliased_indices = {
        output_indices[index]
        for _, index in call.aliases
        if buffers[output_indices[index]].block == buffers[output_indices[index]].array
    }

    def sum_buffer_bytes(space: str) -> int:
        return sum(
            buffer.bytes * buffer.copies
            for index, buffer in enumerate(buffers)
            if buffer.space == space and index not in aliased_indices
        )

    limit = _get_vmem_limit(call, chip, default_vmem_limit)
    vmem_bytes = sum_buffer_bytes("vmem") + call.scoped_vmem
    hint = "Use smaller blocks, or raise vmem_limit_bytes." if vmem_bytes <= chip.vmem_bytes else "Use smaller blocks."
    vmem_usage = MemoryUsage("VMEM", vmem_bytes, limit.expected_bytes, limit.source, hint, limit.hard_bytes)
    smem_usage = MemoryUsage(
        space="SMEM",
        used_bytes=sum_buffer_bytes("smem"),
        limit_bytes=chip.smem_bytes,
        limit_source=f"the capacity of {chip.name}",
        hint="Pass fewer scalars.",
        hard_limit_bytes=chip.smem_bytes,
    )
    return [vmem_usage, smem_usage]


def _get_vmem_limit(call: MosaicCall, chip: Chip, default_vmem_limit: int | None) -> _VmemLimit:
    """Return the first limit that is set: the call's own, `default_vmem_limit`, or libtpu's default for `chip`."""
    if call.vmem_limit is not None:
        limit = _VmemLimit(call.vmem_limit, call.vmem_limit, "its vmem_limit_bytes")
    elif default_vmem_limit:
        limit = _VmemLimit(default_vmem_limit, default_vmem_limit, "--scoped-vmem-kib")
    elif chip.default_vmem_limit is not None:
        # libtpu's default VMEM limits are known only from reports, so fail only above the largest default of any chip.
        limit = _VmemLimit(chip.default_vmem_limit, _MAX_DEFAULT_VMEM_LIMIT, f"the default limit on {chip.name}")
    else:
        source = f"the default limit on earlier chips, as that of {chip.name} is unknown"
        limit = _VmemLimit(_MAX_DEFAULT_VMEM_LIMIT, chip.vmem_bytes, source)
    hard_bytes = min(limit.hard_bytes, chip.vmem_bytes)
    if limit.expected_bytes >= chip.vmem_bytes:
        return _VmemLimit(chip.vmem_bytes, hard_bytes, f"the capacity of {chip.name}")
    return limit._replace(hard_bytes=hard_bytes)
