"""The graph that a TPU target builds, on a machine with no TPU."""

import json
import re

import pytest
from support import format_tpu_target, requires_pinned_jax, skip_without_backend

skip_without_backend()

import torch
import torch_xla
from support.references import assert_close, get_pending_hlo, make_int32_tensor, make_random_tensors, randn, to_device

import pallas_aot


@pytest.fixture(scope="module")
def conventions(build_fixture):
    return build_fixture("conventions", "cpu", format_tpu_target("v6e"))


@pytest.fixture(scope="module")
def kernels(conventions):
    return pallas_aot.load(conventions.registry, target="v6e")


def test_graph_keeps_operations_around_custom_call(kernels):
    text = get_pending_hlo(kernels["swapped"](*to_device(*make_random_tensors(2, 8, 128))))
    x, y = (re.search(rf"(%\S+) = \S+ parameter\({n}\)", text)[1] for n in range(2))
    call = re.search(r"(%\S+) = \S+ custom-call\((.*?)\), custom_call_target=\"tpu_custom_call\"", text)
    assert re.findall(r"%[\w.]+", call[2]) == [y, x]
    assert re.search(rf"multiply\(.*{call[1]}", text)


def test_custom_call_metadata_has_kernel_name_without_source_location(kernels):
    x, count = to_device(randn(8, 128), make_int32_tensor(0)[0])
    output = kernels["nested"]([x, x], {"a": x, "b": x, "c": None}, count)["a"][1]
    calls = re.findall(
        r"custom-call\(.*? (metadata=\{.*?\})",
        get_pending_hlo(output, kernels["update"](*to_device(*make_update_inputs()))),
    )
    assert calls == [f'metadata={{op_name="{name}"}}' for name in ("kernel", "subtract_kernel", "update")]


def test_payload_is_accepted_by_torch_xla_custom_call(kernels):
    tensors = to_device(*make_random_tensors(2, 8, 128))
    (payload,) = kernels["subtract"].payloads(*tensors)
    (output,) = torch_xla._XLAC._xla_tpu_custom_call(tensors, payload, [[8, 128]], [torch.float32])
    assert payload in get_pending_hlo(output)
    assert payload in get_pending_hlo(kernels["subtract"](*tensors))


def test_payloads_returns_one_entry_per_pallas_call(kernels):
    x = randn(8, 128)
    first, second = kernels["nested"].payloads([x, x], {"a": x, "b": x, "c": None}, make_int32_tensor(0)[0])
    assert first != second == kernels["subtract"].payloads(x, x)[0]
    assert kernels["plain"].payloads(x) == []


@requires_pinned_jax  # A newer JAX's payload is downgraded for libtpu, which drops the boolean compiler flag.
def test_payload_keeps_boolean_flag(kernels):
    x = randn(8, 128)
    assert json.loads(kernels["flagged"].payloads(x, x)[0])["flag_configs"][0]["value"] == {"boolean_value": True}


# Downgrading a payload fails on this integer compiler flag, so the shared `kernels` fixture cannot include it.
@requires_pinned_jax
def test_payload_keeps_integer_flag(project):
    x = randn(8, 128)
    static = {"flag": "XLA_TPU_STORE_TO_LOAD_FORWARDING_WINDOW", "value": 1024}
    signature = {"args": {"x": "f32[8, 128]", "y": "f32[8, 128]"}, "static": static}
    entries = json.dumps({"k": {"function": "conventions:flagged", "signatures": signature}})
    project.use_fixture("conventions").write(
        "kernels.yaml", f"targets: {format_tpu_target('v6e')}\nkernels: {entries}"
    ).build()
    (payload,) = pallas_aot.load(project.registry, target="v6e")["k"].payloads(x, x, **static)
    assert json.loads(payload)["flag_configs"][0]["value"] == {"integer_value": 1024}


def make_update_inputs():
    return randn(6, 8, 128), randn(3, 8, 128), make_int32_tensor(4, 1, 2), make_int32_tensor(3)[0]


def test_graph_contains_input_output_alias(kernels):
    assert "output_to_operand_aliasing={{}: (2, {})}" in get_pending_hlo(
        kernels["update"](*to_device(*make_update_inputs()))
    )


@pytest.mark.parametrize("donate", [True, False])
def test_compiled_update_donates_buffer_only_with_dynamo_set_buffer_donor(conventions, donate):
    update = pallas_aot.load(conventions.registry)["update"]

    @torch.compile(backend="openxla", fullgraph=True)
    def step(cache, *rest):
        if donate:
            torch.ops.xla.dynamo_set_buffer_donor_(cache, True)
            return cache.copy_(update(cache, *rest))
        return update(cache, *rest)

    inputs = make_update_inputs()
    original_cache, rows, slots, _ = inputs
    cache, *rest = to_device(*inputs)
    torch_xla.sync(wait=True)
    address = torch_xla._XLAC._unsafe_buffer_pointer(cache)
    output = step(cache, *rest)
    torch_xla.sync(wait=True)
    updated_cache = original_cache.index_put((slots.long(),), 2 * rows)
    assert_close(output, updated_cache)
    assert_close(cache, updated_cache if donate else original_cache)
    assert (torch_xla._XLAC._unsafe_buffer_pointer(cache if donate else output) == address) == donate
