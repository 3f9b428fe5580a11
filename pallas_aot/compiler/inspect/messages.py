"""The messages between `inspect` and the process that analyzes payloads."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pallas_aot.payloads.mosaic_calls import MosaicCall

# A part of a kernel whose effect on the counts may depend on values that the payload does not contain.
Construct = Literal["grid size", "index map", "loop", "branch", "DMA size", "revisited output"]


class AnalysisRequest(NamedTuple):
    """A payload to analyze: the stored record of its call, and its `backend_config` as JSON text."""

    call: MosaicCall
    config: str


class CountRange(NamedTuple):
    """The inclusive bounds of a count over all inputs. A `maximum` of None means that the payload sets no limit."""

    minimum: int
    maximum: int | None


class Counts(NamedTuple):
    """The work of a call, or of one iteration of a loop.

    Attributes:
        matrix_flops: The FLOPs of matrix products, by the element type of the wider operand, such as "bf16".
        hbm_read_bytes: The bytes that block fetches and DMAs read from HBM.
        hbm_written_bytes: The bytes that block write-backs and local DMAs write to HBM.
        remote_bytes: The bytes that DMAs send to other devices.
    """

    matrix_flops: Mapping[str, CountRange]
    hbm_read_bytes: CountRange
    hbm_written_bytes: CountRange
    remote_bytes: CountRange


class DataDependency(NamedTuple):
    """A kind of construct whose counts depend on data, and the sources of that data, such as "operand 1"."""

    construct: Construct
    sources: tuple[str, ...]


class DynamicLoop(NamedTuple):
    """A loop or a grid whose trip count depends on data.

    Attributes:
        name: "grid axis 1", or "loop 2" for the second such loop in the payload.
        counts: The work of one iteration, including that of nested loops and of the other grid axes.
    """

    name: str
    counts: Counts


class CallWork(NamedTuple):
    """The work of one execution of a Mosaic call, and the reasons why its counts are ranges."""

    counts: Counts
    dependencies: tuple[DataDependency, ...]
    dynamic_loops: tuple[DynamicLoop, ...]


class AnalysisFailure(NamedTuple):
    """The reason why a payload was not analyzed."""

    reason: str


class CallAnalysis(NamedTuple):
    """The analysis of one payload.

    Attributes:
        index_maps: The text of each block's index map, by the buffer's label.
        work: The counted work, or the reason why it was not counted.
    """

    index_maps: Mapping[str, str]
    work: CallWork | AnalysisFailure


def list_buffer_labels(call: MosaicCall) -> list[str]:
    """Return the label of each buffer of `call`, such as "operand 2". Dynamic grid sizes are the first operands."""
    next_indices = {"operand": call.grid.count(None), "output": 0, "scratch": 0}
    labels = []
    for buffer in call.buffers:
        category = buffer.role if buffer.role in next_indices else "operand"
        labels.append(f"{category} {next_indices[category]}")
        next_indices[category] += 1
    return labels
