"""The reference tables of the manual, from the schema and the commands. `python -m tests.reference` rewrites them."""

import re
from pathlib import Path

import typer

from orchestrator.cli.app import app
from orchestrator.recipe.keys import SETTINGS

DOCS = Path(__file__).parent.parent / "docs"
_TABLE = re.compile(r"(?<=<!-- reference -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _keys():
    for key, field in SETTINGS.items():
        unset = field.is_required() or field.default in (None, (), {})
        default = "" if unset else f"`{str(field.default).lower()}`"
        yield f"| `{key}` | {default} | {' '.join(field.description.split())} |"


def recipe_keys():
    return "\n".join(["| key | default | meaning |", "|---|---|---|", *_keys(), ""])


def commands():
    rows = ["| command | does | options |", "|---|---|---|"]
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p.metavar or p.name.upper() for p in command.params if p.param_type_name == "argument"]
        options = " ".join(f"`{p.opts[0]}`" for p in command.params if p.param_type_name == "option")
        rows.append(f"| `{' '.join([name, *arguments])}` | {command.help.splitlines()[0]} | {options} |")
    return "\n".join([*rows, ""])


def pages():
    """Each page's path, with the text that it should have."""
    for name, table in (("recipes.md", recipe_keys()), ("commands.md", commands())):
        text, count = _TABLE.subn(lambda _, table=table: table, (DOCS / name).read_text(encoding="utf-8"))
        assert count == 1
        yield DOCS / name, text


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
