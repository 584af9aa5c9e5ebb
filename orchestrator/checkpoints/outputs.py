"""Uploads and downloads a run's output: its files, and a record that lists them with their hashes."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.checkpoints.contents import (
    Layout,
    printable_path,
    read_contents,
    real_path,
    rebuild_folder,
    warn_of_left_out,
)
from orchestrator.checkpoints.manifest import Damaged, File
from orchestrator.checkpoints.retention import clean_up_if_full
from orchestrator.checkpoints.transfer import fetch_file, put_contents
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import Record
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.storage.base import Missing, Store
from orchestrator.storage.folder_sync import get_folder, is_junk_file
from orchestrator.system.threads import in_parallel

_THREADS = 8


class OutputRecord(Record):
    """Lists the files of a stored output."""

    files: tuple[File, ...]
    layout: Layout
    left_out: tuple[str, ...]

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class OutputDownload:
    """Says how the download of an output went."""

    found: bool  # At least part of the output arrived intact.
    checked: bool = True  # The files were checked against their hashes.
    damaged: list[str] = field(default_factory=list)


def _record_key(keys: AttemptKeys) -> str:
    return keys.root + "output.json"


def put_output(store: Store, keys: AttemptKeys, folder: Path, warn: Callable[[str], None]) -> OutputRecord | None:
    """Uploads a folder as the attempt's output. Returns None if it is empty, and raises only the store's failures."""
    contents = read_contents(folder)
    if not (contents.files or contents.left_out or contents.layout != Layout()):
        return None
    with clean_up_if_full(store, keys.output):
        files = put_contents(store, keys.output, contents, _THREADS, all_or_none=False)
        record = OutputRecord(files=tuple(files), layout=contents.layout, left_out=tuple(sorted(contents.left_out)))
        codec.write(store, _record_key(keys), record)
    warn_of_left_out("the output", record.left_out, warn)
    return record


def get_output(store: Store, keys: AttemptKeys, into: Path, warn: Callable[[str], None]) -> OutputDownload:
    """Downloads every intact file of the attempt's output."""
    record = codec.read_if_intact(store, _record_key(keys), OutputRecord)
    if record is None:  # The first release wrote no record.
        return _get_unchecked(store, keys, into)
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=into, prefix=".fetching-") as staging:

        def fetch(numbered: tuple[int, File]) -> Path | None:
            number, file = numbered
            try:
                fetch_file(store, keys.output + file.name, file, path := Path(staging, str(number)))
            except Damaged:
                return None
            return path

        paths = in_parallel(fetch, enumerate(record.files), _THREADS)
        intact = {file.name: path for file, path in zip(record.files, paths, strict=True) if path}
        rebuild_folder(intact, record.layout, into, warn)
    for text in record.left_out:
        warn(f"Left out of the output: {text}.")
    damaged = [printable_path(real_path(record.layout, file.name)) for file in record.files if file.name not in intact]
    return OutputDownload(found=bool(intact or (record.layout.folders and not damaged)), damaged=damaged)


def _get_unchecked(store: Store, keys: AttemptKeys, into: Path) -> OutputDownload:
    try:
        get_folder(store, keys.output, into)
    except Missing:
        return OutputDownload(found=False)
    for path in list(into.rglob("*")):
        if is_junk_file(path.name) and path.is_file():
            path.unlink()
    return OutputDownload(found=any(into.iterdir()), checked=False)
