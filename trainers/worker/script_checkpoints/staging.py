"""Set a chosen save aside, out of the script's reach, for as long as its upload takes."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.checkpoints.contents import Contents, tell_left_out
from orchestrator.messages.errors import OrchError
from trainers.runtime.uploader import Withdrawn, link_or_copy
from trainers.worker.script_checkpoints.choice import Choice
from trainers.worker.script_checkpoints.listing import Stamp

_LINKS = ".orch-links.json"  # Those between saves, which are made again only if what they lead to came back.
_MAX_ASIDE_BYTES = 200_000_000


class Staging:
    """A hard link survives the script's deleting a file, and a copy its overwriting one."""

    def __init__(self, root: Path, choice: Choice, folder: Path, warn: Callable[[str], None]) -> None:
        self._root, self._choice, self.folder, self._warn = root, choice, folder, warn
        self._exposed: list[str] = []  # Linked for lack of room, though the script may overwrite them.
        self._missed = Contents()

    def fill(self) -> None:
        choice = self._choice
        try:
            self._add_files()
            for name in choice.others:
                self._add_other(name)
            if choice.links:
                (self.folder / _LINKS).write_text(json.dumps(choice.links))
        except FileNotFoundError as error:
            raise Withdrawn from error
        except OSError as error:
            raise OrchError(f"Cannot set the checkpoint aside in {self.folder}: {error.strerror}.") from error
        self._check(choice.files)
        self._add_aside()
        for name in choice.links:
            if not Path(os.path.realpath(self._root / name)).is_relative_to(self._root):
                self._missed.leave_out(name, "a link out of the folder, and in no save")
        tell_left_out("the checkpoint", self._missed.left_out, self._warn)

    def confirm(self) -> None:
        self._check(self._exposed)

    def _check(self, names: Iterable[str]) -> None:
        with suppress(OSError):
            if all(Stamp.of((self._root / name).stat()) == self._choice.files[name] for name in names):
                return
        raise Withdrawn

    def _add_files(self) -> None:
        choice = self._choice
        copied_bytes = sum(stamp.size for name, stamp in choice.files.items() if name not in choice.lasting)
        roomy = shutil.disk_usage(self.folder.parent).free > 2 * copied_bytes  # The script's next save needs room too.
        for name in choice.files:
            try:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                copy = roomy and name not in choice.lasting
                (shutil.copy if copy else link_or_copy)(self._root / name, self.folder / name)
                if not copy and name not in choice.lasting:
                    self._exposed.append(name)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.ENAMETOOLONG):
                    raise
                self._missed.leave_out(name, error.strerror)

    def _add_other(self, name: str) -> None:
        """An empty folder, or a link to the thing itself, which the commit follows or names."""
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
                self._missed.leave_out(name, "a link to another save")
        except OSError as error:
            self._missed.leave_out(name, error.strerror)

    def _add_aside(self) -> None:
        budget_bytes = min(_MAX_ASIDE_BYTES, shutil.disk_usage(self.folder.parent).free // 2)
        for name, stamp in sorted(self._choice.aside.items(), key=lambda item: item[1].size):
            if (budget_bytes := budget_bytes - stamp.size) >= 0:
                with suppress(OSError):
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._root / name, self.folder / name)


def restore_links(root: Path) -> None:
    if (file := root / _LINKS).exists():
        for name, target in json.loads(file.read_bytes()).items():
            link = root / name
            inside = all(Path(os.path.realpath(path)).is_relative_to(root) for path in (link, link.parent / target))
            if inside and os.path.exists(link.parent / target):
                link.symlink_to(target)
        file.unlink()
