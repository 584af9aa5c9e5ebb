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
    """The Python API issues this warning where a command would print one and go on."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append to a message, or an empty string if no choice is close to the word."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def no_such_data(path: Path) -> str:
    """Returns the message for a data path that does not exist, with a similar name if there is one."""
    nearby = (sibling.name for sibling in path.parent.iterdir()) if path.parent.is_dir() else ()
    hint = did_you_mean(path.name, nearby) or " data.path is relative to the recipe's folder."
    return f"{path}: no such data file or folder.{hint}"


def install_command(extra: str) -> str:
    """Returns the pip command that installs an extra.

    The command names the extra's packages, since `orch` on the package index is someone else's project.
    """
    from importlib.metadata import PackageNotFoundError, requires  # Both imports here are slow.

    from packaging.requirements import Requirement

    try:
        declared = [requirement for requirement in map(Requirement, requires("orch") or ()) if requirement.marker]
    except PackageNotFoundError:
        return f'"{sys.executable}" -m pip install -c constraints.txt ".[{extra}]", in the checkout'
    wanted = [
        requirement for requirement in declared if requirement.marker and requirement.marker.evaluate({"extra": extra})
    ]
    names = (
        requirement.name + (f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else "")
        for requirement in wanted
    )
    return f'"{sys.executable}" -m pip install -c "{_CONSTRAINTS}" ' + " ".join(f'"{name}"' for name in names)


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raises an OrchError that names the extra to install if `module` is missing. The module is not imported."""
    if importlib.util.find_spec(module) is None:
        raise OrchError(
            f"{purpose} needs {module}, which comes with the `{extra}` extra. Run: {install_command(extra)}"
        )
