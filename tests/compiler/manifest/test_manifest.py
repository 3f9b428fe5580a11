"""Tests for manifest parsing: equivalent syntax, diagnostics, limits and round trips."""

import json
import re
import textwrap

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, make_add_kernel_source, make_manifest
from support.small_registries import invoke_cli

from pallas_aot import ManifestError
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.shape_expressions import ShapeExpression
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.parameters import Parameter, ParameterList
from pallas_aot.payloads.signatures import Signature, TensorSpec

VALID_MANIFEST = """\
targets:
  - torch_xla: "2.9"
    tpu: [v5e]
  - cpu
kernels:
  k:
    function: kernel:f
    grad: [x]
    signatures:
      - matrix:
          n: [8, 16]
        args:
          x: bf16[n, 128]
        static:
          eps: 0.00001
"""
RECORDED = 'kernels: {k: {signatures: [{args: {x: "bf16[32, 128]"}}]}}'
TUNED = 'cpu: {k: {signature: {args: {x: "bf16[8, 128]"}}, choice: {block: 8}}}'


@pytest.fixture(scope="module")
def manifest_reader(tmp_path_factory):
    path = tmp_path_factory.mktemp("manifest") / "kernels.yaml"

    def read_manifest_text(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        manifest = read_manifest(path)
        manifest.raise_diagnostics()
        kernels = manifest.kernels.items()
        return manifest.targets, {
            name: (kernel.settings, [signature.key for _, group in kernel.signature_groups for signature in group])
            for name, kernel in kernels
        }

    return read_manifest_text


def parse_signatures(manifest_reader, item):
    text = "targets: cpu\nkernels:\n  k:\n    function: a:b\n    signatures:\n" + textwrap.indent(item, "      ")
    return [Signature.from_key(key) for key in manifest_reader(text)[1]["k"][1]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("targets", "\ufefftargets"),
        ("\n", "\r\n"),
        ("\n", "   # größe ✓ [x\n\n"),
        ("targets", "---\ntargets"),
        ("0.00001", "1e-5"),
        ("0.00001", "1E-05"),
        ('"2.9"', "2.9"),
        ('"2.9"', "2.9.0"),
        ('torch_xla: "2.9"', "libtpu: 0.0.21"),
        ("[v5e]", "v5e"),
        ("[v5e]", "[V5E, v5litepod, v5litepod-8, TPU v5 lite]"),
        ("- cpu", "- CPU"),
        ("[x]", "x"),
        ("[x]", "[x]\n    cpu: PAYLOAD"),
        ("bf16", "BF16"),
        ("bf16", "torch.bfloat16"),
        ("bf16[n, 128]", "jnp.bfloat16 [ $n,2*64, ]"),
        ("      - matrix", "        matrix"),
        ("[8, 16]", "{from: 8, to: 16, times: 2}"),
        ("[8, 16]", "{from: 8, to: 20, step: 8}"),
        ("[8, 16]", "[008, 0x10]"),
        ("[8, 16]", "[8, 12, 16]\n        exclude: {n: 12}"),
        ("[8, 16]", "[4, 8, 12, 16]\n        exclude: [{n: [4, 12]}]"),
        (
            "kernels:\n  k:\n    function: kernel:f",
            "x-a: &a {function: kernel:f, grad: y}\nkernels:\n  k:\n    <<: *a",
        ),
    ],
)
def test_equivalent_syntax_gives_same_manifest(manifest_reader, old, new):
    assert old in VALID_MANIFEST
    assert manifest_reader(VALID_MANIFEST.replace(old, new)) == manifest_reader(VALID_MANIFEST)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"2.9"', "2.10", r"2:16: Unknown torch_xla release '2\.10'"),
        ('torch_xla: "2.9"', "libtpu: 0.0.10", r"2:13: .*older than 0\.0\.17"),
        ('torch_xla: "2.9"', "torch_tpu: 0.3", "2:16: torch_tpu pins no libtpu"),
        ('torch_xla: "2.9"', "torch_tpu: 0.30", r"2:16: Unknown torch_tpu release '0\.30'\. Supported releases: 0\.3"),
        ('torch_xla: "2.9"', "torch_tpu: 0.3.0\n    libtpu: 0.0.21", r"2:16: .*needs libtpu 0\.0\.50 or later"),
        ('torch_xla: "2.9"', "torch_tpu: 0.3\n    libtpu: latest", "3:13: Invalid libtpu version latest"),
        ('"2.9"', "2.9\n    torch_tpu: 0.3", "2:5: This target has both `torch_xla` and `torch_tpu`"),
        ("[v5e]", "[v5]", "3:11: Ambiguous TPU generation v5"),
        ("[v5e]", "[v6x]", "3:11: Unknown TPU generation v6x"),
        ("[v5e]", "[v7x]", r"2:16: .*not known to support v7x\. Use libtpu 0\.0\.42"),
        ("[v5e]", "[v8t]", r"2:16: .*not known to support v8t\. Use libtpu 0\.0\.46"),
        (
            'torch_xla: "2.9"\n    tpu: [v5e]',
            "torch_tpu: 0.3\n    libtpu: 0.0.53\n    tpu: [v4]",
            r"4:11: torch_tpu does not support the chip v4\. It supports v5e",
        ),
        ("- cpu", "- v6e", "4:5: Invalid target v6e"),
        ("    grad: [x]", "    function: kernel:g", "8:5: Duplicate key: function is also on line 7"),
        ("signatures", "signatrues", r"9:5: Unknown key signatrues\. Did you mean signatures\?"),
        ("    function: kernel:f\n", "", "6:3: The required key function is missing"),
        ("kernel:f", "kernel.f", '7:15: Invalid value for function: "kernel.f"'),
        ("grad: [x]", "precision: best", "8:16: Invalid value for precision: \"best\". Expected 'default'"),
        ("grad: [x]", "tolerance: -1", "8:16: Invalid value for tolerance: -1. Expected at least 0"),
        ("grad: [x]", "tolerance: true", "8:16: Invalid value for tolerance: true. Expected a number"),
        ("[x]", "{x: 1}", "8:11: Invalid value for grad: a mapping. Expected a list or a string or a number"),
        ("[x]", "[x, true]", r"8:15: Invalid item in grad: true\. Expected a string or a number\."),
        ("[8, 16]", "{from: a, to: 8, step: 1}", '11:21: Invalid value for from: "a". Expected an integer'),
        ("    grad", "\tgrad", "8:1: YAML does not allow tabs"),
        (
            "\n          x: bf16[n, 128]",
            " {x: bf16[n, 128]}",
            r'12:19: .*quotes around a shape: "bf16\[n, 128\]"',
        ),
        ("[n, 128]", "[8, 128]", "11:11: The matrix name n is unused"),
        ("[n, 128]", "[n, nn]", r'13:14: "nn" is not in the matrix\. Did you mean n\?'),
        ("0.00001", "{mesh: [2]}", "15:23: Expected axis names with their sizes"),
        ("0.00001", "{mesh: {data: 0}}", "15:23: Invalid mesh .*Expected positive integer sizes"),
        ("0.00001", "{mesh: {a: 200, b: 200}}", "15:23: .*at most 16,384 devices"),
        ("bf16[n", "int4[n", r"13:14: int4 has 4 bits.*declare `u8.*bitcast_convert_type\(w, jnp.int4\)"),
        ("bf16[n", "float4_e2m1fn[n", r"13:14: .*jnp.float4_e2m1fn\)"),
        ("0.00001", "$eps", '15:16: "eps" is not in the matrix'),
        ("[8, 16]", "{from: 16, to: 8, step: 1}", "11:14: The range from 16 to 8 is empty"),
        ("[8, 16]", "{from: 0, to: 8, times: 2}", "11:14: .*must start at 1"),
        ("[8, 16]", "{from: 1, to: 8}", "11:14: A range requires exactly one of"),
        ("[8, 16]", "[]", "11:14: This list is empty"),
        ("[8, 16]", "[8, true]", "13:14: n is true, and a dimension must be an integer"),
        ("[8, 16]", "[8, 16]\n        exclude: {n: 9}", "12:22: The matrix has no value 9 for n"),
        ("[8, 16]", "[8]\n        exclude: {n: 8}", "12:18: `exclude` matches every combination"),
        ("128]", "n - 9]", r"13:14: The dimension n - 9 is negative \(it is -1\)"),
        ("128]", "1 // (n - 8)]", "13:14: .*divides by zero"),
        ("128]", "2 ** 7]", "13:14: Invalid dimension"),
        ("128]", "__import__('os').getpid()]", "13:14: Invalid dimension"),
        ("bf16[n, 128]", "bf16[n 128]", "13:14: Cannot read the dimensions"),
        ("bf16", "int64", "13:14: int64 is a 64-bit type"),
        ("bf16", "bf61", r"13:14: Unsupported dtype bf61.*Did you mean bf16\?"),
        ("0.00001", "{dtype: float64}", "15:16: float64 is a 64-bit type"),
        ("0.00001", "{block: 1}", "15:16: Invalid static mapping"),
        ("0.00001", "!!python/name:os.system", "15:16: YAML tags are not supported"),
        ("eps:", "x:", "15:14: x is under both `args` and `static`"),
        ("[8, 16]", "[8, 16", r"12:13: Invalid YAML: .* on line 11"),
        ("function: k", "function:\xa0k", "8:9: Invalid YAML: .*Line 7 has a no-break space"),
        ("[8, 16]", "&a [*a]", "11:18: The anchor &a is not fully defined"),
        ("kernels:", "---\nkernels:", "6:1: A manifest must be one YAML document"),
        (
            "kernels:",
            "registry: s3://bucket\nkernels:",
            "5:11: Invalid value for registry: .*Expected a local directory",
        ),
    ],
)
def test_invalid_manifest_gives_one_diagnostic_with_position(manifest_reader, old, new, expected):
    assert old in VALID_MANIFEST
    with pytest.raises(ManifestError) as raised:
        manifest_reader(VALID_MANIFEST.replace(old, new))
    (line,) = str(raised.value).splitlines()
    assert re.search(r"kernels\.yaml:" + expected, line), line


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"3", VALID_MANIFEST.encode("utf-16"), "# é\n".encode("latin-1"), b"a: \0"]
)
def test_read_manifest_rejects_non_manifest_file(manifest_reader, data):
    with pytest.raises(ManifestError, match=r"kernels\.yaml:1:\d+: "):
        manifest_reader(data)


def test_build_reports_all_manifest_errors_at_once(project):
    project.write("kernel.py", make_add_kernel_source(1) + "def g(x, scale): pass\n").write(
        "kernels.yaml",
        """\
        targets: cpu
        kernels:
          a:
            function: kernel:f
            signatures:
              - args: {x: f32[8, 128]}
              - args:
                  x: f32[-1]
                  x: f32[8]
          b:
            function: kernel:g
            grad: [z]
            signaturs:
              - matrix: {unused: [1]}
                args:
        \t  xx: f32[8]
          c: {function: kernle:f}
          d: {function: kernel:ff, reference: missing.py:f}
        """,
    )
    lines = project.build(status=2).stderr.splitlines()
    expected = [
        "6:19: Inside {...}",
        "8:14: The dimension -1 is negative",
        "9:11: Duplicate key",
        "12:12: The function has no parameter z",
        "13:5: Unknown key signaturs",
        "14:9: The function also needs x and scale",
        "14:18: The matrix name unused is unused",
        "16:1: YAML does not allow tabs",
        "16:11: The function has no parameter xx. Did you mean x?",
        "17:17: Module kernle was not found in the manifest's directory or in the builder. Did you mean kernel?",
        "18:17: kernel has no function ff. Did you mean f?",
        '18:39: File "missing.py" does not exist',
    ]
    assert [line[: len("kernels.yaml:" + start)] for line, start in zip(lines, expected, strict=True)] == [
        "kernels.yaml:" + start for start in expected
    ]
    assert not project.registry.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (17 * 2**20), "larger than the limit"),
        ("a: " + "[" * 100_000, "nest deeper"),
        ("x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nest deeper"),
        (
            "x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
            "aliases expanded",
        ),
        (VALID_MANIFEST.replace("128", "1+" * 500 + "1"), "longer than the limit"),
        (VALID_MANIFEST.replace("128", "99999999999"), "over the limit"),
        (VALID_MANIFEST.replace("[8, 16]", "{from: 1, to: 1000000000000, step: 1}"), "limit of 100,000 signatures"),
        (
            VALID_MANIFEST.replace("[8, 16]", f"{{from: 1, to: 9000, step: 1}}\n          s: {'x' * 10**6}").replace(
                "0.00001", "$s"
            ),
            "5,000,000 values",
        ),
    ],
    ids=["size", "nesting", "nesting by alias", "aliases", "expression", "dimension", "signatures", "values"],
)
def test_read_manifest_enforces_limits(manifest_reader, text, message):
    with pytest.raises(ManifestError, match=message):
        manifest_reader(text)


def test_matrix_expands_ranges_exclusions_and_references(manifest_reader):
    actual = parse_signatures(
        manifest_reader,
        """\
- matrix:
    t: [bfloat16, f32]
    n: {from: 100, to: 400, times: 2}
    tiles: [[1, 2]]
    on: [true, 1]
  exclude: [{t: bf16, n: 400}, {t: f32}, {on: 1}]
  args:
    x: ["t[cdiv(n, 128) * 128, max(n % 128, 80)]", null, {k: "s32[]"}]
  static: {tiles: $tiles, on: $on, out: {dtype: $t}, price: $$5, time: 1:30}
""",
    )
    rest = 'null, {k: i32[]}], tiles=[1, 2], on=true, out={dtype: bf16}, price="$5", time="1:30"'
    assert list(map(str, actual)) == [f"x: [bf16[128, 100], {rest}", f"x: [bf16[256, 80], {rest}"]


def test_build_accepts_paths_with_spaces_outside_working_directory(project):
    project.write("my kernels/sub dir/größe.py", make_add_kernel_source("AMOUNT", "from neighbour import AMOUNT"))
    project.write("my kernels/sub dir/neighbour.py", "AMOUNT = 1")
    project.write(
        "my kernels/a b.yml",
        "registry: out put\n" + make_manifest("sub dir/größe.py:f").replace("  k:", "  核:"),
    )
    project.build("my kernels/a b.yml")
    assert project.list_rows("my kernels/out put", "--lock", "my kernels/a b.lock")[0]["kernel"] == "核"


@pytest.fixture(scope="module")
def json_schema():
    return json.loads(invoke_cli("schema"))


def test_json_schema_accepts_example_manifests(json_schema):
    for path in ROOT / "kernels.yaml", *ROOT.glob("examples/*/kernels.yaml"):
        jsonschema.validate(yaml.safe_load(path.read_text()), json_schema)


def test_json_schema_accepts_shorthand_and_extension_keys(json_schema):
    text = "x-anchors: 1\n" + VALID_MANIFEST.replace('"2.9"', "2.9").replace("[x]", "x")
    jsonschema.validate(yaml.safe_load(text), json_schema)


def test_json_schema_rejects_unknown_key(json_schema):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(VALID_MANIFEST.replace("static", "statics")), json_schema)


def test_json_schema_describes_every_key(json_schema):
    models = [json_schema, *json_schema["$defs"].values()]
    assert [key for model in models for key, field in model["properties"].items() if "description" not in field] == []


def test_read_manifest_of_unchanged_files_does_not_import_pydantic(project):
    project.write("kernels.yaml", VALID_MANIFEST).write("kernels.recorded.yaml", RECORDED).write(
        "kernels.tuned.yaml", TUNED
    )
    read_manifest(project.path / "kernels.yaml").raise_diagnostics()
    project.run_python("""
        import pathlib, sys
        from pallas_aot.compiler.manifest.loader import read_manifest

        assert read_manifest(pathlib.Path("kernels.yaml")).kernels
        assert "pydantic" not in sys.modules
    """)


@pytest.mark.parametrize("name", ["kernels.yaml", "kernels.recorded.yaml", "kernels.tuned.yaml"])
def test_validation_cache_never_accepts_invalid_edit(project, name):
    project.write("kernels.yaml", VALID_MANIFEST).write("kernels.recorded.yaml", RECORDED).write(
        "kernels.tuned.yaml", TUNED
    )
    read_manifest(project.path / "kernels.yaml").raise_diagnostics()
    project.write(name, (project.path / name).read_text().replace("args:", "argz:"))
    for _ in range(2):  # Read twice, to check that the first failure did not cache the file as valid.
        with pytest.raises(ManifestError, match=f"{name}.* Unknown key argz"):
            read_manifest(project.path / "kernels.yaml").raise_diagnostics()


def test_validation_cache_rechecks_recorded_file_after_manifest_edit(project):
    """The settings of a recorded kernel are used, and so validated, only if the manifest does not declare it."""
    project.write("kernels.yaml", VALID_MANIFEST).write(
        "kernels.recorded.yaml", "kernels: {k: {function: a:b, cpu: never}}"
    )
    read_manifest(project.path / "kernels.yaml").raise_diagnostics()
    project.write("kernels.yaml", "targets: cpu")
    with pytest.raises(ManifestError, match="Invalid value for cpu"):
        read_manifest(project.path / "kernels.yaml").raise_diagnostics()


def test_read_manifest_with_cached_validation_rereads_environment_variables(project, monkeypatch):
    project.write("kernels.yaml", "targets: cpu\nenv: [BLOCK_SIZE]")
    for value in "128", "256":
        monkeypatch.setenv("BLOCK_SIZE", value)
        assert read_manifest(project.path / "kernels.yaml").env == {"BLOCK_SIZE": value}


def test_read_manifest_succeeds_with_unwritable_cache(project, monkeypatch):
    project.write("kernels.yaml", VALID_MANIFEST)
    monkeypatch.setenv("PALLAS_AOT_CACHE", str(project.path / "kernels.yaml" / "cache"))
    assert read_manifest(project.path / "kernels.yaml").diagnostics == []


names = st.text(min_size=1, max_size=8) | st.sampled_from(["<<", "null", "on", "1", "a: b", "$x", "dtype"])
specs = st.builds(
    TensorSpec, st.sampled_from(sorted(DTYPES)), st.lists(st.integers(0, 2**31 - 1), max_size=4).map(tuple)
)
tensors = st.recursive(
    specs.map(str) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3).map(lambda d: dict(sorted(d.items())))
    ),
    max_leaves=5,
)
strings = st.text() | st.sampled_from(
    ["$n", "$$", "1e-5", "no", "None", "f32[8]", "\u2028", "\x1b[0m", " #", "\\", '"']
)
atoms = st.none() | st.booleans() | st.integers() | st.floats() | strings
statics = st.recursive(
    atoms | st.sampled_from([{"dtype": name} for name in DTYPES]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
ANY_KEYWORDS = ParameterList([Parameter("kwargs", "VAR_KEYWORD")])
calls = st.builds(
    lambda args, static: ANY_KEYWORDS.canonicalize_signature(
        Signature(args, {k: v for k, v in static.items() if k not in args})
    ),
    st.dictionaries(names, tensors, max_size=3),
    st.dictionaries(names, statics, max_size=3),
)


@given(call=calls)
def test_signature_round_trips_through_yaml(manifest_reader, call):
    (actual,) = parse_signatures(manifest_reader, call.to_yaml())
    assert ANY_KEYWORDS.canonicalize_signature(actual).key == call.key


@given(a=calls, b=calls)
def test_signature_key_and_text_are_printable_and_distinguish_calls(a, b):
    assert a.key.isascii()
    assert a.key.isprintable()
    assert str(a).isprintable()
    assert Signature.from_key(a.key).key == a.key
    assert (a.key == b.key) == (str(a) == str(b))


@given(name=names)
def test_quoted_kernel_name_round_trips(manifest_reader, name):
    assert list(manifest_reader(f"targets: cpu\nkernels:\n  {quote_name(name)}: {{function: a:b}}")[1]) == [name]


expressions = st.recursive(
    st.integers(1, 99).map(str) | st.just("n"),
    lambda e: (
        st.builds("({} {} {})".format, e, st.sampled_from(["+", "-", "*", "//", "%"]), e)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max", "cdiv"]), e, e)
    ),
    max_leaves=6,
)


@given(expression=expressions, n=st.integers(1, 99))
def test_shape_expression_matches_python_arithmetic(expression, n):
    try:
        expected = eval(expression, {"n": n, "cdiv": lambda a, b: a // b + (a % b != 0)})
    except ZeroDivisionError:
        expected = -1
    if 0 <= expected < 2**31:
        assert ShapeExpression(f"f32[{expression}]").resolve({"n": n}).shape == (expected,)
    else:
        with pytest.raises(ValueError, match=r"negative|zero|limit"):
            ShapeExpression(f"f32[{expression}]").resolve({"n": n})


@given(
    offset=st.integers(0, len(VALID_MANIFEST)),
    deleted_length=st.integers(0, 12),
    text=st.text("[]{}:,-&*$\"'\t\n #a1<|?!", max_size=4),
)
def test_randomly_edited_manifest_parses_or_raises_manifest_error_with_position(
    manifest_reader, offset, deleted_length, text
):
    try:
        targets, _ = manifest_reader(VALID_MANIFEST[:offset] + text + VALID_MANIFEST[offset + deleted_length :])
    except ManifestError as error:
        assert all(re.search(r"kernels\.yaml:\d+:\d+: ", line) for line in str(error).splitlines())
    else:
        assert targets
