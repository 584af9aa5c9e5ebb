"""Decide which files git ignores. Git itself is asked where it can be, and its files are read where it cannot."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from orchestrator.text.decoding import read_text

_MAX_RULES_BYTES = 10_000_000
_GIT_TIMEOUT_S = 30
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")  # A git hook has these set.

Rules = Sequence[tuple[Path, GitIgnoreSpec]]  # Each with the folder that it is relative to, weakest first.


def ignored_by_git(folder: Path, names: Sequence[str]) -> set[str] | None:
    """Returns those of a folder's entries that git ignores, or None outside a repository or if git cannot tell."""
    if not _repository_of(folder):
        return None
    paths = b"".join(b"./" + os.fsencode(name) + b"\0" for name in names)  # A leading colon would be special.
    answer = _git(folder, "check-ignore", "--stdin", "-z", given=paths)
    return None if answer is None else {os.fsdecode(path).removeprefix("./") for path in answer.split(b"\0") if path}


def is_ignored_by_git(path: Path) -> bool:
    return bool(ignored_by_git(path.parent, [path.name]))


def outer_rules(folder: Path) -> Rules:
    """Returns the repository's rules from above the folder, without those that would ignore the folder itself."""
    if not (top := _repository_of(folder)):
        return []
    configured = os.fsdecode(_git(folder, "config", "--path", "core.excludesFile") or b"").strip()
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
    files = [(top, Path(configured or usual)), (top, top / ".git/info/exclude")]
    files += [(above, above / ".gitignore") for above in reversed(folder.parents) if above.is_relative_to(top)]
    rules = []
    for base, file in files:
        if os.path.isfile(file):
            own_path = f"{folder.relative_to(base).as_posix()}/"
            patterns = read_rules(file).patterns
            rules.append(
                (base, GitIgnoreSpec([each for each in patterns if base == folder or not each.match_file(own_path)]))
            )
    return rules


def read_rules(file: Path) -> GitIgnoreSpec:
    text = read_text(file, "a list of files to ignore", _MAX_RULES_BYTES, windows=True)
    return GitIgnoreSpec.from_lines(filter(_is_pattern, text.splitlines()))


def verdict(path: Path, rules: Rules) -> bool | None:
    """Returns whether the rules ignore the path, or None if none of them speaks of it."""
    verdicts = (spec.check_file(_as_matched(path, base)).include for base, spec in reversed(rules))
    return next((each for each in verdicts if each is not None), None)


def is_asked_for(path: Path, rules: Rules) -> bool:
    """Returns whether a `!` line gives the path's own name. A wildcard must not release a key by accident."""
    for base, spec in reversed(rules):
        if (found := spec.check_file(_as_matched(path, base))).index is not None:
            line = str(getattr(spec.patterns[found.index], "pattern", ""))
            return not found.include and line.strip().rstrip("/").lstrip("!").rpartition("/")[2] == path.name
    return False


def _as_matched(path: Path, base: Path) -> str:
    return path.relative_to(base).as_posix() + "/" * path.is_dir()


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes | None:
    """Returns git's output, or None if git is missing or refuses the repository."""
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    command = ["git", "-c", "core.fsmonitor=", *arguments]
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(command, cwd=folder, env=env, input=given, capture_output=True, timeout=_GIT_TIMEOUT_S)
        if done.returncode in (0, 1):  # 1 means that nothing was found.
            return done.stdout
    return None
