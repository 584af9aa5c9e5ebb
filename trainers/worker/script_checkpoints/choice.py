"""Decide which of a script's saves are finished, and which files make up its next checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trainers.worker.script_checkpoints import names
from trainers.worker.script_checkpoints.best import best_named_in
from trainers.worker.script_checkpoints.formats import is_whole
from trainers.worker.script_checkpoints.listing import Files, Inventory, Save, Stamp
from trainers.worker.script_checkpoints.names import Number

FILES_QUIET_S = 1.0
FOLDER_QUIET_S = 30.0
_MAX_POINTER_BYTES = 1000


@dataclass(frozen=True)
class Moment:
    """What is known of the script, besides its files."""

    now: float  # It stands still once the script is frozen or dead: silence proves nothing then.
    open_files: Callable[[], set[Path]] | None  # None if it is gone.
    clean_exit: bool = False
    reported_ns: int = 0  # When it last wrote to its metrics file.


@dataclass(frozen=True)
class Choice:
    number: Number | None
    files: Files
    lasting: frozenset[str]  # Those that bear a number, and so are never written again.
    aside: Files = field(compare=False)
    links: dict[str, str]
    others: list[str] = field(compare=False)


class Chooser:
    def __init__(self, root: Path, marker: str | None) -> None:
        self._root, self._marker = root, marker
        self._proves = marker is not None  # The script renames or marks its folders, so nothing less will do.
        self._numbered = False
        self._most_files = 0  # In any save that was finished.
        self._since: dict[str, tuple[Files, float]] = {}
        self._finished: dict[str, Files] = {}

    def trust(self, listing: Inventory) -> None:
        """These were restored, and so are finished."""
        self._finished = {save.entries[0]: save.files for save in listing.saves}
        self._proves |= any(save.has_folder and self._marked(save) for save in listing.saves)
        self._most_files = max((len(save.files) for save in listing.saves), default=0)

    def choose(self, listing: Inventory, moment: Moment) -> Choice | None:
        seen = {save.entries[0]: save.files for save in listing.saves}
        for name, files in seen.items():  # A script that saves without pause is never quiet, but it comes round again.
            before = self._since.get(name, ({}, 0.0))[0]
            if files.keys() == before.keys() == {name} and _rewritten(before[name], files[name]):
                self._most_files = self._most_files or 1
        self._since = {
            name: self._since[name] if self._since.get(name, [None])[0] == files else (files, moment.now)
            for name, files in seen.items()
        }
        self._finished = {name: files for name, files in self._finished.items() if seen.get(name) == files}
        numbered = [save for save in listing.saves if save.number]
        self._numbered |= bool(numbered)
        self._proves |= any(save.has_folder and (save.renamed or self._marked(save)) for save in numbered)
        plain = [save for save in listing.saves if not save.number]
        if self._numbered:
            return self._choose_numbered(listing, numbered, plain, moment)
        self._proves |= any(self._marked(save) or (save.has_folder and save.renamed) for save in plain)
        if not plain or not all(
            self._is_finished(save, moment, needs_proof=self._needs_proof(save, plain)) for save in plain
        ):
            return None
        return _choice(None, _files(plain), frozenset(), listing)

    def _choose_numbered(
        self, listing: Inventory, numbered: list[Save], plain: list[Save], moment: Moment
    ) -> Choice | None:
        latest: dict[tuple[str, int, bool], Save] = {}
        begun: set[tuple[str, int, bool]] = set()
        for save in sorted(numbered, key=lambda save: save.number or (), reverse=True):
            assert save.number
            path = PurePosixPath(save.entries[0])
            family = (str(path.parent), save.number.kind, names.is_best(path.name))
            needs_proof = self._proves and (save.has_folder or self._marker is not None)
            if family not in latest and self._is_finished(
                save, moment, needs_proof=needs_proof, passed=family in begun
            ):
                latest[family] = save
            begun.add(family)
        if not latest:
            return None
        others: Files = {}
        for save in plain:
            whole = self._whole_files(save, moment)
            if any(names.is_latest(PurePosixPath(name).name) for name in save.entries) and whole != save.files:
                return None
            others |= whole
        wanted = self._pointed_at(_files(list(latest.values())) | others, listing.links)
        pointed_at = [save for save in numbered if wanted & _known_as(save)]
        lasting = _files(
            [*latest.values(), *(save for save in pointed_at if self._is_finished(save, moment, passed=True))]
        )
        number = max((save.number for save in latest.values() if save.number), key=lambda n: (not n.is_epoch, n.value))
        return _choice(number, lasting | others, frozenset(lasting), listing)

    def _needs_proof(self, save: Save, plain: list[Save]) -> bool:
        """Among unnumbered saves, the one that is marked or renamed vouches for lesser ones, like `tokenizer/`."""
        vouched = any(other is not save and (self._marked(other) or other.renamed) for other in plain)
        return self._proves and (not vouched or (save.has_folder and names.is_latest(save.entries[0])))

    def _whole_files(self, save: Save, moment: Moment) -> Files:
        """Beside numbered saves, loose files like `last.ckpt` stand each on its own."""
        if save.has_folder:
            return save.files if self._is_finished(save, moment) else {}
        singles = [
            Save(entries=[name], files={name: stamp}, renamed=save.renamed) for name, stamp in save.files.items()
        ]
        return _files([single for single in singles if self._is_sound(single, moment, proven=single.renamed)])

    def _is_finished(self, save: Save, moment: Moment, *, needs_proof: bool = False, passed: bool = False) -> bool:
        """`passed`: the script has begun a later save."""
        if self._finished.get(save.entries[0]) == save.files:
            return True
        quiet_s = moment.now - self._since[save.entries[0]][1]
        proven = self._marked(save) or (save.renamed and save.has_folder and not self._marker)
        if proven:
            finished = moment.clean_exit or not save.shrunk or quiet_s >= FILES_QUIET_S
        elif needs_proof or _is_trainers(save):
            finished = False
        else:
            moved_on = moment.reported_ns > max(stamp.modified_ns for stamp in save.files.values())
            quiet = quiet_s >= (FOLDER_QUIET_S if save.has_folder else FILES_QUIET_S)
            proven = moment.clean_exit or passed or moved_on
            finished = proven or quiet or self._is_lone_file(save)
            proven |= save.renamed
        if finished and self._is_sound(save, moment, proven=proven):
            self._finished[save.entries[0]] = save.files
            self._most_files = max(self._most_files, len(save.files))
            return True
        return False

    def _is_lone_file(self, save: Save) -> bool:
        """A file with no companions to wait for: Lightning's, or that of a script which has saved one alone before."""
        if save.has_folder or len(save.files) > 1:
            return False
        return save.entries[0].endswith(".ckpt") or self._most_files == 1

    def _is_sound(self, save: Save, moment: Moment, *, proven: bool) -> bool:
        verdicts = [is_whole(self._root / name) for name in save.files]
        if False in verdicts:
            return False
        if moment.open_files is None:  # A kill closes a half-written file too.
            return proven or moment.clean_exit or None not in verdicts
        return not moment.open_files() & {self._root / name for name in save.files if not names.is_aside(name)}

    def _marked(self, save: Save) -> bool:
        """Where files are overwritten, the marker of the save before is no proof."""
        is_marker = {name: names.is_marker(PurePosixPath(name).name, self._marker) for name in save.files}
        markers = [save.files[name].modified_ns for name in save.files if is_marker[name]]
        rest = [save.files[name].modified_ns for name in save.files if not is_marker[name]]
        return bool(markers and rest) and (save.number is not None or max(markers) >= max(rest))

    def _pointed_at(self, files: Files, links: dict[str, str]) -> set[str | int]:
        """Returns the names or numbers of the saves that a link or a pointer leads to, or that are called the best."""
        targets: list[str | int] = list(links.values())
        for name, stamp in files.items():
            path = self._root / name
            targets += best_named_in(path, stamp) if not names.is_aside(path.name) else ()
            with suppress(OSError, ValueError):
                if (names.is_latest(path.name) or names.is_best(path.name)) and stamp.size < _MAX_POINTER_BYTES:
                    text = path.read_text(encoding="utf-8").strip()
                    targets.append(int(text) if text.isdecimal() else text)
        return {PurePosixPath(target).name if isinstance(target, str) else target for target in targets}


def _known_as(save: Save) -> set[str | int]:
    """Returns its names, and the step and epoch that they hold."""
    entries = [PurePosixPath(entry).name for entry in save.entries]
    return {*entries, *(number.value for entry in entries for number in names.numbers_in(entry))}


def _choice(number: Number | None, files: Files, lasting: frozenset[str], listing: Inventory) -> Choice:
    others = [name for save in listing.saves if save.files.keys() <= files.keys() for name in save.others]
    return Choice(number, files, lasting, listing.aside, listing.links, others)


def _rewritten(before: Stamp, after: Stamp) -> bool:
    """Not just grown, as during one long write."""
    return after != before and (after.inode != before.inode or after.size <= before.size)


def _is_trainers(save: Save) -> bool:
    """Trainer always ends with trainer_state.json, however long it pauses before."""
    inside = {PurePosixPath(name).name for name in save.files}
    return save.number is not None and "training_args.bin" in inside


def _files(saves: list[Save]) -> Files:
    return {name: stamp for save in saves for name, stamp in save.files.items()}
