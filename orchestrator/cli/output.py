"""Prints for all commands. Results go to stdout and everything else to stderr, and text is never read as markup."""

import json
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.notices import Notice, warning
from orchestrator.messages.units import usd
from orchestrator.runs.people import current_user
from orchestrator.system.threads import start_thread
from orchestrator.text.cleaning import strip_control_codes

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_NOTICE_STYLES = {"warning": "yellow", "preemption": "yellow", "checkpoint": "dim", "success": "green"}


@cache
def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console  # rich is slow to import, and `--help` does not need it.

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def show(text: str = "", style: str | None = None) -> None:
    """Prints a result on stdout."""
    console().print(strip_control_codes(text), style=style, soft_wrap=True)


def say(text: str, style: str | None = None) -> None:
    """Prints progress or advice on stderr."""
    console(stderr=True).print(strip_control_codes(text), style=style, soft_wrap=True)


def show_notice(notice: Notice, prefix: str = "") -> None:
    say(f"{prefix}{notice}", _NOTICE_STYLES.get(notice.kind))


def warn(text: str) -> None:
    show_notice(warning(text))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Returns a table without borders. A header that starts with '>' aligns its column to the right."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for header in headers:
        result.add_column(header.lstrip(">"), justify="right" if header[:1] == ">" else "left", overflow="fold")
    for row in rows:
        result.add_row(*(strip_control_codes(str(cell)) for cell in row))
    return result


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    console().print(table(headers, rows))


def show_json(document: dict[str, Any]) -> None:
    print(json.dumps(_without_nan(document), indent=2))


def _without_nan(value: Any) -> Any:
    """Returns the value with None in place of every NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def show_progress(text: str) -> Iterator[Callable[[str], None]]:
    """Shows a spinner while the block runs, or occasional lines in a pipe. Yields a function that replaces the text."""
    from rich.text import Text

    if console(stderr=True).is_terminal:
        with console(stderr=True).status(Text(strip_control_codes(text))) as status:
            yield lambda update: status.update(Text(strip_control_codes(update)))
        return
    latest, done = [text], threading.Event()

    def report() -> None:  # The pauses keep quick work silent, and a log short.
        printed, pause_s = None, 2.0
        while not done.wait(pause_s):
            if printed != latest[0]:
                printed, pause_s = latest[0], 5.0
                say(printed)

    start_thread(report)
    try:
        yield lambda update: latest.__setitem__(0, update)
    finally:
        done.set()


def confirm(question: str, *, yes: bool, action: str) -> None:
    """Asks a question unless `yes` is set. Raises an error if the user declines, or if there is no terminal."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise InputError(f"Refusing to {action} with no terminal to ask on. Add --yes to go ahead.")
    print(f"{strip_control_codes(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise OrchError("Nothing was done.")


def confirm_if_not_owner(owner: str | None, name: str, *, yes: bool) -> None:
    """Asks before cancelling what another person launched. Without a terminal, it goes ahead."""
    if owner not in (None, current_user()) and sys.stdin.isatty():
        confirm(f"{name} was launched by {owner}. Cancel it?", yes=yes, action=f"cancel {name}")


def say_sent_secrets(lines: Sequence[str]) -> None:
    """Lists the credentials and secrets that the machines will get."""
    if lines:
        say("\nSent to the machines:" + "".join(f"\n  {item}" for item in lines))


def say_budget(budget_usd: float, *, is_set: bool) -> None:
    source = "limits.budget_usd" if is_set else "a default budget; set limits.budget_usd"
    say(f"With every retry and fallback it spends at most {usd(budget_usd)} ({source}).", "bold")


def confirm_renting(budget_usd: float, *, yes: bool) -> None:
    confirm(f"Rent machines for up to {usd(budget_usd)}?", yes=yes, action="rent machines")


def fail(error: OrchError, *, as_json: bool) -> None:
    """Prints an error on stderr and, with `as_json`, as a JSON document on stdout too."""
    say(str(error), "red")
    if as_json:
        show_json({"error": str(error)})
