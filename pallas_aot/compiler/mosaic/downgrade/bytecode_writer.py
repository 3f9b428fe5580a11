"""An MLIR bytecode writer whose output every libtpu can read.

jaxlib's writer uses the newest binary encoding of each builtin attribute and type, whatever bytecode version is
requested. That affects every payload, since the layout of a memref is a builtin attribute. The format can also store an
attribute or a type as its assembly text, as it always does for Mosaic's dialect, so this writer stores all of them as
text. See https://mlir.llvm.org/docs/BytecodeFormat.
"""

import itertools
from collections.abc import Hashable, Iterable
from typing import TypeVar

from jaxlib.mlir import ir

from pallas_aot.compiler.mosaic.ir.mlir_utils import get_attributes

K = TypeVar("K", bound=Hashable)
_HEADER = b"ML\xefR\x01pallas-aot\0"  # The magic number, bytecode version 0 as a varint, and the producer string.
_STRINGS, _DIALECTS, _ENTRIES, _ENTRY_SIZES, _OPERATIONS = range(5)  # The section ids of the MLIR bytecode format.
_HAS_ATTRIBUTES, _HAS_RESULTS, _HAS_OPERANDS, _HAS_REGIONS = 0x01, 0x02, 0x04, 0x10


def to_bytecode(module: ir.Module) -> bytes:
    """Encode the serialized Mosaic `module` as MLIR bytecode of version 0."""
    writer = _Writer()
    # The IR section is a block that has one operation and no arguments.
    ir_section = _encode_varints(_append_flag(1, False)) + writer.encode_operation(module.operation, 0)
    names = [name.split(".", 1) for name in writer.names]
    dialects = list(dict.fromkeys(dialect for dialect, _ in names))
    strings = [text.encode() + b"\0" for text in (*dialects, *(name for _, name in names))]
    tables = [[str(entry).encode() + b"\0" for entry in table] for table in (writer.attributes, writer.types)]
    # Operation names, attributes and types are stored in groups by dialect. The assembly text of an attribute or a type
    # names its own dialect, so all of them are put in the group of dialect 0.
    name_groups = (
        (dialects.index(dialect), 1, string_index) for string_index, (dialect, _) in enumerate(names, len(dialects))
    )
    size_groups = ((0, len(table), *(_append_flag(len(text), False) for text in table)) for table in tables if table)
    sections = {
        _DIALECTS: _encode_list(range(len(dialects))) + _encode_varints(*itertools.chain(*name_groups)),
        _ENTRY_SIZES: _encode_varints(*map(len, tables), *itertools.chain(*size_groups)),
        _ENTRIES: b"".join(itertools.chain(*tables)),
        _OPERATIONS: ir_section,
        _STRINGS: _encode_list(map(len, reversed(strings))) + b"".join(strings),
    }
    return _HEADER + b"".join(
        bytes([section_id]) + _encode_varints(len(data)) + data for section_id, data in sections.items()
    )


class _Writer:
    """The encoder of the IR section. It gives each operation name, attribute and type an index at its first use."""

    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self.attributes: dict[ir.Attribute, int] = {}
        self.types: dict[ir.Type, int] = {}
        self._values: dict[ir.Value, int] = {}

    def encode_operation(self, operation: ir.Operation, next_value_index: int) -> bytes:
        """Encode `operation`. `next_value_index` is the first value index that no enclosing region has used."""
        name_index = _intern_key(self.names, operation.name)
        fields = {}  # The encoded optional fields of the operation, keyed by their `_HAS_*` bit in its encoding mask.
        location_index = _intern_key(self.attributes, operation.location.attr)
        if attributes := get_attributes(operation):
            fields[_HAS_ATTRIBUTES] = _encode_varints(_intern_key(self.attributes, ir.DictAttr.get(attributes)))
        if types := operation.results.types:
            fields[_HAS_RESULTS] = _encode_list(_intern_key(self.types, result_type) for result_type in types)
        if operands := [self._values[operand] for operand in operation.operands]:
            fields[_HAS_OPERANDS] = _encode_list(operands)
        if regions := [self._encode_region(region, next_value_index) for region in operation.regions]:
            is_isolated = operation.name == "builtin.module"
            fields[_HAS_REGIONS] = _encode_varints(_append_flag(len(regions), is_isolated)) + b"".join(regions)
        return b"".join(
            [_encode_varints(name_index), bytes([sum(fields)]), _encode_varints(location_index), *fields.values()]
        )

    def _encode_region(self, region: ir.Region, next_value_index: int) -> bytes:
        if not len(region.blocks):
            return _encode_varints(0)
        [block] = region.blocks  # Mosaic's control flow is structured, so a region has at most one block.
        arguments = list(block.arguments)
        operations = [child.operation for child in block.operations]
        values = [*arguments, *(result for operation in operations for result in operation.results)]
        self._values.update(zip(values, itertools.count(next_value_index)))
        header = [1, len(values), _append_flag(len(operations), bool(arguments))]
        if arguments:
            header.append(len(arguments))
        for argument in arguments:
            header += _intern_key(self.types, argument.type), _intern_key(self.attributes, ir.Location.unknown().attr)
        return _encode_varints(*header) + b"".join(
            self.encode_operation(operation, next_value_index + len(values)) for operation in operations
        )


def _intern_key(table: dict[K, int], key: K) -> int:
    """Return the index of `key` in `table`. A new key gets the next index."""
    return table.setdefault(key, len(table))


def _append_flag(value: int, flag: bool) -> int:
    """Shift `value` left by one bit, and store `flag` in the lowest bit."""
    return value << 1 | flag


def _encode_list(values: Iterable[int]) -> bytes:
    """Encode the number of `values` and then each value, as varints."""
    items = list(values)
    return _encode_varints(len(items), *items)


def _encode_varints(*values: int) -> bytes:
    """Encode each value as a prefix varint: 7 bits in each byte, with the byte count given by the lowest set bit."""
    sizes = (max(1, -(-value.bit_length() // 7)) for value in values)
    return b"".join(
        (_append_flag(item, True) << size - 1).to_bytes(size, "little") for item, size in zip(values, sizes)
    )
