"""Decides which of a script's saves are finished, and which files make up its next checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from trainers.worker.script_checkpoints import names
from trainers.worker.script_checkpoints.formats import best_named_in, is_complete
from trainers.worker.script_checkpoints.listing import Files, FileSignature, Listing, Save
from trainers.worker.script_checkpoints.names import SaveNumber

# Without a better sign, a save counts as finished once it has not changed for this long.
FILES_QUIET_S = 1.0
FOLDER_QUIET_S = 30.0
_MAX_POINTER_BYTES = 1000


@dataclass(frozen=True)
class ScriptState:
    """Holds what is known about the script at one time, besides its files."""

    # This time stands still once the script is frozen or dead, since unchanged files then prove nothing.
    now: float
    open_files: Callable[[], set[Path]] | None  # This is None if the script is dead.
    clean_exit: bool = False
    metrics_modified_ns: int = 0  # The script last wrote to its metrics file at this time.


@dataclass(frozen=True)
class Selection:
    """Lists what goes into one checkpoint."""

    number: SaveNumber | None
    files: Files
    immutable: frozenset[str]  # These files belong to numbered saves, and so are never written again.
    auxiliary: Files = field(compare=False)  # These logs and settings are stored with the checkpoint.
    links: dict[str, str]  # This maps each symbolic link to its target.
    non_files: list[str] = field(compare=False)  # See `Save.non_files`.


class SaveSelector:
    """Watches successive listings of a checkpoint folder, and selects the files of the latest finished saves."""

    def __init__(self, root: Path, marker: str | None) -> None:
        self._root, self._marker = root, marker
        # The script marks or renames its finished folders, so a folder without such proof is unfinished.
        self._signals_completion = marker is not None
        self._numbers_saves = False
        self._most_files = 0  # This is the largest number of files in any finished save so far.
        self._unchanged_since: dict[str, tuple[Files, float]] = {}
        self._finished: dict[str, Files] = {}

    def trust_restored(self, listing: Listing) -> None:
        """Treats the listed saves as finished, because they were restored from a checkpoint."""
        self._finished = {save.entries[0]: save.files for save in listing.saves}
        self._signals_completion |= any(save.has_folder and self._has_marker(save) for save in listing.saves)
        self._most_files = max((len(save.files) for save in listing.saves), default=0)

    def select(self, listing: Listing, script: ScriptState) -> Selection | None:
        """Returns what to commit next, or None if the folder holds no finished checkpoint."""
        seen = {save.entries[0]: save.files for save in listing.saves}
        # A script that saves without pause is never quiet, but rewriting its only file shows that it has no others.
        for name, files in seen.items():
            before = self._unchanged_since.get(name, ({}, 0.0))[0]
            if files.keys() == before.keys() == {name} and _was_rewritten(before[name], files[name]):
                self._most_files = self._most_files or 1
        self._unchanged_since = {
            name: self._unchanged_since[name]
            if self._unchanged_since.get(name, [None])[0] == files
            else (files, script.now)
            for name, files in seen.items()
        }
        self._finished = {name: files for name, files in self._finished.items() if seen.get(name) == files}
        numbered = [save for save in listing.saves if save.number]
        self._numbers_saves |= bool(numbered)
        self._signals_completion |= any(
            save.has_folder and (save.renamed or self._has_marker(save)) for save in numbered
        )
        unnumbered = [save for save in listing.saves if not save.number]
        if self._numbers_saves:
            return self._select_numbered(listing, numbered, unnumbered, script)
        self._signals_completion |= any(
            self._has_marker(save) or (save.has_folder and save.renamed) for save in unnumbered
        )
        if not unnumbered or not all(
            self._is_finished(save, script, needs_proof=self._needs_proof(save, unnumbered)) for save in unnumbered
        ):
            return None
        return _selection(None, _files_of(unnumbered), frozenset(), listing)

    def _select_numbered(
        self, listing: Listing, numbered: list[Save], unnumbered: list[Save], script: ScriptState
    ) -> Selection | None:
        # A series is the saves in one folder that count the same thing, with the "best" saves as a series of their own.
        latest: dict[tuple[str, int, bool], Save] = {}
        seen_series: set[tuple[str, int, bool]] = set()
        for save in sorted(numbered, key=lambda save: save.number or (), reverse=True):
            assert save.number
            path = PurePosixPath(save.entries[0])
            series = (str(path.parent), save.number.kind, names.is_best(path.name))
            needs_proof = self._signals_completion and (save.has_folder or self._marker is not None)
            if series not in latest and self._is_finished(
                save, script, needs_proof=needs_proof, superseded=series in seen_series
            ):
                latest[series] = save
            seen_series.add(series)
        if not latest:
            return None
        unnumbered_files: Files = {}
        for save in unnumbered:
            finished_files = self._finished_files(save, script)
            if any(names.is_latest(PurePosixPath(name).name) for name in save.entries) and finished_files != save.files:
                return None
            unnumbered_files |= finished_files
        references = self._referenced_saves(_files_of(list(latest.values())) | unnumbered_files, listing.links)
        referenced = [save for save in numbered if references & _names_and_numbers(save)]
        immutable = _files_of(
            [*latest.values(), *(save for save in referenced if self._is_finished(save, script, superseded=True))]
        )
        number = max(
            (save.number for save in latest.values() if save.number),
            key=lambda number: (not number.is_epoch, number.value),
        )
        return _selection(number, immutable | unnumbered_files, frozenset(immutable), listing)

    def _needs_proof(self, save: Save, unnumbered: list[Save]) -> bool:
        """Returns whether an unnumbered save needs its own marker or rename to count as finished.

        A save that is marked or renamed vouches for lesser ones beside it, such as `tokenizer/`.
        """
        vouched = any(other is not save and (self._has_marker(other) or other.renamed) for other in unnumbered)
        return self._signals_completion and (not vouched or (save.has_folder and names.is_latest(save.entries[0])))

    def _finished_files(self, save: Save, script: ScriptState) -> Files:
        """Returns the finished files of an unnumbered save. Each loose file, like `last.ckpt`, is judged separately."""
        if save.has_folder:
            return save.files if self._is_finished(save, script) else {}
        singles = [
            Save(entries=[name], files={name: signature}, renamed=save.renamed)
            for name, signature in save.files.items()
        ]
        return _files_of([single for single in singles if self._is_intact(single, script, proven=single.renamed)])

    def _is_finished(
        self, save: Save, script: ScriptState, *, needs_proof: bool = False, superseded: bool = False
    ) -> bool:
        """Returns whether the script has finished writing this save.

        `superseded` means that it has begun a later one.
        """
        if self._finished.get(save.entries[0]) == save.files:
            return True
        quiet_s = script.now - self._unchanged_since[save.entries[0]][1]
        proven = self._has_marker(save) or (save.renamed and save.has_folder and not self._marker)
        if proven:
            finished = script.clean_exit or not save.shrunk or quiet_s >= FILES_QUIET_S
        elif needs_proof or _is_trainer_save(save):
            finished = False
        else:
            reported_since = script.metrics_modified_ns > max(
                signature.modified_ns for signature in save.files.values()
            )
            quiet = quiet_s >= (FOLDER_QUIET_S if save.has_folder else FILES_QUIET_S)
            proven = script.clean_exit or superseded or reported_since
            finished = proven or quiet or self._is_lone_file(save)
            proven |= save.renamed
        if finished and self._is_intact(save, script, proven=proven):
            self._finished[save.entries[0]] = save.files
            self._most_files = max(self._most_files, len(save.files))
            return True
        return False

    def _is_lone_file(self, save: Save) -> bool:
        """Returns whether the save is one file with no others to wait for.

        That holds for Lightning's `.ckpt` file, and for a script whose earlier saves each had one file.
        """
        if save.has_folder or len(save.files) > 1:
            return False
        return save.entries[0].endswith(".ckpt") or self._most_files == 1

    def _is_intact(self, save: Save, script: ScriptState, *, proven: bool) -> bool:
        """Returns whether none of the save's files is truncated or still being written."""
        completeness = [is_complete(self._root / name) for name in save.files]
        if False in completeness:
            return False
        if script.open_files is None:  # The script is dead, and a kill closes a half-written file too.
            return proven or script.clean_exit or None not in completeness
        return not script.open_files() & {self._root / name for name in save.files if not names.is_auxiliary(name)}

    def _has_marker(self, save: Save) -> bool:
        """Returns whether the save has a completion marker.

        An unnumbered save is overwritten in place, so its marker counts only if no other file is newer.
        """
        is_marker = {name: names.is_marker(PurePosixPath(name).name, self._marker) for name in save.files}
        markers = [save.files[name].modified_ns for name in save.files if is_marker[name]]
        rest = [save.files[name].modified_ns for name in save.files if not is_marker[name]]
        return bool(markers and rest) and (save.number is not None or max(markers) >= max(rest))

    def _referenced_saves(self, files: Files, links: dict[str, str]) -> set[str | int]:
        """Returns the names or numbers of the saves that a link, a pointer file or a "best" key refers to."""
        targets: list[str | int] = list(links.values())
        for name, signature in files.items():
            path = self._root / name
            targets += best_named_in(path, signature) if not names.is_auxiliary(path.name) else ()
            with suppress(OSError, ValueError):
                if (names.is_latest(path.name) or names.is_best(path.name)) and signature.size < _MAX_POINTER_BYTES:
                    text = path.read_text(encoding="utf-8").strip()
                    targets.append(int(text) if text.isdecimal() else text)
        return {PurePosixPath(target).name if isinstance(target, str) else target for target in targets}


def _names_and_numbers(save: Save) -> set[str | int]:
    """Returns the names of the save's entries, and the steps and epochs in those names."""
    entries = [PurePosixPath(entry).name for entry in save.entries]
    return {*entries, *(number.value for entry in entries for number in names.numbers_in(entry))}


def _selection(number: SaveNumber | None, files: Files, immutable: frozenset[str], listing: Listing) -> Selection:
    non_files = [name for save in listing.saves if save.files.keys() <= files.keys() for name in save.non_files]
    return Selection(number, files, immutable, listing.auxiliary, listing.links, non_files)


def _was_rewritten(before: FileSignature, after: FileSignature) -> bool:
    """Returns whether a file was written anew, and has not merely grown during one long write."""
    return after != before and (after.inode != before.inode or after.size <= before.size)


def _is_trainer_save(save: Save) -> bool:
    """Returns whether transformers' Trainer wrote this save.

    Trainer always writes trainer_state.json last, so its save is unfinished without that file, however long it pauses.
    """
    inside = {PurePosixPath(name).name for name in save.files}
    return save.number is not None and "training_args.bin" in inside


def _files_of(saves: list[Save]) -> Files:
    return {name: signature for save in saves for name, signature in save.files.items()}
