"""List and copy the recipes that come with orch, for `orch init --from`."""

import re
import shlex
from pathlib import Path

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.scaffold.files import write_recipe

_IN_A_WHEEL = Path(__file__).with_name("recipes")
_IN_A_CHECKOUT = Path(__file__).parents[2] / "recipes"


def shipped_recipes() -> dict[str, str]:
    """Maps each recipe's name to the first sentence of its opening comment."""
    descriptions = {}
    for path in sorted(_folder().glob("*.yaml")):
        comment = re.match(r"(# .*\n)*", path.read_text(encoding="utf-8"))
        text = " ".join(line[2:] for line in (comment[0] if comment else "").splitlines())
        descriptions[path.stem] = re.split(r"[.:](?: |$)", text)[0]
    return descriptions


def copy_shipped(wanted: str, path: Path | None) -> list[Path]:
    """Copies a recipe, with the files that it names. The recipe is the first of the returned paths."""
    names = list(shipped_recipes())
    name = Path(wanted).name.lower().removesuffix(".yaml").replace("-", "_")
    if name not in names:
        raise InputError(
            f"No recipe named {wanted} is shipped.{did_you_mean(name, names)} There are: {', '.join(names)}."
        )
    path, text = path or Path(f"{name}.yaml"), (_folder() / f"{name}.yaml").read_text(encoding="utf-8")
    others = [file for file in _folder().iterdir() if file.is_file() and file.suffix not in (".yaml", ".md")]
    extra_files = {file.name: file.read_bytes() for file in others if file.name in text}
    shell_path = shlex.quote(path.as_posix()) if str(path).isprintable() else "RECIPE"
    return write_recipe(path, text.replace(f"recipes/{name}.yaml", shell_path), extra_files)


def _folder() -> Path:
    return _IN_A_WHEEL if any(_IN_A_WHEEL.glob("*.yaml")) else _IN_A_CHECKOUT
