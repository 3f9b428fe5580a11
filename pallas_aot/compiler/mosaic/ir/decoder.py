"""The decoder from the `backend_config` of a `tpu_custom_call` to IR nodes.

The lists of keys and attributes in this module are allowlists. A key or attribute from a later JAX might affect the
results of a kernel, so the decoder rejects it until it is listed.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence

import jaxlib
import numpy as np
from jaxlib.mlir import ir

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.mosaic.errors import SPARSECORE_REASON, UnsupportedError
from pallas_aot.compiler.mosaic.ir.attribute_parser import is_map_to_zeros, parse_dialect_attribute, parse_enum_case
from pallas_aot.compiler.mosaic.ir.context import make_decoding_context
from pallas_aot.compiler.mosaic.ir.locations import parse_location_frames
from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes, run_passes
from pallas_aot.compiler.mosaic.ir.nodes import (
    ELEMENT_TYPES,
    Attribute,
    Block,
    MosaicKernel,
    Operation,
    Type,
    Value,
    Window,
    checked_cast,
    to_integers,
)
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode

TPU_CUSTOM_CALL = "tpu_custom_call"

# Apart from `body`, these config keys do not affect results. They select memory spaces, guide the scheduler, or disable
# the TPU's run-time checks.
_CALL_KEYS = """custom_call_config device_type flag_configs implicit_sharding megachip_parallelism_config
    scoped_memory_configs sparse_core_config"""
_OPTION_KEYS = """allow_collective_id_without_custom_barrier allow_input_fusion body collective_id cost_estimate
    disable_bounds_checks disable_semaphore_checks has_communication input_memory_space_colors internal_scratch_in_bytes
    needs_hlo_passes needs_layout_passes output_memory_colors output_memory_space_colors serialization_format
    shape_invariant_numerics skip_device_barrier"""
_FUNCTION_ATTRIBUTES = """arg_attrs dimension_semantics function_type iteration_bounds scalar_prefetch scratch_operands
    sym_name tpu.core_type window_params"""
_WINDOW_ATTRIBUTES = "pipeline_mode revisit_mode transform_indices window_bounds window_kind"


def check_attribute_names(
    name: str, names: Iterable[str], supported_names: Iterable[str], frames: Sequence[SourceLocation] = ()
) -> None:
    """Raise `UnsupportedError` for the operation `name` if it has an attribute that is not in the allowlist."""
    if unsupported_names := sorted(set(names).difference(supported_names)):
        raise UnsupportedError(name, f"the executor does not support the attribute `{unsupported_names[0]}`", frames)


def _check_config_keys(call_keys: Iterable[str], option_keys: Iterable[str]) -> None:
    """Raise `UnsupportedError` for an unlisted key of a `backend_config` or of its `custom_call_config`."""
    check_attribute_names(TPU_CUSTOM_CALL, call_keys, _CALL_KEYS.split())
    check_attribute_names(TPU_CUSTOM_CALL, option_keys, _OPTION_KEYS.split())


def _assemble_kernel(functions: Sequence[Operation]) -> MosaicKernel:
    """Build a kernel from the functions of a module. The first is the entry function, and the rest are index maps."""
    if any(function.attributes.get("tpu.core_type", "tc") != "tc" for function in functions):
        raise UnsupportedError(TPU_CUSTOM_CALL, SPARSECORE_REASON)
    entry_function, *index_map_functions = functions
    [body] = entry_function.regions
    check_attribute_names(TPU_CUSTOM_CALL, entry_function.attributes, _FUNCTION_ATTRIBUTES.split())
    grid = tuple(size if size >= 0 else None for size in entry_function.get_integers("iteration_bounds"))
    dimension_semantics = tuple(checked_cast(entry_function.attributes.get("dimension_semantics", ()), tuple))
    prefetch_count = checked_cast(entry_function.attributes.get("scalar_prefetch", 0), int)
    scratch_count = checked_cast(entry_function.attributes.get("scratch_operands", 0), int)
    index_maps = {function.get_attribute("sym_name", str): function.regions[0] for function in index_map_functions}
    windows = {}
    window_params = checked_cast(entry_function.attributes.get("window_params", ()), tuple)
    for argument, window_attributes in zip(body.arguments[len(grid) + prefetch_count :], window_params):
        check_attribute_names(TPU_CUSTOM_CALL, window_attributes, _WINDOW_ATTRIBUTES.split())
        if window_attributes.get("window_bounds", argument.type.shape) != argument.type.shape:
            raise UnsupportedError(
                TPU_CUSTOM_CALL,
                f"a window has the bounds {window_attributes['window_bounds']}, "
                f"which differ from the shape {argument.type.shape} of its buffer",
            )
        if "transform_indices" in window_attributes:
            windows[argument] = _decode_window(window_attributes, index_maps)
    return MosaicKernel(
        entry_function.get_attribute("sym_name", str),
        body,
        grid,
        dimension_semantics,
        prefetch_count,
        scratch_count,
        windows,
    )


def _decode_window(window_attributes: Mapping[str, Attribute], index_maps: Mapping[str, Block]) -> Window:
    index_map = checked_cast(window_attributes["transform_indices"], str)
    if index_map not in index_maps and not is_map_to_zeros(index_map):
        raise UnsupportedError(TPU_CUSTOM_CALL, f"the executor does not support the index map {index_map}")
    padding = None
    if "window_kind" in window_attributes:
        low, high = map(to_integers, checked_cast(window_attributes["window_kind"], tuple))
        padding = tuple(zip(low, high))
    return Window(index_maps.get(index_map), padding, reloads_output=window_attributes.get("revisit_mode") == "any")


# `mosaic-serde` upgrades an older payload to this jaxlib's Mosaic version. The second `cse` removes the operations that
# the first `cse` leaves unused.
_DESERIALIZE_PASSES = "mosaic-serde{serialize=false},cse,cse"


def decode_kernel(backend_config: str) -> MosaicKernel:
    """Deserialize the Mosaic module in `backend_config` and convert it to IR nodes.

    Raises:
        UnsupportedError: This jaxlib cannot parse the module, or the payload has a key, attribute or type that the
            executor does not support.
    """
    config = json.loads(backend_config)
    if "SPARSECORE" in config.get("device_type", ""):
        raise UnsupportedError(TPU_CUSTOM_CALL, SPARSECORE_REASON)
    _check_config_keys(config, config["custom_call_config"])
    with make_decoding_context():
        try:
            module = ir.Module.parse(extract_mosaic_bytecode(backend_config))
            run_passes(module, _DESERIALIZE_PASSES)
        except ir.MLIRError as error:
            cause = next((diagnostic.message for diagnostic in error.error_diagnostics), error.message)
            raise UnsupportedError(
                TPU_CUSTOM_CALL, f"jaxlib {jaxlib.__version__} cannot parse the payload ({cause})"
            ) from None
        decoder = _Decoder()
        kernel = _assemble_kernel([decoder.decode_operation(function.operation) for function in module.body.operations])
        # jax 0.7.1 puts the kernel's name on the module, and names the entry function `main`.
        module_attributes = module.operation.attributes
        if "sym_name" in module_attributes:
            return dataclasses.replace(kernel, name=module_attributes["sym_name"].value)
        return kernel


class _Decoder:
    """A converter from MLIR operations to IR nodes.

    It caches each type, attribute and location, because they repeat and are slow to read through the MLIR bindings.
    """

    def __init__(self) -> None:
        self._values: dict[ir.Value, Value] = {}
        self._types: dict[ir.Type, Type] = {}
        self._attributes: dict[ir.Attribute, Attribute] = {}
        self._frames: dict[ir.Attribute, tuple[SourceLocation, ...]] = {}

    def decode_operation(self, source: ir.Operation) -> Operation:
        """Decode the operation `source` and its regions. Its operands must have been decoded already."""
        location = source.location.attr
        if location not in self._frames:
            self._frames[location] = parse_location_frames(str(location))
        try:
            return Operation(
                name=source.name,
                operands=tuple(self._values[operand] for operand in source.operands),
                results=self._define_values(source.results),
                attributes=self._decode_attributes(source),
                regions=tuple(self._decode_region(region) for region in source.regions),
                frames=self._frames[location],
            )
        except NotImplementedError as error:
            raise UnsupportedError(source.name, str(error), self._frames[location]) from None

    def _decode_region(self, region: ir.Region) -> Block:
        if not len(region.blocks):
            return Block((), (), ())
        [block] = region.blocks
        arguments = self._define_values(block.arguments)
        *operations, terminator = (self.decode_operation(child.operation) for child in block.operations)
        return Block(arguments, tuple(operations), terminator.operands)

    def _define_values(self, mlir_values: Iterable[ir.Value]) -> tuple[Value, ...]:
        new_values = {}
        for mlir_value in mlir_values:
            if mlir_value.type not in self._types:
                self._types[mlir_value.type] = _decode_type(mlir_value.type)
            new_values[mlir_value] = Value(self._types[mlir_value.type])
        self._values |= new_values
        return tuple(new_values.values())

    def _decode_attributes(self, owner: ir.Operation | ir.DictAttr) -> Mapping[str, Attribute]:
        return {name: self._get_attribute(value) for name, value in get_attributes(owner).items()}

    def _get_attribute(self, attribute: ir.Attribute) -> Attribute:
        if attribute not in self._attributes:
            self._attributes[attribute] = self._decode_attribute(attribute)
        return self._attributes[attribute]

    def _decode_attribute(self, attribute: ir.Attribute) -> Attribute:
        if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
            return attribute.value
        if isinstance(attribute, ir.DenseI32ArrayAttr | ir.DenseI64ArrayAttr):
            return tuple(attribute)
        if isinstance(attribute, ir.ArrayAttr):
            return tuple(map(self._get_attribute, attribute))
        if isinstance(attribute, ir.DictAttr):
            return self._decode_attributes(attribute)
        if isinstance(attribute, ir.DenseElementsAttr):
            if attribute.is_splat:
                return self._get_attribute(attribute.get_splat_value())
            if str(attribute.type.element_type) not in ("i32", "f32"):
                raise NotImplementedError(
                    f"the executor does not support a non-uniform constant of type {attribute.type}"
                )
            return tuple(np.array(attribute).ravel().tolist())
        text = str(attribute)
        if isinstance(attribute, ir.TypeAttr):
            return ELEMENT_TYPES.get(text, text)
        return parse_dialect_attribute(text)


def _decode_type(mlir_type: ir.Type) -> Type:
    if isinstance(mlir_type, ir.VectorType):
        return dataclasses.replace(_decode_type(mlir_type.element_type), shape=tuple(mlir_type.shape))
    if isinstance(mlir_type, ir.MemRefType):
        memory_space = "vmem" if mlir_type.memory_space is None else parse_enum_case(mlir_type.memory_space)
        shape = tuple(size if size >= 0 else None for size in mlir_type.shape)
        return Type(_decode_type(mlir_type.element_type).element, shape, memory_space)
    if str(mlir_type) not in ELEMENT_TYPES:
        raise NotImplementedError(f"the executor does not support the type {mlir_type}")
    return Type(ELEMENT_TYPES[str(mlir_type)])
