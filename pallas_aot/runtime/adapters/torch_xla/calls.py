"""Converts the arguments of torch_xla's kernel functions to those of the stock kernels.

An int64 value outside the int32 range raises CallError if its tensor is already computed, or is an input of a compiled
graph. Reading a pending tensor would split the graph, so such a value in a pending tensor makes the result NaN instead.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary
from torch_xla.distributed.spmd import Mesh, get_global_mesh
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.splash_attention import SplashAttentionConfig

from pallas_aot.payloads.errors import CallError, ShardingError
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.runtime.adapters.common import StockKernels, call_deferring_gradient_error
from pallas_aot.runtime.backends.xla.buffers import is_pending
from pallas_aot.runtime.backends.xla.meshes import XlaMesh
from pallas_aot.runtime.dispatch.binding import Argument
from pallas_aot.runtime.kernel import Kernel, get_kernel_impl
from pallas_aot.runtime.loading import Kernels
from pallas_aot.runtime.torch_ops.internals import get_tensor_version, is_traced
from pallas_aot.runtime.torch_ops.range_checks import INT32, check_int32_range, request_int32_check
from pallas_aot.runtime.transforms.sharding import MeshPartitioner, collect_mesh_axes
from pallas_aot.runtime.transforms.specs import PartitionSpec

# Each tensor's version counter at its last int32 range check. All layers of a model get the same tensor of sequence
# lengths, so one device-to-host transfer suffices.
_checked_versions = WeakIdKeyDictionary()


def narrow_segment_ids(*id_tensors: torch.Tensor | None) -> list[torch.Tensor | None]:
    """Replace 64-bit segment ids with their int32 ranks among all ids of the same row, which preserves equality."""
    ids = [tensor.detach() if tensor is not None and tensor.requires_grad else tensor for tensor in id_tensors]
    non_null_ids = [tensor for tensor in ids if tensor is not None]
    if len(non_null_ids) < len(ids) or all(tensor.dtype.itemsize < 8 for tensor in non_null_ids):
        return ids
    sorted_ids, order = torch.cat(non_null_ids, -1).sort(-1)
    ranks = (sorted_ids != sorted_ids.roll(1, -1)).long().cumsum(-1)
    # A second sort puts the ranks in the original order of the ids. On a TPU, `scatter` and `gather` would make a
    # [batch, length, length] tensor.
    rank_count = ranks.shape[-1] + 1
    ranks = ((order * rank_count + ranks).sort(-1).values % rank_count).int()
    return list(ranks.split([tensor.shape[-1] for tensor in non_null_ids], -1))


def call_with_int32(
    kernel: Kernel,
    args: Sequence[Argument],
    kwargs: Mapping[str, Argument],
    is_pending: Callable[[Sequence[torch.Tensor]], bool],
) -> torch.Tensor:
    """Call `kernel` with each int64 tensor cast to int32. No valid length, size or index exceeds that range."""
    overflows: list[torch.Tensor] = []

    def narrow_argument(value: Argument, parameter: str) -> Argument:
        if not isinstance(value, torch.Tensor) or value.dtype != torch.int64:
            return value
        tensor: torch.Tensor = value
        tensor_label = f"The argument {parameter} of {kernel.name}"
        if torch.compiler.is_dynamo_compiling() or is_traced():
            tensor = request_int32_check(tensor, tensor_label)
        elif not tensor.is_meta and not is_pending([tensor]):
            _check_once(tensor, tensor_label)
        is_out_of_range = (tensor < INT32.min) | (tensor > INT32.max)
        overflows.append(is_out_of_range.any())
        return tensor.masked_fill(is_out_of_range, 0).int()

    names = get_kernel_impl(kernel).parameters.names
    narrowed_args = [
        narrow_argument(value, names[index] if index < len(names) else str(index)) for index, value in enumerate(args)
    ]
    output = call_deferring_gradient_error(
        kernel, *narrowed_args, **{name: narrow_argument(value, name) for name, value in kwargs.items()}
    )
    if not overflows:
        return output
    # If an input overflowed int32, multiply the output by NaN, which makes the gradients NaN too.
    return output * output.new_ones(()).masked_fill(torch.stack(overflows).any(), torch.nan)


def _check_once(tensor: torch.Tensor, tensor_label: str) -> None:
    """Check that the values of `tensor` fit in int32, unless it is unchanged since its last check."""
    if tensor.is_inference():  # An inference tensor has no version counter.
        check_int32_range(tensor, tensor_label)
    elif _checked_versions.get(tensor) != get_tensor_version(tensor):
        check_int32_range(tensor, tensor_label)
        _checked_versions[tensor] = get_tensor_version(tensor)


# Programs may override these torch_xla settings, even before this module is imported. The stock kernels have the same
# defaults. Only overridden values are passed, so that other calls match a registry without these parameters.
_DEFAULT_MASK_VALUE = -0.7 * torch.finfo(torch.float32).max
_DEFAULT_BLOCK_SIZES = {
    **dict.fromkeys(("block_q", "block_k_major", "block_k"), 512),
    **dict.fromkeys(("block_q_major_dkv", "block_k_major_dkv", "block_q_dkv", "block_k_dkv"), 512),
    "block_b": 2,
    "block_q_dq": 1024,
    "block_k_dq": 256,
    "block_k_major_dq": 512,
}


class StockCalls:
    """Implementations of torch_xla's kernel functions that take the same arguments and call the stock kernels."""

    def __init__(self, kernels: Kernels) -> None:
        self._get_kernel = StockKernels(kernels).get

    def call_function(self, name: str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> torch.Tensor:
        """Call the stock kernel `name`, which has the same parameters as torch_xla's function of that name."""
        mask_value = custom_kernel.DEFAULT_MASK_VALUE
        if mask_value != _DEFAULT_MASK_VALUE and name == "ragged_paged_attention" and kwargs.get("mask_value") is None:
            kwargs = {**kwargs, "mask_value": mask_value}
        if name == "quantized_matmul_int8":  # torch_xla accepts CPU scales here, since it mostly runs torch operations.
            args = [_move_to_xla(value) for value in args]
            kwargs = {key: _move_to_xla(value) for key, value in kwargs.items()}
        return call_with_int32(self._get_kernel(name), args, kwargs, is_pending)

    def call_flash_attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        causal: bool | torch.Tensor,
        q_ids: torch.Tensor | None,
        kv_ids: torch.Tensor | None,
        sm_scale: float | torch.Tensor,
        ab: torch.Tensor | None,
        spec: PartitionSpec | None,
        mesh: Mesh | None,
    ) -> torch.Tensor:
        """Implement `FlashAttention.apply` with the stock `flash_attention`, sharded if `spec` is not None."""
        kernel = self._get_kernel("flash_attention")
        block_sizes = _get_overridden_block_sizes(kernel)
        if spec is not None:
            mesh = mesh or get_global_mesh()
            _check_attention_sharding(mesh, spec, "flash_attention")
            ids_spec = (*spec[:-3], None)
            specs = {"q": spec, "k": spec, "v": spec, "q_segment_ids": ids_spec, "kv_segment_ids": ids_spec, "ab": spec}
            kernel = kernel.sharded(mesh, specs, [spec])
        return call_deferring_gradient_error(
            kernel,
            q,
            k,
            v,
            _to_python_scalar(causal),
            *narrow_segment_ids(q_ids, kv_ids),
            _to_python_scalar(sm_scale),
            ab=ab,
            **block_sizes,
        )

    def call_splash_attention(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        config_json: str,
        ids: torch.Tensor | None,
        causal: bool | torch.Tensor,
        soft_cap: float | torch.Tensor | None,
    ) -> torch.Tensor:
        """Implement `SplashAttention.apply` with the stock `splash_attention`, sharded over the config's mesh."""
        config = _parse_splash_config(config_json)
        kernel = self._get_kernel("splash_attention")
        if config.mesh is not None and config.mesh.size() > 1:
            _check_attention_sharding(config.mesh, config.spec, "splash_attention")
            specs = {"q": config.spec, "k": config.spec, "v": config.spec, "decoder_segment_ids": config.ids_spec}
            kernel = kernel.sharded(config.mesh, specs, [config.spec])
        if ids is not None and not ids.shape:  # torch_xla treats scalar segment ids as None.
            ids = None
        return call_deferring_gradient_error(
            kernel,
            q,
            k,
            v,
            config.settings,
            *narrow_segment_ids(ids),
            _to_python_scalar(causal),
            _to_python_scalar(soft_cap),
        )


def _move_to_xla(value: Argument) -> Argument:
    return value.to("xla") if isinstance(value, torch.Tensor) and value.is_cpu else value


def _to_python_scalar(setting: float | torch.Tensor | None) -> float | None:
    """Convert a scalar tensor, such as `1 / size.sqrt()`, to a number, as torch_xla's attention operators do."""
    return setting.item() if isinstance(setting, torch.Tensor) else setting


def _get_overridden_block_sizes(kernel: Kernel) -> dict[str, int]:
    sizes = custom_kernel.FlashAttention.DEFAULT_BLOCK_SIZES
    overrides = {name: sizes[name] for name, size in _DEFAULT_BLOCK_SIZES.items() if sizes.get(name, size) != size}
    parameters = get_kernel_impl(kernel).parameters
    for name, size in overrides.items():
        if name not in parameters.names and not parameters.has_var_keyword:
            raise CallError(
                f"FlashAttention.DEFAULT_BLOCK_SIZES overrides {name} with {size} (the default is "
                f"{_DEFAULT_BLOCK_SIZES[name]}), but the registry's {quote_name(kernel.name)} has no parameter {name}. "
                "Rebuild the kernel from `pallas_aot.stock:flash_attention` with this version of pallas-aot, "
                "or remove the override."
            )
    return overrides


def _check_attention_sharding(mesh: Mesh, spec: PartitionSpec, kernel_name: str) -> None:
    """Raise ShardingError if `spec` shards either of the last two dimensions, the sequence and the head size."""
    trailing_spec = MeshPartitioner(XlaMesh(mesh)).parse_spec(spec[-2:], TensorSpec("", (0, 0)), "q")
    if collect_mesh_axes(trailing_spec):
        raise ShardingError(
            f"{kernel_name} cannot be split along the sequence or the head size, as the spec {spec!r} does: "
            "each shard would attend only to its own keys. Split the batch or the heads."
        )


@dataclasses.dataclass(frozen=True)
class _SplashConfig:
    """A `SplashAttentionConfig` split into kernel settings and sharding. Only the settings are in a signature."""

    settings: str  # The fields that differ from their defaults, apart from the mesh and the specs, as JSON.
    mesh: Mesh | None
    spec: PartitionSpec
    ids_spec: PartitionSpec


@functools.cache
def _parse_splash_config(text: str) -> _SplashConfig:
    config = SplashAttentionConfig.from_json(text)
    settings = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if getattr(config, field.name) != field.default and field.name != "mesh" and "partition" not in field.name
    }
    return _SplashConfig(
        json.dumps(settings, sort_keys=True),
        Mesh.from_str(config.mesh) if config.mesh else None,
        config.qkv_partition_spec,
        config.segment_ids_partition_spec,
    )
