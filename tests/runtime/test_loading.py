"""`load` on revisions, copies, zip archives and corrupt files."""

import importlib.resources
import json
import pickle
import shutil
import sys

import pytest
from support import ROOT, V6E, get_added_constant, requires_backend
from support.small_registries import invoke_cli

import pallas_aot
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import open_store


@requires_backend
class TestLoading:
    def test_load_with_old_lockfile_rolls_back(self, two_revision_project):
        assert get_added_constant(two_revision_project.registry) == 2
        assert get_added_constant(two_revision_project.registry, lock=two_revision_project.path / "old.lock") == 1

    @pytest.mark.parametrize("destination", ["part", "part.zip"])
    def test_target_omitted_from_copy_is_not_reported_as_corruption(
        self, two_revision_project, monkeypatch, destination
    ):
        monkeypatch.chdir(two_revision_project.path)
        invoke_cli("copy", "payloads", destination, "--target", "v6e")
        for options in {}, {"lock": "kernels.lock"}, {"lock": "kernels.lock", "target": "cpu"}:
            with pytest.raises(pallas_aot.TargetError, match=f"{destination} is a partial copy without cpu"):
                pallas_aot.load(destination, **options)
        invoke_cli(
            "copy", "payloads", destination, "--lock", "old.lock"
        )  # The copy's head now has no record of the revision that kernels.lock pins.
        with pytest.raises(pallas_aot.TargetError, match="partial copy without cpu"):
            pallas_aot.load(destination, lock="kernels.lock")
        assert pallas_aot.load(destination, lock="kernels.lock", target="v6e").preload().target == V6E
        list_output = invoke_cli("list", destination, "--lock", "kernels.lock")
        assert V6E in list_output
        assert "cpu" not in list_output

    def test_missing_table_listed_in_head_is_reported_as_corruption(self, two_revision_project):
        (table,) = open_revision(open_store(two_revision_project.registry)).tables[CPU].values()
        (two_revision_project.registry / "blobs" / table.digest).unlink()
        with pytest.raises(pallas_aot.DamagedRegistryError, match="is missing blobs/"):
            pallas_aot.load(two_revision_project.registry, lock=two_revision_project.lock)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"on_miss": "Build"}, "Invalid on_miss 'Build'"),
            ({"manifest": "kernels.yaml"}, 'require on_miss="build"'),
            ({"python": sys.executable}, 'require on_miss="build"'),
        ],
    )
    def test_load_rejects_invalid_or_ineffective_option(self, two_revision_project, options, message):
        with pytest.raises(pallas_aot.UsageError, match=message):
            pallas_aot.load(two_revision_project.registry, **options)

    def test_loaded_and_unpickled_kernels_keep_their_revision(self, two_revision_project):
        kernels = pallas_aot.load(two_revision_project.registry)
        two_revision_project.write_default_project(3).build()
        assert get_added_constant(kernels) == 2
        assert get_added_constant(pickle.loads(pickle.dumps(kernels))) == 2
        assert get_added_constant(two_revision_project.registry) == 3

    def test_preloaded_kernels_run_without_registry(self, two_revision_project):
        kernels = pallas_aot.load(two_revision_project.registry).preload()
        shutil.rmtree(two_revision_project.registry)
        assert get_added_constant(kernels) == 2

    def test_load_does_not_write_to_registry(self, two_revision_project):
        two_revision_project.run_python("""
            import os, sys, torch, torch_xla, pallas_aot
            def reject_write(event, args):
                if event == "open" and "payloads/" in str(args[0]) and "__pycache__" not in str(args[0]):
                    assert args[2] & os.O_ACCMODE == os.O_RDONLY, args
            sys.addaudithook(reject_write)
            os.remove("payloads/.writer") if os.path.exists("payloads/.writer") else None
            files_before = os.listdir("payloads")
            pallas_aot.load("payloads", lock="kernels.lock").preload()
            assert os.listdir("payloads") == files_before
        """)

    def test_flipped_byte_or_truncation_is_detected_before_kernel_runs(self, project):
        project.write_default_project().build()
        files = [project.lock, project.registry / "CURRENT", *(project.registry / "blobs").iterdir()]
        assert len(files) == 6
        for file in files:
            data = file.read_bytes()
            is_blob = file.parent.name == "blobs"
            positions = range(0, len(data), 37 if is_blob else 1)
            corrupt_versions = [data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :] for index in positions]
            for corrupt_data in [
                *corrupt_versions,
                *(data[:index] for index in positions if is_blob or index < len(data) - 1),
                data + b"x",
            ]:
                file.write_bytes(corrupt_data)
                with pytest.raises(
                    (pallas_aot.RegistryError, pallas_aot.LockError), match=file.name if is_blob else None
                ):
                    get_added_constant(project.registry, lock=project.lock if file == project.lock else None)
            file.write_bytes(data)
        assert get_added_constant(project.registry, lock=project.lock) == 1

    def test_flipped_byte_in_zip_never_changes_result(self, project):
        project.write_default_project().build()
        project.run_cli("copy", "payloads", "a.zip")
        data = (project.path / "a.zip").read_bytes()
        detected_count = 0
        indices = range(0, len(data), 3)
        for index in indices:
            (project.path / "b.zip").write_bytes(data[:index] + bytes([data[index] ^ 0x55]) + data[index + 1 :])
            try:
                # If the load succeeds, the flipped byte is in an unused date or attribute field of the zip file.
                assert get_added_constant(project.path / "b.zip") == 1
            except pallas_aot.RegistryError:
                detected_count += 1
        assert detected_count > 0.8 * len(indices)

    @pytest.mark.parametrize("zipped_package", [False, True])
    @pytest.mark.parametrize("name", ["payloads", "payloads.zip"])
    def test_load_reads_registry_from_package_data(self, two_revision_project, monkeypatch, zipped_package, name):
        two_revision_project.run_cli("copy", "payloads", f"site/shipped/{name}")
        shutil.copy(
            two_revision_project.lock, two_revision_project.write("site/shipped/__init__.py", "").path / "site/shipped"
        )
        site = two_revision_project.path / "site"
        monkeypatch.syspath_prepend(shutil.make_archive(site, "zip", site) if zipped_package else site)
        monkeypatch.delitem(sys.modules, "shipped", raising=False)
        files = importlib.resources.files("shipped")
        kernels = pallas_aot.load(files / name, lock=files / "kernels.lock")
        assert get_added_constant(pickle.loads(pickle.dumps(kernels))) == 2

    def test_load_reads_user_made_zip_of_registry(self, two_revision_project):
        project_path = two_revision_project.path
        archive = shutil.make_archive(project_path / "user", "zip", project_path, "payloads")
        assert get_added_constant(archive) == 2

    def test_frozen_format_1_registry_loads_and_runs(self):
        import torch

        directory = ROOT / "tests" / "format-1"
        kernels = pallas_aot.load(directory / "payloads", lock=directory / "kernels.lock").preload()
        x = torch.full((128, 1024), 3.0).bfloat16().to("xla")
        weight = torch.ones(1024).bfloat16().to("xla")
        output = kernels["rms_norm"](x, weight.requires_grad_())
        output.sum().backward()
        assert output[5, 5].item() == 1
        assert weight.grad[5].item() == 128
        (payload,) = pallas_aot.load(directory / "payloads", target="v6e")["rms_norm"].payloads(x, weight)
        assert "body" in json.loads(payload)["custom_call_config"]
