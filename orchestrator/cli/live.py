"""Shows a run while it goes on: as a live view on a terminal, and as plain lines in a pipe."""

import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator.cli import output, summary
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import duration, usd, usd_of_budget
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store, StoreError
from orchestrator.supervisor import control
from orchestrator.supervisor.loop import Observer
from orchestrator.text.cleaning import strip_control_codes

# The pause between progress lines grows from the first value to the second as a run goes on.
_PIPED_EVERY_S = (5.0, 60.0)
_SAME_EVENT_S = 2.0  # A SIGTERM this soon after another signal belongs to the same shutdown.


def _figures(status: Status) -> list[tuple[str, str]]:
    """Returns the label and the value of each figure that is shown under the progress bar."""
    heartbeat, figures = status.heartbeat, status.figures()
    if heartbeat and heartbeat.tokens_per_second:
        figures.append(("speed", f"{heartbeat.tokens_per_second:,.0f} tok/s"))
    if status.eta_s is not None:
        figures.append(("ETA", duration(status.eta_s)))
    figures.append(("spent", usd_of_budget(status.spent_usd, status.spec.budget_usd)))
    figures.append(("checkpoint", f"step {status.checkpoint_step:,}" if status.checkpoint_step else "none yet"))
    return figures


def render(status: Status) -> RenderableType:
    """Returns one frame of the live view."""
    head = Text.assemble((status.state.run, "bold"), "  ", strip_control_codes(summary.activity(status)))
    bar = Table.grid(padding=(0, 2))
    bar.add_row(ProgressBar(status.total_steps, status.state.step, width=44), f"step {summary.steps(status)}")
    figures = Table.grid(padding=(0, 3))
    figures.add_row(*(Text(name, "dim") for name, _ in _figures(status)))
    figures.add_row(*(value for _, value in _figures(status)))
    return Group(Text(), head, bar, figures)


class _View:
    """An observer of a supervisor, which prints its notices and shows the run's progress."""

    def __init__(self, live: Live | None) -> None:
        self._live = live
        self._started_at = self._shown_at = time.monotonic()

    def __call__(self, status: Status, notices: Sequence[Notice]) -> None:
        for notice in notices:
            output.show_notice(notice, prefix=f"{time.strftime('%H:%M:%S')}  ")
        now = time.monotonic()
        pause_s = min(max(_PIPED_EVERY_S[0], (now - self._started_at) / 10), _PIPED_EVERY_S[1])
        if self._live:
            self._live.update(render(status))
        elif now - self._shown_at >= pause_s and not status.state.finished:
            self._shown_at = now
            figures = ", ".join(f"{name} {value}" for name, value in _figures(status))
            output.say(
                f"{time.strftime('%H:%M:%S')}  step {summary.steps(status)}, {figures} ({summary.activity(status)})"
            )


def interrupt_on_hangup() -> None:
    """Makes a closed terminal or a SIGTERM end the program as Ctrl-C does.

    Under `nohup`, a hang-up is still ignored.
    """
    terminals = list(filter(os.isatty, (1, 2)))
    interrupted_at: list[float] = []

    def interrupt(signal_number: int, _: object) -> None:
        # A second interruption would abort the clean-up. A hang-up comes twice, and a shutdown sends both signals.
        if interrupted_at and (
            signal_number != signal.SIGTERM or time.monotonic() - interrupted_at[-1] < _SAME_EVENT_S
        ):
            return
        interrupted_at.append(time.monotonic())
        for descriptor in terminals:
            # The terminal is closed, and a write to it would raise before any machine is deleted.
            if not os.isatty(descriptor):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        raise KeyboardInterrupt

    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), interrupt)


@contextmanager
def live_view() -> Iterator[Observer]:
    """Yields an observer that shows a run's progress on stderr."""
    interrupt_on_hangup()
    console = output.console(stderr=True)
    if console.is_terminal:
        with Live(console=console, transient=True, redirect_stdout=False) as live:
            yield _View(live)
    else:
        yield _View(None)


@contextmanager
def watch_run(store: Store, run: str) -> Iterator[Observer]:
    """Yields an observer as `live_view` does. On Ctrl-C it says what is still running, and exits without cancelling."""
    try:
        with live_view() as observer:
            yield observer
    except KeyboardInterrupt:
        _say_what_is_left(store, run)
        raise typer.Exit(130) from None


def _say_what_is_left(store: Store, run: str) -> None:
    output.say(f"\nStopped watching {run}. That does not cancel it.", "bold")
    try:
        for machine in read_status(store, run).state.live_machines:
            price = f", billing {usd(machine.offer.usd_per_hour)}/h" if machine.offer.capabilities.billed else ""
            output.say(f"Still running: {machine.name} ({machine.offer}){price}.")
    except StoreError as error:
        output.say(f"Its machines may still be running: {error}")
    output.say("A worker goes on by itself within its budget, but only a supervisor replaces a lost one.")
    output.say(f"  reattach:  {summary.command_line('resume', store, run)}")
    output.say(f"  stop it:   {summary.command_line('cancel', store, run)}")


def supervise_and_report(store: Store, run: str, notes: Sequence[str], *, detached: bool, as_json: bool) -> None:
    """Supervises a run, or starts its detached supervisor, and then prints its status.

    It exits with 1 if the run failed.
    """
    with watch_run(store, run) as observer:
        status = control.supervise_or_detach(store, run, detach=detached, observer=observer, progress=output.say)
    summary.report(store, status, as_json, must_succeed=status.state.finished, notes=notes)
    if not status.state.finished:
        output.say(f"Detached. Follow it with `{summary.command_line('logs', store, run, '-f')}`.")
