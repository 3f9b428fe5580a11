"""Tests of the text and Markdown output of `pallas-aot diff`."""

import re
import shutil

from support import HISTORY_TARGETS, V5E, make_manifest


class TestDiff:
    def test_diff_of_lockfiles_shows_mlir_if_registry_is_available(self, two_revision_project):
        lines = two_revision_project.run_cli("diff", "old.lock", "kernels.lock").stdout.splitlines()
        assert f"changed payload of k on {V5E}: x: f32[8, 128]" in lines
        changed_constants = [line[0] + line.partition("constant")[2] for line in lines if line.startswith(("- ", "+ "))]
        assert changed_constants == ["- 1.000000e+00 : f32", "+ 2.000000e+00 : f32"] * 2
        assert lines[-1] == "3 changed."

    def test_diff_of_identical_revisions_reports_no_changes(self, two_revision_project):
        assert two_revision_project.run_cli("diff", "payloads", "kernels.lock").stdout == "No changes.\n"

    def test_diff_of_lockfiles_without_registry_omits_mlir(self, two_revision_project):
        shutil.rmtree(two_revision_project.registry)
        result = two_revision_project.run_cli("diff", "old.lock", "kernels.lock")
        *change_lines, _ = result.stdout.splitlines()
        assert len(change_lines) == 3  # The diff has one line for each of the three targets.
        assert "revision was not found" in result.stderr

    def test_diff_markdown_escapes_names(self, two_revision_project):
        two_revision_project.run_cli("copy", "payloads", "before.zip")
        manifest = make_manifest(targets=HISTORY_TARGETS)
        two_revision_project.write_default_project(3).write(
            "kernels.yaml", manifest + manifest.splitlines()[-1].replace(" k:", ' "a|`<b>@me":')
        )
        two_revision_project.build()
        text = two_revision_project.run_cli("diff", "before.zip", "payloads", "--markdown").stdout
        assert text.startswith("**Kernels:** 3 added and 3 changed.")
        assert text.count("```diff") == 2
        rows = [line for line in text.splitlines() if line.startswith("| added")]
        column_count = 5
        assert [row.count("|") for row in rows] == [column_count + 1] * 3
        assert not re.search("<b>|@|`", "".join(rows))
        assert "removed signature" in two_revision_project.run_cli("diff", "payloads", "before.zip", "--brief").stdout
