"""Tests of the manual: its examples, its links and its generated reference. CONTRIBUTING.md describes the markers."""

import ast
import doctest
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, make_slow_case, requires_backend, requires_pinned_jax, run_command

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples" / "README.md"])
MARKED_BLOCK = re.compile(
    r"^<!-- test(?P<fails> fails)?(?:: (?P<path>\S+))? -->\n```(?P<language>\w+)\n(?P<code>.*?)^```", re.DOTALL | re.M
)
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.M)
# The examples run as a user would run them: with the installed commands, and with XLA's default flags.
EXAMPLE_ENV = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "XLA_FLAGS": ""}


def get_page_id(page):
    return str(page.relative_to(ROOT))


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text())


def list_links(page):
    return re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`]*`", "", read_prose(page)))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def apply_diff(path, diff):
    lines = diff.splitlines(keepends=True)
    old_text = "".join(line[1:] for line in lines if line[0] in " -")
    new_text = "".join(line[1:] for line in lines if line[0] in " +")
    assert path.read_text().count(old_text) == 1
    path.write_text(path.read_text().replace(old_text, new_text))


def check_console_session(project, session, expected_status):
    """Run each `$` command, and compare the lines below it with its stdout, or with its stderr if stdout is empty."""
    for step in re.split(r"^\$ ", session, flags=re.M)[1:]:
        command, _, expected_output = step.partition("\n")
        process = run_command("bash", "-c", command, cwd=project.path, env=EXAMPLE_ENV, status=expected_status)
        output = process.stdout or process.stderr
        assert doctest.OutputChecker().check_output(expected_output, output, doctest.ELLIPSIS), f"$ {command}\n{output}"


@requires_backend
@requires_pinned_jax
@pytest.mark.parametrize(
    "page",
    [
        page if page == ROOT / "README.md" else make_slow_case(page)
        for page in PAGES
        if MARKED_BLOCK.search(page.read_text())
    ],
    ids=get_page_id,
)
def test_marked_examples_run_in_empty_directory(page, project):
    for block in MARKED_BLOCK.finditer(page.read_text()):
        if block["language"] == "diff":
            apply_diff(project.path / block["path"], block["code"])
        elif block["path"]:
            project.write(block["path"], block["code"])
        elif block["language"] == "console":
            check_console_session(project, block["code"], expected_status=1 if block["fails"] else 0)
        elif block["language"] == "sh":
            run_command("bash", "-e", "-c", block["code"], cwd=project.path, env=EXAMPLE_ENV)
        else:
            project.run_python(block["code"], env=EXAMPLE_ENV)

    assert project.list_rows()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_every_marker_precedes_code_block(page):
    text = page.read_text()

    assert len(re.findall(r"^<!-- test", text, re.M)) == len(MARKED_BLOCK.findall(text))


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    """The manual has no external links, because no test could check them."""
    broken_links = []
    for link in list_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)

    assert broken_links == []


def test_every_page_is_linked_from_readme_or_contributing():
    index_pages = {ROOT / "README.md", ROOT / "CONTRIBUTING.md"}
    linked_pages = {ROOT / link.partition("#")[0] for page in index_pages for link in list_links(page)}

    assert set(PAGES) - linked_pages == {ROOT / "README.md"}


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_tables_have_no_empty_heading(page):
    prose = read_prose(page)
    header_rows = re.findall(r"^(\|.*\|)\n\|-", prose, re.M)

    assert [row for row in header_rows if re.search(r"\|\s*\|", row)] == []
    assert re.findall(r"^\|\s*\|.*", prose, re.M) == []


def test_generated_reference_matches_code():
    """The script exits with status 1, and prints a diff, if a page is out of date."""
    run_command(sys.executable, ROOT / "scripts" / "generate_reference.py", "--check", status=0)


def test_every_command_has_reference_section():
    from pallas_aot.cli import main

    sections = re.findall(r"<!-- generated: command (\w+) -->", (ROOT / "docs/reference/commands.md").read_text())

    assert sorted(sections) == sorted(main.list_commands(None))


def list_message_templates():
    """Return the package's string literals, with `...` in place of each interpolated value."""
    templates = []
    for path in (ROOT / "pallas_aot").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                templates.append(
                    "".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values)
                )
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                templates.append(node.value)
    return templates


def test_troubleshooting_quotes_current_messages():
    own_sections = (ROOT / "docs" / "troubleshooting.md").read_text().partition("\n## libtpu\n")[0]
    messages = re.findall(r"^### `(.*)`$", own_sections, re.M)
    templates = "\n".join(list_message_templates())

    assert messages
    assert [message for message in messages if message not in templates] == []
