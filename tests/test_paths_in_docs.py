"""Every source path that the docs for contributors name exists, and their map of the code has every package."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "docs/contributing.md", *sorted((ROOT / "docs/architecture").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_paths_exist(page):
    paths = re.findall(r"`(\w+/[\w/]*\w\.(?:py|sh))`", page.read_text(encoding="utf-8"))
    assert [path for path in paths if not any((ROOT / top / path).exists() for top in ("", "orchestrator"))] == []


@pytest.mark.parametrize("top", ["orchestrator", "trainers"])
def test_the_map_has_exactly_the_packages_that_exist(top):
    overview = (ROOT / "docs/architecture/overview.md").read_text(encoding="utf-8")
    lines = re.search(rf"^{top}/\n((?:  .*\n)+)", overview, re.MULTILINE)[1].splitlines()
    mapped = {name for line in lines for name in re.findall(r"(\w+)/", line.strip().partition("  ")[0])}
    assert mapped == {path.parent.name for path in (ROOT / top).glob("*/__init__.py")}
