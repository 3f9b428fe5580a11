"""Tests specific to torch_tpu: its graphs, input validation before its binding, donation, and target selection."""

import re

import pytest
from support import DEVICE, NO_CPU_IMPLEMENTATION, ROOT, SIDE_EFFECT_KERNELS, V5E, V6E, format_tpu_target, make_manifest

if DEVICE != "tpu":
    pytest.skip("`scripts/dev.py torch-tpu` runs these", allow_module_level=True)

import torch
from support.models import compile_fullgraph
from support.references import (
    assert_close,
    defer_execution,
    get_pending_hlo,
    make_int32_tensor,
    make_random_tensors,
    randn,
    to_device,
)

import pallas_aot
from pallas_aot import CallError, TargetError
from pallas_aot.runtime.backends import tpu as backend

UPDATE_INPUTS = randn(6, 8, 128), randn(3, 8, 128), make_int32_tensor(4, 1, 2), make_int32_tensor(3)[0]
ALIAS_ATTRIBUTE = "output_operand_alias<output_tuple_indices = [], operand_index = 2, operand_tuple_indices = []>"


@pytest.fixture(scope="module")
def conventions(build_fixture):
    return build_fixture("conventions", "cpu", format_tpu_target("v6e"))


@pytest.fixture(scope="module")
def training(build_fixture):
    return build_fixture("training", "cpu", format_tpu_target("v6e"))


def extract_payloads(text):
    """Return the payloads in the MLIR `text`, which escapes a character as a backslash and two hex digits."""
    configs = re.findall(r'@tpu_custom_call\(.*?backend_config = "(.*?)"', text)
    return [re.sub(r"\\([0-9A-F]{2})", lambda match: chr(int(match[1], 16)), config) for config in configs]


def test_graph_contains_stored_payload_with_alias(conventions):
    update = pallas_aot.load(conventions.registry, target="v6e")["update"]
    inputs = to_device(*UPDATE_INPUTS)
    with defer_execution():
        text = get_pending_hlo(update(*inputs))
    assert extract_payloads(text) == [conventions.run_cli("inspect", "update", "--payload").stdout.removesuffix("\n")]
    assert ALIAS_ATTRIBUTE in text
    assert "buffer_donor" not in text


def test_graph_contains_multiple_payloads_with_surrounding_operations(conventions):
    kernels = pallas_aot.load(conventions.registry, target="v6e")
    x, y, unused = to_device(*make_random_tensors(2, 8, 128), make_int32_tensor(0)[0])
    arguments = [x, y], {"a": x, "b": y, "c": None}, unused
    with defer_execution():
        nested = get_pending_hlo(kernels["nested"](*arguments)["a"][1])
        swapped = get_pending_hlo(kernels["swapped"](x, y))
    assert extract_payloads(nested) == kernels["nested"].payloads(*arguments)
    assert re.search(r"(?s)(%\d+) = stablehlo.custom_call @tpu_custom_call\(%arg1, %arg0\).*multiply .*\1", swapped)


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_graph_contains_payload_and_donates_only_in_place(conventions, in_place):
    from torch_tpu._internal.compile import tpu_torch_compile

    update = pallas_aot.load(conventions.registry, target="v6e")["update"]
    kernel = update.in_place({"cache": 0}) if in_place else update
    compile_graph = tpu_torch_compile.traverse_and_compile
    texts = []
    donated_inputs = []

    # Record the graph first, because XLA's CPU back end fails to compile the TPU payload.
    def record_and_compile(result_tensors, argument_tensors, **options):
        texts.append(
            tpu_torch_compile.serialize_mlir_text(tpu_torch_compile.build_mlir(result_tensors, argument_tensors))
        )
        donated_inputs.extend(argument_tensors[index].shape for index in options["donated_inputs"])
        return compile_graph(result_tensors=result_tensors, argument_tensors=argument_tensors, **options)

    torch._dynamo.reset()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="tpu_custom_call"):
        patch.setattr(tpu_torch_compile, "traverse_and_compile", record_and_compile)
        compile_fullgraph(lambda *args: kernel(*args))(*to_device(*UPDATE_INPUTS)).cpu()
    assert extract_payloads(texts[0]) == update.payloads(*UPDATE_INPUTS)
    assert ALIAS_ATTRIBUTE in texts[0]
    assert "buffer_donor" not in texts[0]
    assert donated_inputs == ([UPDATE_INPUTS[0].shape] if in_place else [])


def test_eager_update_donates_buffer(conventions, monkeypatch):
    cache, *rest = to_device(*UPDATE_INPUTS)
    monkeypatch.setattr(backend, "overwrite_tensor", lambda tensor, value: value)
    pallas_aot.load(conventions.registry)["update"].in_place({"cache": 0})(cache, *rest).cpu()
    with pytest.raises(RuntimeError, match="donated"):
        cache.cpu()


@pytest.mark.parametrize("modify_residual", [lambda t: t.bfloat16(), lambda t: t.flatten()], ids=["dtype", "shape"])
def test_backward_rejects_modified_residual(training, modify_residual):
    kernel = pallas_aot.load(training.registry)["affine"]
    x, w = to_device(randn(8, 128), randn(128, 128))
    with torch.autograd.graph.saved_tensors_hooks(modify_residual, lambda tensor: tensor):
        output = kernel(x.requires_grad_(), w)
    with pytest.raises(CallError, match=r"backward pass of .*affine takes f32\[.* but got torch"):
        output.sum().backward()


def test_operator_rejects_invalid_tensors(training):
    x, w = to_device(randn(8, 128), randn(128, 128))
    operator = pallas_aot.load(training.registry)["affine"].operator(x, w)
    backward = getattr(torch.ops.pallas_aot, f"{operator.name().partition('::')[2]}_backward")
    for tensors in [x], [x, w, w]:
        with pytest.raises(CallError, match="takes 2 tensors"):
            operator(tensors)
    for tensors in [x, x], [x.half(), w]:
        with pytest.raises(pallas_aot.UndeclaredCallError):
            operator(tensors)
    with pytest.raises(CallError, match="backward pass"):
        backward([x], [8, 128, 128, 128])


def test_kernel_returns_empty_output(project):
    project.write_default_project().write("kernel.py", "def f(x): return x[:0], x.sum()")
    kernel = pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml")["k"]
    empty, total = kernel(*to_device(randn(4, 128)))
    assert empty.cpu().shape == (0, 128)
    assert_close(total, randn(4, 128).sum())


@pytest.fixture
def fake_tpu_host(fake_host, monkeypatch):
    def install_fake_host(*args, **kwargs):
        fake_host(*args, **kwargs)
        # `load` must not call `_get_local_device_attributes`, which would open the device.
        monkeypatch.delattr(backend._device_ops_backend, "_get_local_device_attributes")

    return install_fake_host


@pytest.mark.parametrize(("pci_device", "target"), [("0x0063", V5E), ("0x006f", V6E)])
def test_load_selects_target_from_chip_and_libtpu(project, fake_tpu_host, pci_device, target):
    project.write_default_project(targets=f"cpu, {format_tpu_target('v5e', 'v6e')}").build()
    fake_tpu_host(pci_device)
    assert pallas_aot.load(project.registry).target == target


@pytest.mark.parametrize(
    ("libtpu", "expected_prefix"),
    [
        ("0.0.53", "No built target matches this host, which is a TPU v6e with libtpu 0.0.53."),
        ("0.0.21", "v6e/libtpu-0.0.21 is built with no modules for torch_tpu."),
    ],
)
def test_load_of_torch_xla_registry_suggests_torch_tpu_target(fake_tpu_host, libtpu, expected_prefix):
    fake_tpu_host(libtpu=libtpu)
    with pytest.raises(TargetError) as error_info:
        pallas_aot.load(ROOT / "tests/format-1/payloads")
    assert str(error_info.value).startswith(expected_prefix)
    assert f'Add `- {{torch_tpu: "0.3", libtpu: "{libtpu}", tpu: v6e}}` under `targets`' in str(error_info.value)


@pytest.mark.slow
def test_kernel_without_torch_tpu_module_is_reported_and_built_on_miss(project):
    manifest = make_manifest() + make_manifest().splitlines()[-1].replace(" k:", " other:")
    project.write_default_project().write("kernels.yaml", manifest.replace('torch_tpu: "0.3", ', "")).build()
    assert "cpu is built with no modules for torch_tpu" in project.run_cli("doctor", status=1).stdout
    kernels = pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml")
    assert kernels["other"](torch.zeros(8, 128, device="tpu"))[0, 0].item() == 1
    project.write("kernels.yaml", manifest).build("--only", "k")
    with pytest.raises(TargetError, match="no torch_tpu modules for other"):
        pallas_aot.load(project.registry)


@pytest.mark.slow
def test_docs_example_runs_on_torch_tpu(project):
    blocks = dict(
        re.findall(r"(?s)-->\n```(\w+)\n(.*?)```", (ROOT / "docs" / "how-to" / "use-torch-tpu.md").read_text())
    )
    project.write("kernels.yaml", blocks["yaml"]).build()
    assert project.run_python(blocks["python"] + "print(q.grad.device)").stdout.endswith("tpu:0\n")


@pytest.mark.slow
def test_load_without_tpu_reports_missing_device(conventions):
    program = "import pallas_aot; pallas_aot.load()"
    process = conventions.run_python(program, status=1, env={"PYTHONPATH": "", "TPU_VISIBLE_DEVICE_PATHS": ""})
    assert "torch_tpu is installed, but it has found no TPU" in process.stderr


@pytest.mark.parametrize("name", [*SIDE_EFFECT_KERNELS, "beside_shard_map"])
def test_kernel_with_side_effects_passes_partitioning(build_fixture, name):
    kernel = pallas_aot.load(build_fixture("side_effects", "cpu", format_tpu_target("v6e")).registry, target="v6e")[
        name
    ]
    mesh_arguments = [{"mesh": {"x": 1}}] if name == "beside_shard_map" else []

    with pytest.raises(Exception, match=NO_CPU_IMPLEMENTATION):
        kernel(*to_device(randn(32, 128)), *mesh_arguments).cpu()


def test_inspect_prints_stablehlo_with_side_effects(build_fixture):
    text = (
        build_fixture("side_effects", "cpu", format_tpu_target("v6e"))
        .run_cli("inspect", "one_output", "--target", "v6e", "--stablehlo")
        .stdout
    )
    assert "sdy.manual_computation" in text
