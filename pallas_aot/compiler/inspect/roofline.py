"""The roofline of a Mosaic call: the time that its FLOPs and its HBM bytes need at the chip's peak rates."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from pallas_aot.compiler.inspect.messages import CallWork, CountRange, Counts
from pallas_aot.payloads.mosaic_calls import MosaicCall
from pallas_aot.payloads.targets import Chip

PEAK_RATE_SOURCE = "jax 0.12.2, jax/_src/tpu_info.py"


class PeakRates(NamedTuple):
    """The peak rates of one TensorCore, per second. A rate is 0 for a type that the matrix units do not support."""

    hbm_bytes: float
    bf16_flops: float
    int8_flops: float = 0
    fp8_flops: float = 0
    int4_flops: float = 0

    def get_flop_rate(self, dtype: str) -> float:
        """Return the highest rate of a product whose wider operand is `dtype`.

        A narrow type that the units do not support is widened to the fastest type that can represent it. An f32
        product takes at least one bf16 pass.
        """
        if dtype.startswith(("i2", "i4", "f4")):
            return max(self.int4_flops, self.int8_flops, self.fp8_flops, self.bf16_flops)
        if dtype == "i8":
            return self.int8_flops or self.bf16_flops
        if dtype.startswith("f8"):
            return self.fp8_flops or self.bf16_flops
        return self.bf16_flops


# The figures of `PEAK_RATE_SOURCE`, which divides a chip's rates among its two TensorCores.
PEAK_RATES = {
    "v4": PeakRates(1.23e12 / 2, 2.75e14 / 2),
    "v5e": PeakRates(8.2e11, 1.97e14, int8_flops=3.94e14, int4_flops=7.88e14),
    "v5p": PeakRates(2.46e12 / 2, 4.59e14 / 2, int8_flops=9.18e14 / 2, int4_flops=1.84e15 / 2),
    "v6e": PeakRates(1.64e12, 9.2e14, int8_flops=1.84e15, fp8_flops=9.2e14, int4_flops=3.68e15),
    "v7x": PeakRates(7.4e12 / 2, 2.31e15 / 2, fp8_flops=4.6e15 / 2),
    "v8i": PeakRates(8.6e12 / 2, 1.101e15 / 2, fp8_flops=8.808e15 / 2),
    "v8t": PeakRates(6.4e12, 9.961e14, int8_flops=9.961e14, fp8_flops=5.9769e15, int4_flops=1.19538e16),
}


class TimeBound(NamedTuple):
    """The time that some counts need if the matrix units and HBM both run at their peak rates, and overlap fully."""

    compute_seconds: float
    memory_seconds: float

    @property
    def seconds(self) -> float:
        """The lower bound on the time."""
        return max(self)

    @property
    def limited_by(self) -> Literal["compute", "memory"]:
        """The resource that sets the bound."""
        return "compute" if self.compute_seconds > self.memory_seconds else "memory"


class Roofline(NamedTuple):
    """The counted `work` of `call`, and the rates that bound its time on `chip`."""

    work: CallWork
    call: MosaicCall
    chip: Chip

    @property
    def core_count(self) -> int:
        """The number of TensorCores that share the call. A device with two splits only a parallel grid axis."""
        axes = zip(self.call.grid, self.call.semantics)
        is_split = any(size != 1 and semantics.endswith("parallel") for size, semantics in axes)
        return self.chip.core_count if is_split else 1

    @property
    def hbm_rate(self) -> float:
        """The device's peak HBM bandwidth in bytes per second. One core is assumed to be able to use all of it."""
        return PEAK_RATES[self.chip.name].hbm_bytes * self.chip.core_count

    @property
    def flop_rates(self) -> dict[str, float]:
        """The peak FLOPs per second of the call's cores, for each operand type of its matrix products."""
        rates = PEAK_RATES[self.chip.name]
        return {dtype: rates.get_flop_rate(dtype) * self.core_count for dtype in self.work.counts.matrix_flops}

    def compute_minimum_bound(self, counts: Counts) -> TimeBound:
        """Return the bound for the smallest values of `counts`, which holds for all inputs."""
        return self._compute_bound(counts, "minimum")

    def compute_maximum_bound(self, counts: Counts) -> TimeBound | None:
        """Return the bound for the largest values of `counts`, or None if one of them has no limit."""
        ranges = [*counts.matrix_flops.values(), counts.hbm_read_bytes, counts.hbm_written_bytes]
        return None if add_ranges(ranges).maximum is None else self._compute_bound(counts, "maximum")

    def _compute_bound(self, counts: Counts, end: Literal["minimum", "maximum"]) -> TimeBound:
        flop_rates = self.flop_rates
        compute_seconds = sum(getattr(flops, end) / flop_rates[dtype] for dtype, flops in counts.matrix_flops.items())
        byte_count = getattr(add_ranges([counts.hbm_read_bytes, counts.hbm_written_bytes]), end)
        return TimeBound(float(compute_seconds), byte_count / self.hbm_rate)


def add_ranges(ranges: Iterable[CountRange]) -> CountRange:
    """Return the range of a sum of counts."""
    total = CountRange(0, 0)
    for minimum, maximum in ranges:
        is_unbounded = maximum is None or total.maximum is None
        total = CountRange(total.minimum + minimum, None if is_unbounded else (total.maximum or 0) + (maximum or 0))
    return total
