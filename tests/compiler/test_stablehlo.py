"""The StableHLO modules of a manifest that names torch_tpu, and the commands on such a registry."""

import json
import os
import shutil

import pytest
from support import Project
from support.small_registries import invoke_cli

from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.serialization import decode_json, encode_json
from pallas_aot.payloads.tables import Table
from pallas_aot.payloads.targets import Target
from pallas_aot.registry.publishing import open_store_for_writing, publish_revision
from pallas_aot.registry.revisions import Revision, open_revision, read_artifact, read_payloads
from pallas_aot.registry.stores import open_store
from pallas_aot.registry.traversal import iter_signature_rows, list_revision_blobs, read_check

V6E = "v6e/libtpu-0.0.53"
TARGET_COUNT = 2
PROGRAM_KINDS = "call", "forward", "backward"
# The kernel and its reference each have a call, forward and backward program. The sample is one more program.
PROGRAMS_PER_ENTRY = 2 * len(PROGRAM_KINDS) + 1
TORCH_TPU_KEY = 'torch_tpu: "0.3", '
MANIFEST = f"""
targets: [cpu, {{{TORCH_TPU_KEY}libtpu: "0.0.53", tpu: v6e}}]
kernels:
  k:
    function: k:f
    reference: k:reference
    sample: k:sample
    grad: x
    signatures: {{args: {{x: "f32[8, 128]", keep: "bool[]", n: "u8[2]", z: "c64[1]"}}}}
"""
SOURCE = """
    import jax, numpy as np
    from training import apply_identity

    def f(x, keep, n, z): return 2 * apply_identity(x), ~keep

    def reference(x, keep, n, z):
        return jax.lax.ragged_dot(x, 2 * np.eye(128, dtype="float32")[None], np.array([8], "int32")), ~keep

    def sample(x, keep, n, z): return {"keep": np.array(True)}
"""


def build_project(project, manifest=MANIFEST, *args):
    project.use_fixture("training").write("k.py", SOURCE).write("kernels.yaml", manifest)
    project.build(*args)
    return project


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """Build without torch_tpu, save that lockfile as old.lock, and build again with torch_tpu."""
    project = build_project(Project(tmp_path_factory.mktemp("migrated")), MANIFEST.replace(TORCH_TPU_KEY, ""))
    shutil.copy(project.lock, project.path / "old.lock")
    return build_project(project)


@pytest.fixture
def migrated_project(shared_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(shared_project.path, tmp_path / "migrated"))
    return Project(tmp_path / "migrated")


def iter_programs(revision):
    for row in iter_signature_rows(revision):
        check = read_check(revision.store, row.entry.check)
        yield from read_artifact(revision.store, row.entry.artifact).get_programs().values()
        yield from [*check.reference.get_programs().values(), check.sample]


def test_programs_have_hlo_and_stablehlo_with_same_payloads(migrated_project):
    revision = open_revision(open_store(migrated_project.registry))
    all_programs = list(iter_programs(revision))
    assert len(all_programs) == TARGET_COUNT * PROGRAMS_PER_ENTRY
    # Only the kernel's three programs on the TPU target contain a Mosaic call.
    assert sum(len(program.calls) for program in all_programs) == len(PROGRAM_KINDS)
    for program in all_programs:
        module = revision.store.read_blob(program.stablehlo)
        assert b"StableHLO_v1.13.0" in module[:32]
        assert all(payload.encode() in module for payload in read_payloads(revision.store, program))


def test_program_records_input_and_output_specs(migrated_project):
    program = next(iter_programs(open_revision(open_store(migrated_project.registry))))
    assert list(map(str, program.inputs)) == ["f32[8, 128]", "bool[]", "u8[2]", "c64[1]"]
    assert list(map(str, program.outputs)) == ["f32[8, 128]", "bool[]"]


def test_registry_format_2_is_required_only_with_torch_tpu(migrated_project):
    files = "old.lock", "kernels.lock", "payloads/CURRENT"
    assert [(migrated_project.path / name).read_text().split("\n")[0] for name in files] == [
        "pallas-aot format 1 needs 0.1.0",
        *["pallas-aot format 2 needs 0.2.0"] * 2,
    ]
    revision = open_revision(open_store(migrated_project.registry))
    # `pallas-aot gc` of 0.1.0 stops at a revision without "targets", so it cannot delete blobs that it does not know.
    assert "targets" not in json.loads(revision.store.read_blob(revision.ref))


def test_locked_build_passes_in_other_directory_without_cache(migrated_project):
    build_project(migrated_project, MANIFEST, "--locked")


def test_copy_and_gc_keep_hlo_and_stablehlo_modules(migrated_project):
    revision = open_revision(open_store(migrated_project.registry))
    reachable_digests = {ref.digest for ref in list_revision_blobs(revision)}
    assert reachable_digests > {
        ref.digest for program in iter_programs(revision) for ref in (program.hlo, program.stablehlo)
    }
    invoke_cli("copy", "payloads", "out.zip")
    invoke_cli("copy", "out.zip", "out")
    assert (migrated_project.path / "out/CURRENT").read_bytes() == (migrated_project.registry / "CURRENT").read_bytes()
    invoke_cli("gc")
    assert set(os.listdir("out/blobs")) == set(os.listdir("payloads/blobs")) == reachable_digests


def test_gc_stops_at_revision_of_later_format(migrated_project):
    store = open_store(migrated_project.registry)
    with open_store_for_writing(store):
        migrated_project.write("later.yaml", "").write(
            "later.lock", f"revision {store.write_blob(encode_json({'format': 3, 'tables': {}}))}"
        )
    files_before = migrated_project.read_files()
    assert "has format 3" in invoke_cli("gc", status=1)
    assert migrated_project.read_files() == files_before


def test_list_command_shows_torch_xla_and_torch_tpu_as_runtimes(migrated_project):
    assert [row["runtimes"] for row in json.loads(invoke_cli("list", "--json"))] == [["torch_xla", "torch_tpu"]] * 2
    assert "torch_xla,torch_tpu" in invoke_cli("list")
    assert "torch_" not in invoke_cli("list", "--lock", "old.lock")


def test_inspect_command_prints_module_format(migrated_project):
    assert "StableHLO for torch_tpu" in invoke_cli("inspect", "k")


def test_inspect_stablehlo_fails_if_revision_has_none(migrated_project):
    assert "has no StableHLO" in invoke_cli("inspect", "k", "--stablehlo", "--lock", "old.lock", status=2)


def test_inspect_stablehlo_prints_selected_program(migrated_project):
    text = invoke_cli("inspect", "k", "--stablehlo", "--program", "backward")
    assert "stablehlo.custom_call @tpu_custom_call" in text


def test_diff_reports_only_module_format_change(migrated_project):
    text = invoke_cli("diff", "old.lock", "kernels.lock")
    assert f"changed k on {V6E}: StableHLO for torch_tpu none -> 1.13.0\nchanged modules of k on {V6E}" in text
    assert "The HLO modules and their payloads are identical" in text
    assert "changed payload" not in text


def test_verify_fails_if_stablehlo_lacks_payload(migrated_project):
    invoke_cli("verify")
    store = open_store(migrated_project.registry)
    target = Target.parse(V6E)
    table = open_revision(store).read_table(target, "k")
    ((key, entry),) = table.parse_entries().items()
    artifact = decode_json(Artifact, store.read_blob(entry.artifact))
    mismatched_artifact = artifact._replace(
        call=artifact.call._replace(stablehlo=read_check(store, entry.check).sample.stablehlo)
    )
    with open_store_for_writing(store):
        table = Table.from_entries(
            table.header, {key: entry._replace(artifact=store.write_blob(encode_json(mismatched_artifact)))}
        )
        publish_revision(
            Revision.write_root(store, {target: {"other": store.write_blob(table.data)}}), store, [target], repair=False
        )
    assert "The StableHLO module for torch_tpu does not contain the HLO module's payload" in invoke_cli(
        "verify", status=1
    )


def test_init_command_writes_installed_torch_tpu_to_manifest(project, monkeypatch):
    for name, version in ("torch_tpu", "0.3.0"), ("libtpu", "0.0.55"):
        project.write(f"site/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
    invoke_cli("init", project.path / "before")
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(project.path / "site")])
        invoke_cli("init", project.path)
    assert 'torch_xla: "2.9"' in (project.path / "before/kernels.yaml").read_text()
    project.build()
    assert {(row["target"], *row["runtimes"][1:]) for row in project.list_rows()} == {
        (target, "torch_tpu") for target in ("cpu", "v5e/libtpu-0.0.55", "v6e/libtpu-0.0.55")
    }
