"""A load that builds on a miss stops its build server when it is garbage collected, however it was used."""

import gc

import pytest
from support import DEVICE, make_slow_case, skip_without_backend

skip_without_backend()

import torch
from support.models import compile_fullgraph
from support.references import assert_close, open_device, randn, to_device

import pallas_aot


def call_attention(kernels):
    sdpa = pallas_aot.attention(kernels)
    q = torch.ones(1, 1, 8, 16, device=DEVICE)
    assert sdpa(q, q, q).cpu().allclose(q.cpu())


def call_compiled_attention(kernels):
    sdpa = pallas_aot.attention(kernels)
    q = torch.ones(1, 1, 8, 16, device=DEVICE)
    assert compile_fullgraph(lambda q: sdpa(q, q, q))(q).cpu().allclose(q.cpu())


def call_compiled_kernel(kernels):
    kernel = kernels["k"]
    assert compile_fullgraph(lambda x: kernel(x))(torch.zeros(8, 128, device=DEVICE))[0, 0].item() == 1


def call_kernel_on_meta(kernels):
    assert kernels["k"](torch.zeros(8, 128, device="meta")).is_meta


@pytest.fixture
def load_with_build_on_miss(project):
    open_device()
    project.write_default_project()
    return lambda: pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml")


@pytest.mark.parametrize(
    "use_kernels",
    [
        call_attention,
        call_compiled_kernel,
        make_slow_case(call_compiled_attention),
        make_slow_case(call_kernel_on_meta),
    ],
)
def test_dropped_load_stops_build_server(load_with_build_on_miss, use_kernels):
    kernels = load_with_build_on_miss()
    use_kernels(kernels)
    process = kernels._build_client._server._process
    assert process.poll() is None
    del kernels
    gc.collect()
    assert process.poll() is not None


@pytest.mark.slow
def test_load_that_transformers_no_longer_uses_stops_build_server(build_fixture, load_with_build_on_miss):
    from support.small_models import create_model, make_batch, make_decoder_config

    kernels = load_with_build_on_miss()
    process = kernels._build_client._server._process
    pallas_aot.register_transformers(kernels)
    model = create_model(make_decoder_config("mixtral"), "pallas_aot").to(DEVICE)
    with torch.no_grad():
        model(make_batch()["input_ids"].to(DEVICE))
    pallas_aot.register_transformers(pallas_aot.load(build_fixture("transformers", "cpu").registry))
    del kernels
    gc.collect()
    assert process.poll() is not None


@pytest.mark.slow
def test_exported_program_outlives_its_load(project, load_with_build_on_miss):
    """The program's first backward pass builds the gradient, which restarts the build server."""

    class Layer(torch.nn.Module):
        def forward(self, x):
            return self.kernel(x)

    manifest = (project.path / "kernels.yaml").read_text().replace("signatures:", "grad: x, signatures:")
    project.write("kernel.py", "def f(x): return x * x").write("kernels.yaml", manifest)
    layer = Layer()
    kernels = load_with_build_on_miss()
    layer.kernel = kernels["k"]
    process = kernels._build_client._server._process
    (x,) = to_device(randn(4, 128))
    program = torch.export.export(layer, (x,)).module()
    del layer, kernels
    gc.collect()
    assert process.poll() is not None
    program(x.requires_grad_()).sum().backward()
    assert_close(x.grad, 2 * randn(4, 128))
