"""Target selection on a host with a fake TPU."""

import pytest
from support import LIBTPU, V5E, V6E, format_tpu_target, skip_without_backend

skip_without_backend()

import torch_xla

import pallas_aot
from pallas_aot.runtime.backends import xla as backend


@pytest.fixture(scope="module")
def conventions(build_fixture):
    return build_fixture("conventions", "cpu", format_tpu_target("v5e", "v6e"))


@pytest.fixture
def fake_tpu_host(fake_host, monkeypatch):
    monkeypatch.setattr(backend, "_get_device_type", lambda: "TPU")
    return fake_host


@pytest.mark.parametrize(("pci_device", "target"), [("0x0063", V5E), ("0x006f", V6E)])
def test_load_selects_target_from_chip_and_libtpu(conventions, fake_tpu_host, pci_device, target):
    fake_tpu_host(pci_device)
    assert pallas_aot.load(conventions.registry).target == target


@pytest.mark.parametrize(("pci_device", "chip"), [("0x0083", "v8i"), ("0x007c", "v8t")])
def test_load_error_suggests_eighth_generation_chip_by_its_manifest_name(conventions, fake_tpu_host, pci_device, chip):
    fake_tpu_host(pci_device, libtpu="0.0.55")
    with pytest.raises(pallas_aot.TargetError, match=f'libtpu: "0.0.55", tpu: {chip}'):
        pallas_aot.load(conventions.registry)


def test_load_queries_device_kind_if_pci_id_is_unknown(conventions, fake_tpu_host, monkeypatch):
    fake_tpu_host("0xffff")
    monkeypatch.setattr(torch_xla.core.xla_model, "xla_device_kind", lambda: "TPU v5 lite")
    assert pallas_aot.load(conventions.registry).target == V5E


def test_target_error_gives_reason_for_each_target(conventions, fake_tpu_host):
    fake_tpu_host(libtpu="0.0.99")
    with pytest.raises(pallas_aot.TargetError) as error_info:
        pallas_aot.load(conventions.registry)
    assert str(error_info.value).splitlines() == [
        "No built target matches this host, which is a TPU v6e with libtpu 0.0.99.",
        "  cpu: runs only on the CPU device",
        f"  {V5E}: is for v5e, not v6e",
        f"  {V6E}: is for libtpu {LIBTPU}, not 0.0.99",
        'Add `- {libtpu: "0.0.99", tpu: v6e}` under `targets` and run `pallas-aot build`.',
    ]


@pytest.mark.parametrize("requested_target", ["cpu", "v5e", V5E])
def test_load_rejects_requested_target_that_does_not_match_tpu(conventions, fake_tpu_host, requested_target):
    fake_tpu_host()
    with pytest.raises(pallas_aot.TargetError, match="No built target matches"):
        pallas_aot.load(conventions.registry, target=requested_target)


def test_load_requires_explicit_target_for_unknown_libtpu(conventions, fake_tpu_host):
    fake_tpu_host(library="/opt/custom/libtpu.so")
    with pytest.raises(pallas_aot.TargetError, match=r"TPU_LIBRARY_PATH.*Pass `target`"):
        pallas_aot.load(conventions.registry)
    assert pallas_aot.load(conventions.registry, target="v6e").target == V6E


def test_load_rejects_ambiguous_or_unbuilt_target(project):
    project.write_default_project(targets=f"{format_tpu_target('v6e')}, {{libtpu: {LIBTPU}.1, tpu: v6e}}").build()
    for requested_target, message in ("v6e", "v6e is ambiguous"), ("v4", "v4 is not built"), (None, "needs a TPU"):
        with pytest.raises(pallas_aot.TargetError, match=message):
            pallas_aot.load(project.registry, target=requested_target)
    assert pallas_aot.load(project.registry, target=V6E).target == V6E
