"""The set of transforms that a kernel has, and their application in a fixed order.

Whichever of `padded`, `sharded` and `in_place` was called first, a call passes through these steps:

1. Padding, which pads the inputs and later unpads the outputs. Each shard is padded separately.
2. Sharding, which splits the inputs and later assembles the outputs.
3. The executable, which may donate the inputs that are updated in place.
4. The in-place update, which writes the unpadded global outputs into the caller's tensors.

Sharding and donation change the programs that run, and therefore the operators. They wrap the executable table.
Padding and the update are ordinary torch operations. They wrap a function of flat tensors, which is the executable in
an eager call and its operator in a traced one.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pallas_aot.payloads.signatures import Signature
    from pallas_aot.runtime.dispatch.binding import BoundCall
    from pallas_aot.runtime.dispatch.executable import ExecutableResolver, FlatFunction, LocalResolver, Runnable
    from pallas_aot.runtime.dispatch.executable_table import ExecutableTable
    from pallas_aot.runtime.transforms.in_place import InPlaceTransform
    from pallas_aot.runtime.transforms.padding import PaddingTransform
    from pallas_aot.runtime.transforms.padding_plan import PaddingPlan
    from pallas_aot.runtime.transforms.specs import Fill, InSpecs, OutSpecs


class ShardingArguments(NamedTuple):
    """The arguments of `Kernel.sharded`."""

    mesh: Hashable
    in_specs: InSpecs
    out_specs: OutSpecs


class PaddingArguments(NamedTuple):
    """The arguments of `Kernel.padded`."""

    in_specs: InSpecs
    out_specs: OutSpecs
    fill: Fill


class InPlaceArguments(NamedTuple):
    """The arguments of `Kernel.in_place`."""

    outputs: Mapping[str, int]


class TransformSet(NamedTuple):
    """The arguments of each transform of a kernel, or None for a transform that the kernel does not have."""

    sharding: ShardingArguments | None = None
    padding: PaddingArguments | None = None
    in_place: InPlaceArguments | None = None

    def compute_key(self) -> Hashable:
        """Return a key that is equal for equal sets, or None for the empty set. Specs may be lists or dicts."""
        if not any(self):
            return None
        sharding = self.sharding
        sharding_key = (sharding.mesh, repr(sharding.in_specs), repr(sharding.out_specs)) if sharding else None
        return sharding_key, repr(self.padding), repr(self.in_place)


class TransformPipeline:
    """A `TransformSet` that has been validated against one executable table.

    Attributes:
        transforms: The arguments from which the pipeline was created.
        local_resolver: The resolver for the signatures of one shard.
        resolver: The resolver for global signatures, after padding.
    """

    def __init__(self, table: ExecutableTable, transforms: TransformSet) -> None:
        """Validate `transforms`. The module of each transform is imported only if the set has that transform."""
        self.transforms = transforms
        self.local_resolver: LocalResolver = table
        self._in_place: InPlaceTransform | None = None
        if transforms.in_place:
            from pallas_aot.runtime.transforms.in_place import InPlaceTransform

            self._in_place = InPlaceTransform(table, transforms.in_place.outputs)
            self.local_resolver = self._in_place
        self.resolver: ExecutableResolver = self.local_resolver
        if transforms.sharding:
            from pallas_aot.runtime.transforms.sharding import ShardedExecutableTable

            self.resolver = ShardedExecutableTable(self.local_resolver, *transforms.sharding)
        self._padding: PaddingTransform | None = None
        if transforms.padding:
            from pallas_aot.runtime.transforms.padding import PaddingTransform

            self._padding = PaddingTransform(table, self.resolver, *transforms.padding)

    def plan_padding(self, call: BoundCall) -> PaddingPlan | None:
        """Return the plan for padding `call` to a built signature, or None if the kernel is not padded."""
        return self._padding.plan_call(call) if self._padding else None

    def wrap_function(
        self, function: FlatFunction, signature: Signature, executable: Runnable, padding_plan: PaddingPlan | None
    ) -> FlatFunction:
        """Add the padding and the in-place update to `function`, which runs `executable` for a call of `signature`."""
        if padding_plan:
            function = padding_plan.wrap_function(function, executable.outputs)
        if self._in_place:
            function = self._in_place.wrap_function(function, signature)
        return function
