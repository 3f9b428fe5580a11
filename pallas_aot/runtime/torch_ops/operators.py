"""Registration of each kernel's `torch.library` operators, with their fake, autograd and `vmap` implementations.

Calls that differ only in sizes share one `OperatorGroup`, so that one compiled graph with a dynamic dimension can serve
them all.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import torch

from pallas_aot.payloads.artifacts import ProgramKind
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import CallError, DeviceError, ShardingError, UndeclaredCallError
from pallas_aot.payloads.formatting import pluralize, quote_name
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.signatures import Signature
from pallas_aot.runtime.dispatch.binding import (
    TORCH_DTYPES,
    BoundCall,
    Size,
    check_tensor_devices,
    get_size_hint,
    get_tensor_spec,
)
from pallas_aot.runtime.dispatch.executable import (
    NAMESPACE,
    CompositeExecutable,
    ExecutableResolver,
    Runnable,
    get_output_specs,
    to_operator_identifier,
)
from pallas_aot.runtime.dispatch.executable_table import erase_sizes
from pallas_aot.runtime.dispatch.spmd_warning import warn_if_gathered
from pallas_aot.runtime.torch_ops.autograd import (
    BackwardOperatorFunction,
    OperatorFunction,
    is_autograd_recording,
    needs_gradient,
)
from pallas_aot.runtime.torch_ops.donation import UPDATED_TENSOR_INDICES
from pallas_aot.runtime.torch_ops.internals import (
    OpOverload,
    dispatch_below_autograd,
    is_fake_tensor,
    is_functional_tensor,
    is_make_fx_tracing_real_tensors,
)
from pallas_aot.runtime.torch_ops.shape_inference import ShapeFunction, infer_shape_function


class VmapInfo(Protocol):
    """The information about the batch that torch passes to a `vmap` rule."""

    batch_size: int


def run_per_batch_element(
    operator: OpOverload,
    batch: VmapInfo,
    in_dims: Sequence[Sequence[int | None]],
    tensors: list[torch.Tensor],
    *sizes: list[int],
) -> tuple[list[torch.Tensor], list[int]]:
    """Call `operator` once for each batch element, and return the stacked outputs and their batch dimensions.

    This is the rule for `torch.library.register_vmap`.
    """
    # An empty batch makes one call, for the shapes of the outputs, and keeps none of its values.
    call_count = batch.batch_size or 1
    slices_per_input = [
        [tensor] * call_count if dim is None else _unbind_batch(tensor, dim) for tensor, dim in zip(tensors, in_dims[0])
    ]
    for index in UPDATED_TENSOR_INDICES.get(operator.name(), ()):
        # The calls for all batch elements read this unbatched tensor, so each donates a clone.
        if in_dims[0][index] is None:
            slices_per_input[index] = [tensor.clone() for tensor in slices_per_input[index]]
    outputs_per_call = [operator(list(call_inputs), *sizes) for call_inputs in zip(*slices_per_input)]
    outputs = [torch.stack(output_slices) for output_slices in zip(*outputs_per_call)]
    if not batch.batch_size:
        outputs = [output[:0] for output in outputs]
    return outputs, [0] * len(outputs)


def _unbind_batch(tensor: torch.Tensor, dim: int) -> Sequence[torch.Tensor]:
    """Split `tensor` along `dim`. An empty batch yields one slice of zeros, as a sum so that autograd tracks it."""
    return tensor.unbind(dim) if tensor.shape[dim] else [tensor.sum(dim, dtype=tensor.dtype)]


# The residuals may not determine the input sizes of the forward pass, so the backward operator takes them as `sizes`.
_SCHEMA_PARAMETERS: dict[ProgramKind, str] = {
    "call": "Tensor[] tensors",
    "forward": "Tensor[] tensors",
    "backward": "Tensor[] tensors, SymInt[] sizes",
}
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_operator_groups: dict[str, "OperatorGroup"] = {}
_registration_lock = threading.RLock()
# torch looks up an operator's name while defining it. That lookup must not start the registration again.
_started_group_names: set[str] = set()


def _compute_group_name(resolver: ExecutableResolver, size_erased_signature: Signature) -> str:
    digest = BlobRef.from_content(encode_json([resolver.identity, size_erased_signature.key])).digest
    return f"{to_operator_identifier(resolver.name)}_{digest[:20]}"


def restore_operator_group(name: str, candidates: Iterable[tuple[ExecutableResolver, Signature]]) -> bool:
    """Register the operator group called `name`. Return False if none of `candidates` has a group of that name."""
    with _registration_lock:
        if name in _started_group_names:
            return True
    for resolver, signature in candidates:
        if _compute_group_name(resolver, erase_sizes(signature)) == name:
            get_operator_group(resolver, signature)
            return True
    return False


def get_operator_group(resolver: ExecutableResolver, signature: Signature) -> "OperatorGroup":
    """Return the operator group that serves `signature`, and register it on first use."""
    size_erased_signature = erase_sizes(signature)
    name = _compute_group_name(resolver, size_erased_signature)
    with _registration_lock:
        if name not in _operator_groups:
            resolver.backend.prepare_operators(NAMESPACE)
            _started_group_names.add(name)
            _operator_groups[name] = OperatorGroup(name, resolver, size_erased_signature)
    # Operator groups with equal names have equal payloads, so switch to the latest resolver. The registry of the first
    # may have been deleted.
    _operator_groups[name].resolver = resolver
    return _operator_groups[name]


def check_operator_inputs(resolver: ExecutableResolver, call: BoundCall) -> None:
    """Validate the caller's tensors, before any padding, for a call of `dispatch_through_operator`."""
    check_tensor_devices(resolver.name, call.signature, call.tensors, resolver.backend.DEVICE)
    check_make_fx_inputs(resolver.name, call.tensors)
    # DTensor is matched by name: importing the class is slow, and torch_xla's subclass counts as a regular tensor.
    if not resolver.is_sharded and any(type(tensor).__name__ == "DTensor" for tensor in call.tensors):
        raise ShardingError(
            f"{quote_name(resolver.name)} got a DTensor. Call `kernel.sharded(...)`, or pass `tensor.to_local()`."
        )
    if not resolver.backend.COMPILES_EACH_SIZE:
        for size in _flatten_sizes(call.tensors):
            if isinstance(size, torch.SymInt):
                int(size)  # Converting a SymInt to int installs a guard, so each size compiles a separate graph.


def check_make_fx_inputs(kernel_name: str, tensors: Sequence[torch.Tensor]) -> None:
    """Raise DeviceError if `make_fx` is tracing real xla tensors.

    torch_xla unwraps its tensors before `make_fx` sees them, so the graph would store every input as a constant.
    """
    if not is_make_fx_tracing_real_tensors():
        return
    for tensor in map(torch.func.debug_unwrap, tensors):
        if tensor.is_xla and is_functional_tensor(tensor) and not is_fake_tensor(tensor):
            raise DeviceError(
                f"make_fx cannot trace real xla tensors: the graph would store the inputs of {quote_name(kernel_name)} "
                'as constants. Pass `tracing_mode="fake"` or `pre_dispatch=True`.'
            )


def dispatch_through_operator(
    resolver: ExecutableResolver, signature: Signature, tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Call the kernel through torch's dispatcher, where tracers, transforms and tensor subclasses can intercept it."""
    executable = resolver.get_executable(signature)
    if isinstance(executable, CompositeExecutable):
        return executable.apply(tensors)
    return get_operator_group(resolver, signature).operators["call"](list(tensors))


def _flatten_sizes(tensors: Sequence[torch.Tensor]) -> list[Size]:
    return [size for tensor in tensors for size in tensor.shape]


class OperatorGroup:
    """The call, forward and backward operators for all signatures of a kernel that differ only in sizes."""

    def __init__(self, name: str, resolver: ExecutableResolver, size_erased_signature: Signature) -> None:
        self.resolver = resolver
        self._size_erased_signature = size_erased_signature
        self._tensor_count = len(size_erased_signature.get_tensor_specs())
        self._shape_functions: set[ShapeFunction] = set()
        self.operators = {kind: self._register_operator(name, kind) for kind in _SCHEMA_PARAMETERS}
        if updated_indices := resolver.get_updated_indices(size_erased_signature):
            UPDATED_TENSOR_INDICES[self.operators["call"].name()] = updated_indices

    def _register_operator(self, group_name: str, kind: ProgramKind) -> OpOverload:
        """Define the operator of the program `kind`, with its real, fake, autograd and `vmap` implementations."""
        name = group_name if kind == "call" else f"{group_name}_{kind}"
        _library.define(f"{name}({_SCHEMA_PARAMETERS[kind]}) -> Tensor[]")
        _library.impl(name, functools.partial(self._run_real, kind), "CompositeExplicitAutograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", functools.partial(self._run_fake, kind), lib=_library)
        operator = getattr(getattr(torch.ops, NAMESPACE), name).default
        if kind == "backward":
            _library.impl(name, self._run_backward_autograd, "Autograd")
        else:
            _library.impl(name, functools.partial(self._run_autograd, kind), "Autograd")
        torch.library.register_vmap(operator, functools.partial(run_per_batch_element, operator), lib=_library)
        return operator

    def _reconstruct_signature(self, tensors: Sequence[torch.Tensor], sizes: Sequence[Size] | None) -> Signature:
        """Return the concrete signature, from `tensors` or, for the backward pass, from the forward input `sizes`."""
        if sizes is None:
            if len(tensors) != self._tensor_count:
                expected_count = pluralize(self._tensor_count, "tensor")
                raise CallError(
                    f"This operator of {quote_name(self.resolver.name)} takes {expected_count}, but got {len(tensors)}."
                )
            specs = iter(map(get_tensor_spec, tensors))
            return self._size_erased_signature.map_tensors(lambda _: next(specs))
        size_hints = map(get_size_hint, sizes)
        return self._size_erased_signature.map_tensors(
            lambda input_spec: input_spec._replace(shape=tuple(itertools.islice(size_hints, len(input_spec.shape))))
        )

    def _run_real(
        self, kind: ProgramKind, tensors: list[torch.Tensor], sizes: list[int] | None = None
    ) -> list[torch.Tensor]:
        signature = self._reconstruct_signature(tensors, sizes)
        executable = self.resolver.get_executable(signature)
        backend = self.resolver.backend
        if sizes is None:
            check_tensor_devices(self.resolver.name, signature, tensors, backend.DEVICE)
            if backend.is_spmd():
                warn_if_gathered(self.resolver, executable, tensors)
            if self._shape_functions:
                self._check_shape_functions(signature, executable, _flatten_sizes(tensors))
        return executable.run_program(kind, [*map(backend.cast_to_logical_dtype, tensors)])

    def _check_shape_functions(self, signature: Signature, executable: Runnable, sizes: list[int]) -> None:
        """Raise UndeclaredCallError if a compiled graph accepts `sizes`, but expects other output shapes."""
        for shape_function in self._shape_functions:
            if shape_function.program_kind == "forward" and shape_function.accepts_sizes(sizes):
                executable.ensure_built("forward")
            if shape_function.is_violated_by(sizes, executable):
                raise UndeclaredCallError(
                    f"{quote_name(self.resolver.name)} was compiled before this size was built, and its output shapes "
                    f"differ from those that the compiled graph expects. Declare this signature:\n{signature.to_yaml()}"
                )

    def _run_fake(
        self, kind: ProgramKind, tensors: list[torch.Tensor], sizes: list[Size] | None = None
    ) -> list[torch.Tensor]:
        signature = self._reconstruct_signature(tensors, sizes)
        executable = self.resolver.get_executable(signature)
        # The output shapes of the forward and backward programs are in the gradient metadata, so build it first.
        if kind != "call":
            executable.ensure_built(kind)
        if sizes is not None:
            assert executable.gradient
            remaining_sizes = iter(sizes)
            input_types = [
                (input_spec.dtype, [*itertools.islice(remaining_sizes, len(input_spec.shape))])
                for input_spec in signature.get_tensor_specs().values()
            ]
            output_types = [input_types[index] for index in executable.gradient.inputs]
        else:
            specs = get_output_specs(executable, kind)
            shapes = [list(spec.shape) for spec in specs]
            input_sizes = _flatten_sizes(tensors)
            if any(isinstance(size, torch.SymInt) for size in input_sizes):
                shape_function = infer_shape_function(self.resolver, signature, kind, input_sizes)
                shapes = shape_function.compute_shapes(input_sizes)
                # Keep the shape function, to check it against sizes that are later built on a miss.
                if self.resolver.build_client:
                    self._shape_functions = self._shape_functions | {shape_function}
            output_types = [(spec.dtype, shape) for spec, shape in zip(specs, shapes)]
        device = tensors[0].device if tensors else torch.device(self.resolver.backend.DEVICE, 0)
        return [torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device) for dtype, shape in output_types]

    def _run_autograd(self, kind: ProgramKind, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        signature = self._reconstruct_signature(tensors, None)
        executable = self.resolver.get_executable(signature)
        if not needs_gradient(self.resolver, signature, executable, tensors):
            return _call_below_autograd(self.operators[kind], tensors)
        runnable = _OperatorRunnable(self.operators, executable, _flatten_sizes(tensors))
        outputs_and_residuals = OperatorFunction.apply_at_current_level(runnable, *tensors)
        return outputs_and_residuals[: len(get_output_specs(executable, kind))]

    def _run_backward_autograd(self, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
        def run_backward_operator(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return _call_below_autograd(self.operators["backward"], tensors, sizes)

        if is_autograd_recording(self.resolver.name, tensors):
            return BackwardOperatorFunction.apply_at_current_level(self.resolver.name, run_backward_operator, *tensors)
        return run_backward_operator(tensors)


def _call_below_autograd(
    operator: Callable[..., list[torch.Tensor]], tensors: Sequence[torch.Tensor], *sizes: list[int]
) -> list[torch.Tensor]:
    with dispatch_below_autograd():
        return operator(list(tensors), *sizes)


class _OperatorRunnable:
    """A `Runnable` that runs an executable's programs as operators, so that tracers record them."""

    def __init__(self, operators: Mapping[ProgramKind, OpOverload], executable: Runnable, sizes: list[Size]) -> None:
        """`executable` must have its gradient programs built. `sizes` are the flattened sizes of its inputs."""
        self.outputs = executable.outputs
        self.result = executable.result
        self.gradient = executable.gradient
        self._operators = operators
        self._sizes = sizes

    def ensure_built(self, kind: ProgramKind) -> None:
        """Do nothing, because each operator builds its program when it runs."""

    def run_program(self, kind: ProgramKind, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if kind == "backward":
            return self._operators[kind](list(tensors), self._sizes)
        return _call_below_autograd(self._operators[kind], tensors)
