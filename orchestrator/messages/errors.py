"""The errors that reach users as a message and an exit status, never as a traceback."""

import importlib.util
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

_CONSTRAINTS = Path(__file__).parents[1] / "providers" / "bootstrap" / "constraints.txt"


class OrchError(Exception):
    """The run or plan failed. The message says what failed and what to do next."""

    exit_code = 1


class InputError(OrchError):
    """The user's recipe, data or arguments are wrong. Nothing was rented."""

    exit_code = 2


class OrchWarning(UserWarning):
    """What a command would print before it goes on, as the Python API gives it."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing where no choice is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def no_such_data(path: Path) -> str:
    nearby = (each.name for each in path.parent.iterdir()) if path.parent.is_dir() else ()
    hint = did_you_mean(path.name, nearby) or " data.path is relative to the recipe's folder."
    return f"{path}: no such data file or folder.{hint}"


def install_command(extra: str) -> str:
    """It names the extra's own packages. On the package index, `orch` is someone else's project."""
    from importlib.metadata import PackageNotFoundError, requires  # These two are slow to import.

    from packaging.requirements import Requirement

    try:
        declared = [each for each in map(Requirement, requires("orch") or ()) if each.marker]
    except PackageNotFoundError:
        return f'"{sys.executable}" -m pip install -c constraints.txt ".[{extra}]", in the checkout'
    wanted = [each for each in declared if each.marker and each.marker.evaluate({"extra": extra})]
    names = (each.name + (f"[{','.join(sorted(each.extras))}]" if each.extras else "") for each in wanted)
    return f'"{sys.executable}" -m pip install -c "{_CONSTRAINTS}" ' + " ".join(f'"{name}"' for name in names)


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Name the missing extra, without paying for the import of one that is there."""
    if importlib.util.find_spec(module) is None:
        raise OrchError(
            f"{purpose} needs {module}, which comes with the `{extra}` extra. Run: {install_command(extra)}"
        )
