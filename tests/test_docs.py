"""The manual is true: its tables match the code, its links lead somewhere, and its commands parse."""

import re
import shlex
import tomllib
from itertools import takewhile
from pathlib import Path

import pytest
import typer

from orchestrator import __version__
from orchestrator.cli.app import app
from orchestrator.recipe.keys import all_keys
from tests import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def code_lines(text):
    """Yields the lines of a page's shell code blocks, without their prompts."""
    for block in re.findall(r"^```(?:console|sh|bash)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield from (line.removeprefix("$ ") for line in block.replace("\\\n", " ").splitlines())


def test_the_reference_matches_the_code():
    pages = dict(reference.pages())
    for path, expected in pages.items():
        assert path.read_text(encoding="utf-8") == expected, "Run: python -m tests.reference"
    assert sorted(re.findall(r"<!-- generated: (.*) -->", "".join(pages.values()))) == sorted(reference.TABLES)


def test_every_extra_is_explained():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    page = (ROOT / "docs/install.md").read_text(encoding="utf-8")
    assert [extra for extra in extras if f"`{extra}`" not in page] == ["dev"]


@each_page
def test_nothing_installs_the_package_that_has_our_name_on_pypi(page):
    by_name = r"""(?:install|uv add|uvx)(?: +-\S+(?: +\S+\.txt)?)* +["']?orch\b|(?<![\w/])orch\["""
    assert re.findall(by_name, page.read_text(encoding="utf-8")) == []


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


@each_page
def test_commands_parse_and_keys_exist(page):
    text, commands, keys = page.read_text(encoding="utf-8"), typer.main.get_command(app).commands, set(all_keys())
    for line in code_lines(text):
        if line.startswith("orch ") and not line.startswith("orch --"):
            words = shlex.split(line, comments=True)
            _, name, *arguments = takewhile(lambda word: word[:1] not in (">", "|", "&"), words)
            commands[name].make_context(name, arguments)
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = set(re.findall(rf"(?:`|--set )((?:{sections})\.(?!py\b|md\b|jsonl?\b|yaml\b)[a-z_][a-z_0-9]*)", text))
    assert named <= keys


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_changelog_begins_with_this_version():
    """A resume notices an upgrade only by the version, so a change to a default must raise the version."""
    assert re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[1] == __version__
