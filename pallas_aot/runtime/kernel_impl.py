"""`KernelImpl`, the internal interface of a kernel, which the adapters and the Dynamo integration use."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pallas_aot.payloads.artifacts import ResultTree
from pallas_aot.payloads.errors import UndeclaredCallError
from pallas_aot.runtime.dispatch.binding import Argument, BoundCall, bind_arguments
from pallas_aot.runtime.dispatch.call_cache import Launcher, create_eager_function, create_launcher
from pallas_aot.runtime.torch_ops.internals import pause_jit_trace

if TYPE_CHECKING:
    from pallas_aot.payloads.signatures import Signature
    from pallas_aot.runtime.dispatch.executable import ExecutableResolver, FlatFunction, LocalResolver, Runnable
    from pallas_aot.runtime.dispatch.executable_table import ExecutableTable
    from pallas_aot.runtime.transforms.padding_plan import PaddingPlan
    from pallas_aot.runtime.transforms.pipeline import TransformPipeline, TransformSet

IMPLS_BY_HANDLE: weakref.WeakValueDictionary[str, KernelImpl] = weakref.WeakValueDictionary()
_handle_counter = itertools.count()


class KernelImpl:
    """An executable table with its transforms. It turns a call into a function of flat tensors.

    Attributes:
        table: The executables, which all transformed forms of one kernel share.
        backend: The framework that runs the kernel.
        parameters: The parameters of the JAX function.
        transforms: The arguments of the kernel's transforms, or None if it has none.
        resolver: The resolver for global signatures, after padding.
        local_resolver: The resolver for the signatures of one shard.
        handle: A string that identifies the kernel in a Dynamo graph, which cannot contain a `Kernel`.
        adapter_cache: Values that the adapters compute from this kernel, and that are dropped with it.
    """

    def __init__(self, table: ExecutableTable, pipeline: TransformPipeline | None = None) -> None:
        self.table = table
        self.backend = table.backend
        self.parameters = table.parameters
        self._pipeline = pipeline
        self.transforms: TransformSet | None = pipeline.transforms if pipeline else None
        self.resolver: ExecutableResolver = pipeline.resolver if pipeline else table
        self.local_resolver: LocalResolver = pipeline.local_resolver if pipeline else table
        self.handle = f"{self.resolver.identity}-{next(_handle_counter)}"
        self.adapter_cache: dict[Hashable, Any] = {}
        IMPLS_BY_HANDLE[self.handle] = self

    def bind_arguments(self, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> BoundCall:
        """Bind a call's arguments to the kernel's parameters. Raise CallError if they do not match."""
        with pause_jit_trace():
            return bind_arguments(self.table.name, self.parameters, args, kwargs)

    def get_padded_signature(self, call: BoundCall) -> Signature:
        """Return the global (unsharded) signature of `call` after any padding."""
        padding_plan = self._plan_padding(call)
        return padding_plan.signature if padding_plan else call.signature

    def create_launcher(self, call: BoundCall) -> Launcher:
        """Return a function that runs any eager call that has the same cache key as `call`."""
        result, function = self._create_function(call, is_eager=True)
        return create_launcher(function, call.caller_indices, result)

    def call_through_operator(
        self, args: Sequence[Argument], kwargs: Mapping[str, Argument]
    ) -> tuple[ResultTree, list[torch.Tensor]]:
        """Run a call through torch's dispatcher, and return the result's structure and the flat outputs.

        Tracers, meta tensors and tensor subclasses all need the dispatcher.
        """
        from pallas_aot.runtime.torch_ops.operators import check_operator_inputs

        call = self.bind_arguments(args, kwargs)
        check_operator_inputs(self.resolver, call)
        result, function = self._create_function(call, is_eager=False)
        return result, function(call.tensors)

    def _create_function(self, call: BoundCall, *, is_eager: bool) -> tuple[ResultTree, FlatFunction]:
        """Return the result's structure, and a function that runs `call` with every transform."""
        padding_plan = self._plan_padding(call)
        signature = padding_plan.signature if padding_plan else call.signature
        executable = self._get_executable(signature)
        if is_eager:
            example_inputs = padding_plan.pad_inputs(call.tensors) if padding_plan else call.tensors
            function = create_eager_function(self.resolver, signature, executable, example_inputs)
        else:
            from pallas_aot.runtime.torch_ops.operators import dispatch_through_operator

            function = functools.partial(dispatch_through_operator, self.resolver, signature)
        if self._pipeline:
            function = self._pipeline.wrap_function(function, call.signature, executable, padding_plan)
        return executable.result, function

    def _plan_padding(self, call: BoundCall) -> PaddingPlan | None:
        return self._pipeline.plan_padding(call) if self._pipeline else None

    def _get_executable(self, signature: Signature) -> Runnable:
        """Return the executable for `signature`. In SPMD mode, the error for a miss also suggests sharding."""
        try:
            return self.resolver.get_executable(signature)
        except UndeclaredCallError as error:
            if self.resolver.is_sharded or not self.backend.is_spmd():
                raise
            from pallas_aot.runtime.dispatch.spmd_warning import SHARDING_HINT

            raise UndeclaredCallError(
                f"The shapes below are those of global tensors. {SHARDING_HINT}\n{error}"
            ) from None
