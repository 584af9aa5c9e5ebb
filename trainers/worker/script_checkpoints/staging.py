"""Stages a selected save in a folder that the script cannot change, for as long as the save's upload takes."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.checkpoints.contents import Contents, warn_of_left_out
from orchestrator.messages.errors import OrchError
from trainers.runtime.uploader import SaveWithdrawn, link_or_copy
from trainers.worker.script_checkpoints.listing import FileSignature
from trainers.worker.script_checkpoints.selection import Selection

# This file lists the links between saves. A restore makes a link again only if its target was restored too.
_LINKS_FILE = ".orch-links.json"
_MAX_AUXILIARY_BYTES = 200_000_000


class Staging:
    """Links or copies a selection into `folder`. A hard link survives a file's deletion, and a copy its overwriting."""

    def __init__(self, root: Path, selection: Selection, folder: Path, warn: Callable[[str], None]) -> None:
        self._root, self._selection, self.folder, self._warn = root, selection, folder, warn
        # These files were linked for lack of space, though the script may overwrite them.
        self._linked_mutable: list[str] = []
        self._omitted = Contents()

    def fill(self) -> None:
        """Fills the staging folder. Raises SaveWithdrawn if the script changes or deletes a file meanwhile."""
        selection = self._selection
        try:
            self._add_files()
            for name in selection.non_files:
                self._add_non_file(name)
            if selection.links:
                (self.folder / _LINKS_FILE).write_text(json.dumps(selection.links))
        except FileNotFoundError as error:
            raise SaveWithdrawn from error
        except OSError as error:
            raise OrchError(f"Cannot set the checkpoint aside in {self.folder}: {error.strerror}.") from error
        self._check_unchanged(selection.files)
        self._add_auxiliary()
        for name in selection.links:
            if not Path(os.path.realpath(self._root / name)).is_relative_to(self._root):
                self._omitted.leave_out(name, "a link out of the folder, and in no save")
        warn_of_left_out("the checkpoint", self._omitted.left_out, self._warn)

    def confirm(self) -> None:
        """Raises SaveWithdrawn if the script has overwritten a linked file during the upload."""
        self._check_unchanged(self._linked_mutable)

    def _check_unchanged(self, names: Iterable[str]) -> None:
        with suppress(OSError):
            if all(FileSignature.of((self._root / name).stat()) == self._selection.files[name] for name in names):
                return
        raise SaveWithdrawn

    def _add_files(self) -> None:
        selection = self._selection
        copied_bytes = sum(
            signature.size for name, signature in selection.files.items() if name not in selection.immutable
        )
        has_room_to_copy = (
            shutil.disk_usage(self.folder.parent).free > 2 * copied_bytes
        )  # The script's next save needs room too.
        for name in selection.files:
            try:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                copy = has_room_to_copy and name not in selection.immutable
                (shutil.copy if copy else link_or_copy)(self._root / name, self.folder / name)
                if not copy and name not in selection.immutable:
                    self._linked_mutable.append(name)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                    raise
                self._omitted.leave_out(name, error.strerror)

    def _add_non_file(self, name: str) -> None:
        """Stages an empty folder, or else a link to the real entry, which the commit follows or warns of."""
        source, target = self._root / name, self.folder / name
        try:
            real = Path(os.path.realpath(source))
            target.parent.mkdir(parents=True, exist_ok=True)
            if not (real.is_relative_to(self._root) and real.is_dir() and os.access(real, os.R_OK)):
                target.symlink_to(real)
            elif real == source:
                target.mkdir()
            elif (staged := self.folder / real.relative_to(self._root)).exists():
                target.symlink_to(staged)
            else:
                self._omitted.leave_out(name, "a link to another save")
        except OSError as error:
            self._omitted.leave_out(name, error.strerror)

    def _add_auxiliary(self) -> None:
        budget_bytes = min(_MAX_AUXILIARY_BYTES, shutil.disk_usage(self.folder.parent).free // 2)
        for name, signature in sorted(self._selection.auxiliary.items(), key=lambda item: item[1].size):
            if (budget_bytes := budget_bytes - signature.size) >= 0:
                with suppress(OSError):
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._root / name, self.folder / name)


def restore_links(root: Path) -> None:
    """Makes the symbolic links of a restored checkpoint again, where their targets exist inside `root`."""
    if (file := root / _LINKS_FILE).exists():
        for name, target in json.loads(file.read_bytes()).items():
            link = root / name
            inside = all(Path(os.path.realpath(path)).is_relative_to(root) for path in (link, link.parent / target))
            if inside and os.path.exists(link.parent / target):
                link.symlink_to(target)
        file.unlink()
