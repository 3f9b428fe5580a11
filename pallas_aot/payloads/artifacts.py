"""The records that are stored for one signature on one target: its programs, its artifact and its check."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, TypeVar

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.serialization import (
    Json,
    encode_json,
    get_decoder,
    parse_registry_data,
    to_json,
    to_json_without_defaults,
)
from pallas_aot.payloads.signatures import TensorSpec

if TYPE_CHECKING:
    from pallas_aot.payloads.mosaic_calls import MosaicCall

T = TypeVar("T")
ProgramKind = Literal["call", "forward", "backward"]  # Selects one of an artifact's programs.
# How an artifact was lowered. "mosaic" has Mosaic payloads, or their translations on the cpu target. "plain" has no
# payload. "reference" is the kernel's reference function. Only release 0.1.0 built "interpreter".
Origin = Literal["mosaic", "plain", "reference", "interpreter"]
ReturnValue: TypeAlias = "T | Sequence[ReturnValue[T]] | Mapping[str | int, ReturnValue[T]] | None"


class MosaicCallList:
    """A program's Mosaic calls in order, decoded lazily because running the program does not need them."""

    def __init__(self, json_calls: Sequence[Json]) -> None:
        self._json_calls = json_calls

    @classmethod
    def from_calls(cls, calls: Iterable["MosaicCall"]) -> "MosaicCallList":
        """Create a list from decoded `MosaicCall` records."""
        return cls([to_json(call) for call in calls])

    @classmethod
    def from_json(cls, data: Json) -> "MosaicCallList":
        """Wrap a JSON array of calls without decoding its elements."""
        if not isinstance(data, list):
            raise TypeError(f"Expected a list of Mosaic calls, got {data}")
        return cls(data)

    def to_json(self) -> Json:
        """Return the JSON array of calls."""
        return self._json_calls

    def __iter__(self) -> Iterator["MosaicCall"]:
        from pallas_aot.payloads.mosaic_calls import MosaicCall

        return (
            parse_registry_data(get_decoder(MosaicCall), call, "The record of a Mosaic call")
            for call in self._json_calls
        )

    def __len__(self) -> int:
        return len(self._json_calls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MosaicCallList) and self._json_calls == other._json_calls

    def __hash__(self) -> int:
        return hash(encode_json(self))

    def __repr__(self) -> str:
        return f"MosaicCallList.from_calls({list(self)})"


class Program(NamedTuple):
    """One lowered XLA computation, and the metadata needed to launch and inspect it.

    Attributes:
        hlo: The blob that contains the serialized `HloModuleProto`.
        calls: The Mosaic custom calls in `hlo`.
        stablehlo: The same module as StableHLO, if it was built for torch_tpu.
        inputs: The parameter types of the StableHLO module.
        outputs: The result types of the StableHLO module.
        devices: The number of devices that the enclosing computation must span, if the program is for a mesh.
        has_side_effects: Whether `hlo` has a call with side effects, which SPMD mode must shard manually.
        barriers: The key of each barrier whose `collective_id` is derived rather than explicit.
        fixed_defects: Defects of earlier releases that this program does not have, although it matches their pattern.
    """

    hlo: BlobRef
    calls: MosaicCallList
    stablehlo: BlobRef | None = None
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    devices: int | None = None
    has_side_effects: bool = False
    barriers: tuple[str, ...] = ()
    fixed_defects: tuple[str, ...] = ()

    def to_json(self) -> Json:
        """Return the JSON form, omitting every field that has its default value."""
        return to_json_without_defaults(self, *self._field_defaults)

    def list_blobs(self) -> list[BlobRef]:
        """Return the references to the HLO module and, if present, the StableHLO module."""
        return [field for field in self if isinstance(field, BlobRef)]

    def extract_payloads(self, hlo: bytes) -> list[str]:
        """Return the `backend_config` of each Mosaic call, sliced from the serialized module `hlo`."""
        return [hlo[call.start : call.end].decode() for call in self.calls]


class ResultContainer(NamedTuple):
    """A tuple, list or dict in a function's return value.

    Attributes:
        kind: "tuple", "list" or "dict".
        items: The elements, or the values of a dict.
        keys: The keys of a dict, in the order of `items`.
    """

    kind: str
    items: tuple["ResultTree", ...]
    keys: tuple[str | int, ...] = ()

    def to_json(self) -> Json:
        """Return `[kind, items]`, where each item of a dict is a `[key, value]` pair."""
        items = [item.to_json() if isinstance(item, ResultContainer) else item for item in self.items]
        return [self.kind, [list(pair) for pair in zip(self.keys, items)] if self.kind == "dict" else items]

    @classmethod
    def from_json(cls, data: Json) -> "ResultContainer":
        """Decode the form that `to_json` returns, or raise ValueError."""

        def decode_item(value: Json) -> ResultTree:
            return value if value is None or isinstance(value, int) else cls.from_json(value)

        match data:
            case ["tuple" | "list" as kind, list(items)]:
                return cls(kind, tuple(map(decode_item, items)))
            case ["dict", list(pairs)]:
                return cls("dict", tuple(decode_item(value) for _, value in pairs), tuple(key for key, _ in pairs))
        raise ValueError(f"Expected a tuple, list or dict in the result structure, got {data}")


# The structure of a function's return value, with each tensor replaced by its output index.
ResultTree = int | ResultContainer | None


def unflatten_result(result: ResultTree, outputs: Sequence[T]) -> "ReturnValue[T]":
    """Return the function's return value, by replacing each index in `result` with that element of `outputs`."""
    if isinstance(result, int):
        return outputs[result]
    if result is None:
        return None
    values = [unflatten_result(item, outputs) for item in result.items]
    if result.kind == "dict":
        return dict(zip(result.keys, values))
    return values if result.kind == "list" else tuple(values)


class Gradient(NamedTuple):
    """The forward and backward programs of a differentiable kernel.

    Attributes:
        forward: Maps the inputs to the outputs followed by the `saved` tensors.
        backward: Maps the residuals followed by the cotangents to the gradients.
        inputs: The indices of the inputs that get a gradient.
        outputs: The indices of the outputs that take a cotangent.
        saved: The types of the extra tensors that `forward` returns for `backward`.
        residuals: The leading arguments of `backward`, as indices into inputs + outputs + saved.
    """

    forward: Program
    backward: Program
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    saved: tuple[TensorSpec, ...]
    residuals: tuple[int, ...]


class Artifact(NamedTuple):
    """The build result for one signature on one target.

    Attributes:
        origin: How the function was lowered.
        call: The program that runs when no gradient is required.
        outputs: The types of the flattened outputs.
        result: The structure of the return value, with indices into `outputs` as leaves.
        gradient: The forward and backward programs, if they were built.
    """

    origin: Origin
    call: Program
    outputs: tuple[TensorSpec, ...]
    result: ResultTree
    gradient: Gradient | None = None

    def get_programs(self) -> dict[ProgramKind, Program]:
        """Return the call program and any gradient programs, by kind."""
        if self.gradient is None:
            return {"call": self.call}
        return {"call": self.call, "forward": self.gradient.forward, "backward": self.gradient.backward}

    def map_programs(self, transform: Callable[[Program], Program]) -> "Artifact":
        """Return a copy in which `transform` has been applied once to each distinct program."""
        # A forward program that saves no residuals is often equal to the `call` program, so transform it once.
        transform = functools.cache(transform)
        gradient = self.gradient and self.gradient._replace(
            forward=transform(self.gradient.forward), backward=transform(self.gradient.backward)
        )
        return self._replace(call=transform(self.call), gradient=gradient)

    def list_blobs(self) -> list[BlobRef]:
        """Return the references to the modules of all programs."""
        return [ref for program in self.get_programs().values() for ref in program.list_blobs()]


class Check(NamedTuple):
    """The data that `doctor --run` and `verify --run` need in addition to the artifact.

    Attributes:
        reference: The built reference implementation, if the kernel has one.
        sample: A program with no parameters that generates valid inputs.
        sampled: The indices of the inputs that `sample` returns.
        tolerance: The relative error allowed, which overrides the default of each dtype.
    """

    reference: Artifact | None = None
    sample: Program | None = None
    sampled: tuple[int, ...] = ()
    tolerance: float | None = None

    def to_json(self) -> Json:
        """Return the JSON form, omitting `tolerance` if it is unset."""
        return to_json_without_defaults(self, "tolerance")

    def list_blobs(self) -> list[BlobRef]:
        """Return the references to the modules of `reference` and `sample`."""
        return [ref for record in (self.reference, self.sample) if record for ref in record.list_blobs()]
