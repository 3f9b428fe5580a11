"""The parsers of printed MLIR attributes. They work on text, so they need no JAX."""

import pytest

from pallas_aot.compiler.mosaic.ir import attribute_parser as parser
from pallas_aot.compiler.mosaic.ir.attribute_parser import ShardySharding

ALIAS = "#stablehlo.output_operand_alias<output_tuple_indices = [{}], operand_index = {}, operand_tuple_indices = []>"


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parser.parse_enum_case, "#tpu.memory_space<vmem>", "vmem"),
        (parser.parse_enum_case, "#tpu.memory_space<smem, sc_scalar_subcore>", "smem"),
        (parser.parse_integer_lists, "#tpu.element_window<[3, -1], []>", [[3, -1], []]),
        (parser.parse_bit_width, "f8E4M3FN", 8),
        (parser.parse_affine_map_results, "affine_map<(d0, d1) -> (d1, 0)>", ["d1", "0"]),
        (parser.parse_operand_aliases, "[]", ()),
        (parser.parse_operand_aliases, f"[{ALIAS.format('', 2)}, {ALIAS.format(1, 3)}]", ((2, 0), (3, 1))),
        (
            parser.parse_ragged_dot_dimensions,
            "#mhlo.ragged_dot<dot_dimension_numbers = #mhlo.dot<lhs_contracting_dimensions = [1]>, "
            "lhs_ragged_dimensions = [0]>",
            ["lhs_contracting_dimensions = [1]", "lhs_ragged_dimensions = [0]"],
        ),
        (parser.parse_mesh_axes, '#sdy.mesh<["x"=2, "a]>"=4]>', {'"x"': 2, '"a]>"': 4}),
        (parser.parse_manual_axes, '#sdy<manual_axes{"x", "y"}>', ('"x"', '"y"')),
        (parser.parse_shardings, "#sdy.sharding_per_value<[]>", []),
        (
            parser.parse_shardings,
            '#sdy.sharding<mesh<["x"=2]>, [{"x", ?}p1, {}], replicated={"unreduced"}>',
            [ShardySharding('mesh<["x"=2]>', (('"x"',), ()), False)],
        ),
        (
            parser.parse_shardings,
            '#sdy.sharding_per_value<[<@mesh, [{"}", "y"}]>, <@mesh, [], unreduced={"y"}>]>',
            [ShardySharding("@mesh", (('"}"', '"y"'),), False), ShardySharding("@mesh", (), True)],
        ),
    ],
)
def test_parser_returns_contents_of_known_form(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parser.parse_enum_case, "#tpu<memory_space vmem>"),
        (parser.parse_integer_lists, "#tpu.element_window<low = [3], high = [0]>"),
        (parser.parse_bit_width, "!tpu.semaphore"),
        (parser.parse_affine_map_results, "#map0"),
        (parser.parse_operand_aliases, f"[{ALIAS.format(0, 1)}, #stablehlo.alias<0, 1>]"),
        (parser.parse_ragged_dot_dimensions, "#mhlo.ragged_dot<lhs_ragged_dimensions = [0], mode = 1>"),
        (parser.parse_mesh_axes, "@undefined_mesh"),
        (parser.parse_mesh_axes, '#sdy.mesh<["x":2]>'),
        (parser.parse_manual_axes, "#sdy<manual_axes{x}>"),
        (parser.parse_shardings, '#sdy.tensor_sharding<@mesh, [{"x"}]>'),
        (parser.parse_shardings, '#sdy.sharding_per_value<[<@mesh, [{"x"}]>, <@mesh, ({"x"})>]>'),
        (parser.parse_shardings, '#sdy.sharding<@mesh, [("x")]>'),
        (parser.parse_shardings, '#sdy.sharding<@mesh, [{"x":(1)2}]>'),
    ],
)
def test_parser_raises_for_unknown_form(parse, text):
    with pytest.raises(parser.AttributeSyntaxError, match="Cannot parse the MLIR text"):
        parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("affine_map<(d0) -> (0, 0)>", True), ("() -> ()", True), ("(d0) -> (d0, 0)", False), ("@transform_0", False)],
)
def test_is_map_to_zeros_accepts_only_affine_maps_to_zero(text, expected):
    assert parser.is_map_to_zeros(text) == expected
