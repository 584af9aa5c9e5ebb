"""A run's result in the store: its files, and a record that says what they are."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.checkpoints.contents import Layout, lay_out, path_in, read_contents, shown, tell_left_out
from orchestrator.checkpoints.manifest import Damaged, File
from orchestrator.checkpoints.retention import freeing_room
from orchestrator.checkpoints.transfer import fetch_file, put_contents
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import Record
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.storage.base import Missing, Store
from orchestrator.storage.folder_sync import get_folder, is_litter
from orchestrator.system.threads import in_parallel

_THREADS = 8


class Delivery(Record):
    files: tuple[File, ...]
    layout: Layout
    left_out: tuple[str, ...]

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Arrival:
    found: bool  # Anything of it is sound.
    checked: bool = True
    damaged: list[str] = field(default_factory=list)


def _record_key(keys: AttemptKeys) -> str:
    return keys.root + "output.json"


def put_output(store: Store, keys: AttemptKeys, folder: Path, warn: Callable[[str], None]) -> Delivery | None:
    """None if the folder holds nothing. Only the store's failures are raised."""
    contents = read_contents(folder)
    if not (contents.files or contents.left_out or contents.layout != Layout()):
        return None
    with freeing_room(store, keys.output):
        files = put_contents(store, keys.output, contents, _THREADS, all_or_none=False)
        delivery = Delivery(files=tuple(files), layout=contents.layout, left_out=tuple(sorted(contents.left_out)))
        codec.write(store, _record_key(keys), delivery)
    tell_left_out("the output", delivery.left_out, warn)
    return delivery


def get_output(store: Store, keys: AttemptKeys, into: Path, warn: Callable[[str], None]) -> Arrival:
    """Download all of it that is sound."""
    delivery = codec.read_if_whole(store, _record_key(keys), Delivery)
    if delivery is None:  # The first release wrote none.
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

        paths = in_parallel(fetch, enumerate(delivery.files), _THREADS)
        sound = {file.name: path for file, path in zip(delivery.files, paths, strict=True) if path}
        lay_out(sound, delivery.layout, into, warn)
    for text in delivery.left_out:
        warn(f"Left out of the output: {text}.")
    damaged = [shown(path_in(delivery.layout, file.name)) for file in delivery.files if file.name not in sound]
    return Arrival(found=bool(sound or (delivery.layout.folders and not damaged)), damaged=damaged)


def _get_unchecked(store: Store, keys: AttemptKeys, into: Path) -> Arrival:
    try:
        get_folder(store, keys.output, into)
    except Missing:
        return Arrival(found=False)
    for path in list(into.rglob("*")):
        if is_litter(path.name) and path.is_file():
            path.unlink()
    return Arrival(found=any(into.iterdir()), checked=False)
