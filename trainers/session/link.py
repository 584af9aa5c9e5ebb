"""What the worker and its training processes tell each other, through files in the scratch folder.

The training processes never wait for the worker, and the worker never waits for them. On a full disk the worker
overwrites its file in place, and the reports go through a pipe.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.runs.records.codec import Value
from orchestrator.runs.records.messages import AttemptSpec, Outcome, StopReason
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system.cache import replace_text

LINK_VARIABLE = "ORCH_LINK"
_READ_BYTES, _COMPARED_BYTES = 4_000_000, 1000
_PIPE_BYTES = 1 << 20  # At least what one holds.


class Assignment(Value):
    store_url: str
    spec: RunSpec
    attempt: AttemptSpec
    scratch: Path
    uploads: dict[str, Path] = {}


class JobControl(Value):
    """From the worker."""

    stop: StopReason | None = None
    gone_at: float | None = None  # A save that cannot commit by then is not worth starting.
    save_every_s: float | None = None  # At least this often, whatever the recipe says.


class Report(Value):
    """To the worker: whatever is set has just happened."""

    rank: int = 0
    pid: int | None = None  # This process has joined,
    ranks: int = 1  # as one of so many.
    status: dict[str, Any] = {}  # New values for the heartbeat's fields.
    step: int | None = None
    at: float = 0.0
    values: dict[str, float] = {}
    late: bool = False  # The values belong to a step that was reported before.
    warning: str | None = None
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    begun: bool = False
    saving: bool | None = None
    sigterm: bool = False
    drill: bool = False
    unsaved: Outcome | None = None  # The last step has no checkpoint. This is the outcome unless there is an output.
    outcome: Outcome | None = None


class Link:
    """A training process's end, which by itself leads nowhere. Both calls are safe in any thread and signal handler."""

    def send(self, report: Report) -> None:
        return

    def control(self) -> JobControl:
        return JobControl()


class FileLink(Link):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reports = folder / "reports.jsonl"
        self._assignment, self._control = folder / "assignment.json", folder / "control.json"
        self.overflow = folder / "overflow"
        self._overflowed = False  # For good, so that this process's reports stay in order.

    def assign(self, assignment: Assignment) -> None:
        self._assignment.write_text(assignment.model_dump_json(), encoding="utf-8")

    def assignment(self) -> Assignment:
        return Assignment.model_validate_json(self._assignment.read_bytes())

    def order(self, control: JobControl) -> None:
        rewrite(self._control, control.model_dump_json())

    def control(self) -> JobControl:
        try:
            return JobControl.model_validate_json(self._control.read_bytes())
        except (FileNotFoundError, ValidationError):  # It is being overwritten, and the next step looks again.
            return JobControl()

    def send(self, report: Report) -> None:
        # One unbuffered write in append mode, so that the ranks' lines never mix. It first ends any that was cut short.
        line = b"\n%b\n" % report.model_dump_json(exclude_defaults=True).encode()
        if not self._overflowed:
            with suppress(OSError), self.reports.open("ab", buffering=0) as file:
                if file.write(line) == len(line):
                    return
        with suppress(OSError), self.overflow.open("r+b", buffering=0) as pipe:
            self._overflowed = True
            pipe.write(line)


def rewrite(path: Path, text: str) -> None:
    """Atomically if there is room for a second file. If not, in place, padded with spaces."""
    try:
        replace_text(path, text)
    except OSError:
        with path.open("r+b", buffering=0) as file:
            file.write(text.encode().ljust(path.stat().st_size))


class Inbox:
    """The worker's end of a link. It makes the files while there is room for them."""

    def __init__(self, link: FileLink) -> None:
        link.folder.mkdir(parents=True, exist_ok=True)
        link.order(JobControl())
        self._tail, self._unfinished = Tail(link.reports), b""
        self._pipe: int | None = None
        with suppress(OSError):  # Some disks have no pipes.
            os.mkfifo(link.overflow)
            self._pipe = os.open(link.overflow, os.O_RDWR | os.O_NONBLOCK)

    def reports(self) -> Iterator[Report]:
        piped = self._unfinished  # Read first and told last: what a process wrote to the file came before.
        with suppress(BlockingIOError):
            piped += b"" if self._pipe is None else os.read(self._pipe, _PIPE_BYTES)
        *overflow, self._unfinished = piped.split(b"\n")
        for line in filter(None, chain(chain.from_iterable(iter(self._tail.lines, [])), overflow)):
            with suppress(ValidationError):  # Cut short by a full disk, and sent again through the pipe.
                yield Report.model_validate_json(line)


class Tail:
    """The whole lines that were added to a file since the last look."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._last = path, 0, b""

    def lines(self) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last))
                if file.read(len(self._last)) != self._last:  # A script wrote it anew.
                    self._offset, self._last = file.seek(0), b""
                data = file.read(_READ_BYTES)
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1] or (data if len(data) == _READ_BYTES else b"")
        self._offset, self._last = self._offset + len(whole), whole[-_COMPARED_BYTES:] or self._last
        return whole.splitlines()


def report_download(n_bytes: int) -> None:
    """For a program that a worker runs without a session. The budget must know of what leaves the bucket."""
    if folder := os.environ.get(LINK_VARIABLE):
        FileLink(Path(folder)).send(Report(downloaded_bytes=n_bytes))


def own_attempt() -> AttemptSpec | None:
    """Of a program that a worker runs."""
    folder = os.environ.get(LINK_VARIABLE)
    return FileLink(Path(folder)).assignment().attempt if folder else None
