"""The manual is true: its tables match the code, its links lead somewhere, and its commands parse."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from orchestrator.cli.app import app
from orchestrator.recipe.keys import all_keys
from tests import reference

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def code_lines(text):
    for block in re.findall(r"^```(?:console|sh|bash)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield from (line.removeprefix("$ ") for line in block.replace("\\\n", " ").splitlines())


def test_the_reference_matches_the_schema_and_the_commands():
    for path, expected in reference.pages():
        assert path.read_text(encoding="utf-8") == expected, "Run: python -m tests.reference"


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
            _, name, *arguments = shlex.split(re.split(r" [>|&]", line)[0], comments=True)
            commands[name].make_context(name, arguments)
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = set(re.findall(rf"(?:`|--set )((?:{sections})\.(?!py\b|md\b|jsonl?\b|yaml\b)[a-z_]+)", text))
    assert named <= keys


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
