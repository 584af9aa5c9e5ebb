"""Provides an old store, a terminal and a small disk for the tests of the commands that delete."""

import os
import pty
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import ORCH

STORES = Path(__file__).parent.parent / "stores"


def old_store(folder):
    """Returns a copy of the store that 0.1.0 wrote, whose runs `next` and `branch` start from the run `whole`."""
    return shutil.copytree(STORES / "0.1.0" / "store", folder)


def run_and_answer(*args, answer, meanwhile=lambda: None):
    """Runs `orch` in a terminal, and calls `meanwhile` while its question is open.

    Returns the exit status and the text of stderr.
    """
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*ORCH, *map(str, args)], stdin=terminal, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        stderr = b""
        try:
            while b"[y/N]" not in stderr and (more := process.stderr.read1()):
                stderr += more
            meanwhile()
        finally:
            os.write(keyboard, f"{answer}\n".encode())
        stderr += process.communicate(timeout=120)[1]
    os.close(keyboard)
    os.close(terminal)
    return process.returncode, stderr.decode()


@contextmanager
def small_disk(folder):
    """Mounts a real disk of 4 MB, and yields the function that fills it."""
    folder.mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("A tmpfs cannot be mounted here.")

    def fill():
        with suppress(OSError), (folder / "filler").open("ab", buffering=0) as file:
            for _ in range(2000):
                file.write(bytes(4096))

    try:
        yield fill
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
