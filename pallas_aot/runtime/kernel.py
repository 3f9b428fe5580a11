"""`Kernel`, the callable that dispatches each call to the executable for its signature.

An eager call tries the most recent guards, then the call cache, and then binds its arguments. A traced call goes
through a `torch.library` operator.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from pallas_aot.payloads.artifacts import ReturnValue, unflatten_result
from pallas_aot.payloads.errors import CallError, GradientError, ShardingError, UndeclaredCallError, UsageError
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.runtime.dispatch.binding import Argument, create_python_signature
from pallas_aot.runtime.dispatch.call_cache import Launcher, can_bypass_dispatcher, extend_cache_key, is_cacheable
from pallas_aot.runtime.dispatch.executable_table import preload_tables
from pallas_aot.runtime.kernel_impl import KernelImpl
from pallas_aot.runtime.torch_ops.internals import OpOverload, is_traced

if TYPE_CHECKING:
    from pallas_aot.runtime.dispatch.guards import GuardCache, GuardedLauncher
    from pallas_aot.runtime.pickling import Reduction, State
    from pallas_aot.runtime.transforms.pipeline import TransformSet
    from pallas_aot.runtime.transforms.specs import Fill, InSpecs, OutSpecs

_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_kernels_by_handle: weakref.WeakValueDictionary[str, Kernel] = weakref.WeakValueDictionary()


class Kernel:
    """A built JAX function. Call it with tensors on the xla or tpu device, as you would have called the function.

    Get a kernel by indexing the result of `load`. It is safe to call from several threads, and can be deep-copied and
    pickled. `sharded`, `padded` and `in_place` combine in any order, and equal arguments return the same kernel.

    Attributes:
        name: The kernel's name in the manifest.
        target: The target that the kernel was built for, such as "v6e/libtpu-0.0.21".
    """

    def __init__(
        self, kernels: Mapping[str, Kernel], impl: KernelImpl, family: dict[Hashable, Kernel] | None = None
    ) -> None:
        self.name = impl.table.name
        self.target = str(impl.table.target)
        # torch reads `__name__` of every object in its namespaces, and a caller may assign a kernel there.
        self.__name__ = self.__qualname__ = self.name
        # `inspect.signature` and `help` read `__signature__` and `__doc__`.
        self.__signature__: inspect.Signature = create_python_signature(impl.parameters)
        self.__doc__ = f"{self.name}{self.__signature__}\n\n{Kernel.__doc__}"
        self._kernels = kernels  # This reference keeps the `Kernels` mapping, and therefore its build server, alive.
        self._impl = impl
        self._get_physical_dtype = impl.backend.get_physical_dtype
        self._launchers: dict[tuple[Hashable, ...], Launcher] = {}
        self._recent_guards: tuple[GuardedLauncher, ...] = ()
        # All transformed forms of one kernel share this dict, whose keys come from `TransformSet.compute_key`.
        self._family: dict[Hashable, Kernel] = {None: self} if family is None else family
        # The results of this kernel's `sharded`, `padded` and `in_place`, which a model may call in every layer.
        self._transform_results: dict[Hashable, Kernel] = {}
        _kernels_by_handle[impl.handle] = self

    def __call__(self, /, *args: Argument, **kwargs: Argument) -> Any:
        """Run the kernel. No tensor is cast, and only a `padded` kernel matches a call to other shapes.

        Args:
            *args: The positional arguments of the JAX function, with tensors in place of arrays.
            **kwargs: The keyword arguments of the JAX function.

        Returns:
            The structure that the JAX function returned: a tensor, or tuples, lists and dicts of tensors and None.

        Raises:
            CallError: The arguments do not bind to the parameters, or a value has an unsupported type.
            UndeclaredCallError: The call's signature was not built, and the load does not build on a miss.
            DeviceError: A tensor is not on the framework's device.
            GradientError: An input requires a gradient that was not built.
            ShardingError: A mesh or a partition spec does not match the call.
            BuildError: A build on a miss failed.
        """
        if _is_compiling():
            from pallas_aot.runtime.torch_ops.dynamo import call_in_graph

            return call_in_graph(self._impl.handle, args, kwargs)
        for guard, launcher in self._recent_guards:
            if tensors := guard(args, kwargs):
                return launcher(tensors)
        return self._call_through_cache(args, kwargs)

    def _call_through_cache(
        self, args: Sequence[Argument], kwargs: Mapping[str, Argument]
    ) -> ReturnValue[torch.Tensor]:
        """Run a call that no recent guard matched, using the cached launcher for its key if there is one."""
        if is_traced():
            return unflatten_result(*self._impl.call_through_operator(args, kwargs))
        key: list[Hashable] = [_is_grad_enabled(), *kwargs]
        tensors: list[torch.Tensor] = []
        try:
            extend_cache_key((*args, *kwargs.values()) if kwargs else args, key, tensors, self._get_physical_dtype)
        except RuntimeError:
            # A tensor on another device or a wrapper tensor has no physical dtype, so the call has no cache key.
            key.clear()
        if launcher := self._launchers.get(tuple(key)):
            self._recent_guards = self._guard_cache.promote_launcher(self._recent_guards, launcher, args, kwargs)
            return launcher(tensors)
        return self._call_uncached(args, kwargs, tuple(key))

    @functools.cached_property
    def _guard_cache(self) -> GuardCache:
        # This import is lazy because a kernel's first call needs no guard.
        from pallas_aot.runtime.dispatch.guards import GuardCache

        return GuardCache(self._impl.backend)

    def _call_uncached(
        self, args: Sequence[Argument], kwargs: Mapping[str, Argument], key: tuple[Hashable, ...]
    ) -> ReturnValue[torch.Tensor]:
        """Bind the arguments, create a launcher, cache it under `key` if possible, and run it."""
        call = self._impl.bind_arguments(args, kwargs)
        if not key or not can_bypass_dispatcher(call, self._impl.backend.DEVICE):
            return unflatten_result(*self._impl.call_through_operator(args, kwargs))
        launcher = self._impl.create_launcher(call)
        if is_cacheable(key):
            self._launchers[key] = launcher
        tensors_by_caller_index = dict(zip(call.caller_indices, call.tensors))
        return launcher([tensors_by_caller_index[index] for index in sorted(tensors_by_caller_index)])

    def operator(self, /, *args: Argument, **kwargs: Argument) -> OpOverload:
        """Return the `torch.library` operator for a call, and register it on first use.

        Args:
            *args: The positional arguments of an example call.
            **kwargs: The keyword arguments of the example call.

        Returns:
            An operator that takes the call's tensors as one list, and returns the outputs as one list. It serves
            every built signature that differs from the example only in sizes. It pads no tensor and updates none in
            place.

        Raises:
            CallError: The arguments do not bind to the parameters, or a value has an unsupported type.
        """
        from pallas_aot.runtime.torch_ops.operators import get_operator_group

        # For an `in_place` kernel, this registers the operator that donates its inputs, which `torch.jit.load` may
        # need.
        operator_group = get_operator_group(self._impl.resolver, self._impl.bind_arguments(args, kwargs).signature)
        transforms = self._impl.transforms
        if transforms and transforms.in_place:
            # The operator of an `in_place` kernel donates tensors, so only a caller that overwrites them may use it.
            return self._get_transformed_kernel(transforms._replace(in_place=None)).operator(*args, **kwargs)
        return operator_group.operators["call"]

    def supports(self, /, *args: Argument, **kwargs: Argument) -> bool:
        """Return whether a call is built, without running it.

        Args:
            *args: The positional arguments of the call. The tensors may be on any device.
            **kwargs: The keyword arguments of the call.

        Returns:
            True if the arguments bind to a declared signature that has every gradient that the call needs.

        Raises:
            BuildError: The load builds on a miss, and building the declared signature failed.
        """
        from pallas_aot.runtime.torch_ops.autograd import needs_gradient

        resolver = self._impl.resolver
        try:
            call = self._impl.bind_arguments(args, kwargs)
            signature = self._impl.get_padded_signature(call)
            if not self._impl.table.has_signature(resolver.to_local_signature(signature).key):
                return False
            needs_gradient(resolver, signature, resolver.get_executable(signature), call.tensors)
        except (CallError, GradientError, ShardingError, UndeclaredCallError):
            return False
        return True

    def payloads(self, /, *args: Argument, **kwargs: Argument) -> list[str]:
        """Return the payloads that a call passes to libtpu, without running it.

        Args:
            *args: The positional arguments of the call. The tensors may be on any device.
            **kwargs: The keyword arguments of the call.

        Returns:
            The `backend_config` of each Mosaic call, in program order, as `_xla_tpu_custom_call` takes it.

        Raises:
            CallError: The arguments do not bind to the parameters, or a value has an unsupported type.
            UndeclaredCallError: The call's signature was not built, and the load does not build on a miss.
        """
        signature = self._impl.get_padded_signature(self._impl.bind_arguments(args, kwargs))
        local_signature = self._impl.resolver.to_local_signature(signature)
        return self._impl.local_resolver.get_executable(local_signature).read_call_payloads()

    def preload(self) -> Kernel:
        """Read and verify every signature now, so that no later call reads the registry.

        Returns:
            This kernel.

        Raises:
            RegistryError: A blob is missing or corrupt, or the registry is unreachable.
            BuildError: The load builds on a miss, and building a declared signature failed.
        """
        preload_tables([self._impl.table])
        return self

    def sharded(self, mesh: Hashable, in_specs: InSpecs, out_specs: OutSpecs) -> Kernel:
        """Return a kernel that applies this one to each shard. The manifest declares the shapes of one shard.

        Args:
            mesh: A `torch_xla.distributed.spmd.Mesh`, or for torch_tpu a `DeviceMesh`.
            in_specs: A partition spec for each tensor, as a list in parameter order or a dict by parameter name. A
                spec has a mesh axis, a tuple of mesh axes or None for each dimension.
            out_specs: The partition spec of the only output, or a list with one for each output.

        Returns:
            A kernel that takes and returns global tensors. Its calls validate the specs.

        Raises:
            ShardingError: This kernel is already sharded, `mesh` has the wrong type, or torch_xla is not in SPMD mode.
        """
        key = "sharded", mesh, repr(in_specs), repr(out_specs)
        if key not in self._transform_results:
            from pallas_aot.runtime.transforms.pipeline import ShardingArguments

            transforms = self._get_transforms()
            if transforms.sharding:
                raise ShardingError(f"{quote_name(self.name)} is already sharded. Call `sharded` only once.")
            sharding = ShardingArguments(mesh, copy.deepcopy(in_specs), copy.deepcopy(out_specs))
            self._transform_results[key] = self._get_transformed_kernel(transforms._replace(sharding=sharding))
        return self._transform_results[key]

    def padded(self, in_specs: InSpecs, out_specs: OutSpecs, fill: Fill = 0) -> Kernel:
        """Return a kernel that pads its inputs up to a built signature, and removes the padding from its outputs.

        The caller is responsible for choosing a padding that does not change the other output values.

        Args:
            in_specs: A spec for each tensor, as a list in parameter order or a dict by parameter name. A spec has a
                name for each dimension to pad, and None for the others. Dimensions with the same name must have the
                same size, and are padded together at their end.
            out_specs: The spec of the only output, or a list with one for each output. A named dimension is
                truncated to the size that it has in the inputs.
            fill: The padding value, or a dict of values by parameter name.

        Returns:
            A kernel that runs the smallest built signature that is large enough for each call.

        Raises:
            UsageError: This kernel is already padded, a parameter name is unknown, or `fill` is not numeric.
        """
        key = "padded", repr((in_specs, out_specs, fill))
        if key not in self._transform_results:
            from pallas_aot.runtime.transforms.pipeline import PaddingArguments

            transforms = self._get_transforms()
            if transforms.padding:
                raise UsageError(f"{quote_name(self.name)} is already padded. Call `padded` only once.")
            padding = copy.deepcopy(PaddingArguments(in_specs, out_specs, fill))
            self._transform_results[key] = self._get_transformed_kernel(transforms._replace(padding=padding))
        return self._transform_results[key]

    def in_place(self, outputs: Mapping[str, int]) -> Kernel:
        """Return a kernel that writes outputs back into its arguments, and may reuse their memory.

        Args:
            outputs: For each tensor to update, the index of the output that it receives, as in `{"cache": 0}`.

        Returns:
            A kernel that overwrites those tensors, and returns them as the corresponding outputs.

        Raises:
            UsageError: This kernel already updates in place, or `outputs` is empty, malformed or repeats an index.
        """
        key = "in_place", repr(outputs)
        if key not in self._transform_results:
            from pallas_aot.runtime.transforms.pipeline import InPlaceArguments

            transforms = self._get_transforms()
            if transforms.in_place:
                raise UsageError(
                    f"{quote_name(self.name)} already updates in place. Pass all tensors to one call of `in_place`."
                )
            in_place = InPlaceArguments(dict(outputs) if isinstance(outputs, Mapping) else outputs)
            self._transform_results[key] = self._get_transformed_kernel(transforms._replace(in_place=in_place))
        return self._transform_results[key]

    def _get_transforms(self) -> TransformSet:
        from pallas_aot.runtime.transforms.pipeline import TransformSet

        return self._impl.transforms or TransformSet()

    def _get_transformed_kernel(self, transforms: TransformSet) -> Kernel:
        """Return this kernel with exactly `transforms` applied. Their arguments must not be mutated afterwards."""
        from pallas_aot.runtime.transforms.pipeline import TransformPipeline

        key = transforms.compute_key()
        if key not in self._family:
            impl = KernelImpl(self._impl.table, TransformPipeline(self._impl.table, transforms))
            self._family.setdefault(key, Kernel(self._kernels, impl, self._family))
        return self._family[key]

    def __deepcopy__(self, memo: dict[int, object]) -> Kernel:
        return self

    def __reduce__(self) -> Reduction:
        from pallas_aot.runtime.pickling import create_reduction

        state: dict[str, object] = {"kernels": self._kernels, "name": self.name}
        transforms = self._get_transforms()
        if sharding := transforms.sharding:
            mesh = self._impl.backend.serialize_mesh(sharding.mesh)
            state["sharded"] = {"mesh": mesh, "in_specs": sharding.in_specs, "out_specs": sharding.out_specs}
        if padding := transforms.padding:
            state["padded"] = {"in_specs": padding.in_specs, "out_specs": padding.out_specs, "fill": padding.fill}
        if in_place := transforms.in_place:
            state["in_place"] = {"outputs": in_place.outputs}
        return create_reduction("kernel", state)

    def __repr__(self) -> str:
        return f"<pallas_aot.Kernel {quote_name(self.name)} for {self.target}>"


def restore_kernel(state: State) -> Kernel:
    """Recreate the kernel whose `__reduce__` returned `state`."""
    kernel: Kernel = state["kernels"][state["name"]]
    if sharding := state.get("sharded"):
        mesh = kernel._impl.backend.deserialize_mesh(sharding["mesh"])
        kernel = kernel.sharded(mesh, sharding["in_specs"], sharding["out_specs"])
    if padding := state.get("padded"):
        kernel = kernel.padded(padding["in_specs"], padding["out_specs"], padding["fill"])
    if in_place := state.get("in_place"):
        kernel = kernel.in_place(in_place["outputs"])
    return kernel


def get_kernel_impl(kernel: Kernel) -> KernelImpl:
    """Return the internal interface of `kernel`, which is not part of the user API."""
    return kernel._impl


def get_kernel_by_handle(handle: str) -> Kernel:
    """Return the kernel with this `handle`. An `allow_in_graph` function can take a handle, but not a `Kernel`."""
    return _kernels_by_handle[handle]


def list_transformed_kernels(kernel: Kernel) -> list[Kernel]:
    """Return the untransformed form of `kernel`, and every transformed form that has been created."""
    return list(kernel._family.values())
