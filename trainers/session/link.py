"""Carries messages between the worker and its training processes, through files in the scratch folder.

The training processes never wait for the worker, and the worker never waits for them. On a full disk the worker
overwrites its control file in place, and the reports go through a named pipe.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.runs.records.codec import Value
from orchestrator.runs.records.cooldown import TimeLimit
from orchestrator.runs.records.messages import AttemptSpec, Outcome, StopReason
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system.cache import replace_text

LINK_VARIABLE = "ORCH_LINK"
_READ_BYTES, _COMPARED_BYTES = 4_000_000, 1000
_PIPE_BYTES = 1 << 20  # A pipe holds no more than this, so one read empties it.


class Assignment(Value):
    """Tells a training process which attempt it belongs to, and where its files are."""

    store_url: str
    spec: RunSpec
    attempt: AttemptSpec
    scratch: Path
    # This maps each kind of uploaded folder, such as "model", to its copy on this machine.
    uploads: dict[str, Path] = {}


class JobControl(Value):
    """Tells the training processes when to save and whether to stop. The worker writes it."""

    stop: StopReason | None = None
    # The job ends at this time, so a save that cannot commit by then is not worth starting.
    gone_at: float | None = None
    save_every_s: float | None = None  # The job saves at least this often, whatever the recipe says.
    limits: tuple[TimeLimit, ...] = ()  # By these times the job must have delivered its result.


class Report(Value):
    """Tells the worker what has just happened in a training process. Only the fields that apply are set."""

    rank: int = 0
    pid: int | None = None  # The process with this id has opened a session.
    ranks: int = 1  # The job has this many ranks on all nodes. It is sent with `pid`.
    status: dict[str, Any] = {}  # These are new values for Heartbeat's fields, by field name.
    step: int | None = None
    at: float = 0.0
    values: dict[str, float] = {}  # These are the metrics of `step`.
    late: bool = False  # The values belong to a step that was reported before.
    warning: str | None = None
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    begun: bool = False  # Training has begun.
    saving: bool | None = None  # A save has started (True) or has ended (False).
    sigterm: bool = False  # The process has received SIGTERM.
    drill: bool = False  # The job has reached the fire drill's step, and waits to be killed.
    # The last step has no checkpoint. This becomes the attempt's outcome unless the job delivers an output.
    unsaved: Outcome | None = None
    outcome: Outcome | None = None


class Link:
    """A training process uses a link to reach its worker. This base class discards reports and never says stop.

    Both methods are safe in any thread and in a signal handler.
    """

    def send(self, report: Report) -> None:
        return

    def control(self) -> JobControl:
        return JobControl()


class FileLink(Link):
    """Links a worker and its training processes through the files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reports = folder / "reports.jsonl"
        self._assignment, self._control = folder / "assignment.json", folder / "control.json"
        self.overflow = folder / "overflow"  # Reports go through this named pipe when the disk is full.
        # Once this process has used the pipe it keeps to the pipe, so that its reports stay in order.
        self._overflowed = False

    def write_assignment(self, assignment: Assignment) -> None:
        self._assignment.write_text(assignment.model_dump_json(), encoding="utf-8")

    def assignment(self) -> Assignment:
        return Assignment.model_validate_json(self._assignment.read_bytes())

    def write_control(self, control: JobControl) -> None:
        rewrite_file(self._control, control.model_dump_json())

    def control(self) -> JobControl:
        try:
            return JobControl.model_validate_json(self._control.read_bytes())
        # The file is being overwritten, and the next step reads it again.
        except (FileNotFoundError, ValidationError):
            return JobControl()

    def send(self, report: Report) -> None:
        # A report is one unbuffered write in append mode, so that the ranks' lines never mix. The leading newline ends
        # any earlier line that a full disk cut short.
        line = b"\n%b\n" % report.model_dump_json(exclude_defaults=True).encode()
        if not self._overflowed:
            with suppress(OSError), self.reports.open("ab", buffering=0) as file:
                if file.write(line) == len(line):
                    return
        with suppress(OSError), self.overflow.open("r+b", buffering=0) as pipe:
            self._overflowed = True
            pipe.write(line)


def rewrite_file(path: Path, text: str) -> None:
    """Replaces a file's text atomically or, on a full disk, in place and padded with spaces."""
    try:
        replace_text(path, text)
    except OSError:
        with path.open("r+b", buffering=0) as file:
            file.write(text.encode().ljust(path.stat().st_size))


class Inbox:
    """Reads the reports for the worker. It creates the link's files at once, while the disk has room for them."""

    def __init__(self, link: FileLink) -> None:
        link.folder.mkdir(parents=True, exist_ok=True)
        link.write_control(JobControl())
        self._tail, self._unfinished = FileTail(link.reports), b""
        self._pipe: int | None = None
        with suppress(OSError):  # Some file systems have no named pipes.
            os.mkfifo(link.overflow)
            self._pipe = os.open(link.overflow, os.O_RDWR | os.O_NONBLOCK)

    def reports(self) -> Iterator[Report]:
        # The pipe is read first but yielded last, since whatever a process wrote to the file came earlier.
        piped = self._unfinished
        with suppress(BlockingIOError):
            piped += b"" if self._pipe is None else os.read(self._pipe, _PIPE_BYTES)
        *overflow, self._unfinished = piped.split(b"\n")
        for line in filter(None, chain(chain.from_iterable(iter(self._tail.lines, [])), overflow)):
            # A full disk cut this line short, and it was sent again through the pipe.
            with suppress(ValidationError):
                yield Report.model_validate_json(line)


class FileTail:
    """Reads the whole lines that were added to a file since the last call."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._last_bytes = path, 0, b""

    def lines(self) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last_bytes))
                # A script has rewritten the file from its start.
                if file.read(len(self._last_bytes)) != self._last_bytes:
                    self._offset, self._last_bytes = file.seek(0), b""
                data = file.read(_READ_BYTES)
        except FileNotFoundError:
            return []
        whole_lines = data[: data.rfind(b"\n") + 1] or (data if len(data) == _READ_BYTES else b"")
        self._offset, self._last_bytes = (
            self._offset + len(whole_lines),
            whole_lines[-_COMPARED_BYTES:] or self._last_bytes,
        )
        return whole_lines.splitlines()


def report_download(n_bytes: int) -> None:
    """Reports a download from the bucket, which the budget pays for, from a program that has no session."""
    if folder := os.environ.get(LINK_VARIABLE):
        FileLink(Path(folder)).send(Report(downloaded_bytes=n_bytes))


def current_attempt() -> AttemptSpec | None:
    """Returns the attempt of the worker that started this program, or None if no worker did."""
    folder = os.environ.get(LINK_VARIABLE)
    return FileLink(Path(folder)).assignment().attempt if folder else None
