"""Runs a command so that nothing it starts outlives the worker, even if the worker is killed by SIGKILL.

The worker holds the other end of this script's standard input. When that pipe closes, or the command ends, every
descendant is killed. A process group would not do, since torchrun gives each rank a session of its own.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM


class _Descendants:
    """Tracks every process that descends from this one, even after its parent has died.

    On Linux this process is a subreaper, so it adopts orphaned processes. Elsewhere it remembers them from when they
    had a parent.
    """

    def __init__(self) -> None:
        self._is_subreaper = (
            sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        )
        self._seen: set[psutil.Process] = set()

    def reap_or_track(self, child: "subprocess.Popen[bytes]") -> None:
        """Reaps adopted processes that have exited or, where none are adopted, notes the current descendants."""
        if not self._is_subreaper:
            self.alive()
            return
        with suppress(ChildProcessError):
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != child.pid:
                os.waitpid(ended.si_pid, 0)

    def alive(self) -> set[psutil.Process]:
        self._seen = set(filter(is_alive, self._seen | set(psutil.Process().children(recursive=True))))
        return self._seen

    def kill(self) -> None:
        for _ in range(200):  # A process may fork between being listed and being killed.
            if not (alive := self.alive()):
                return
            for process in alive:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _worker_is_gone() -> bool:
    """Waits up to 0.1 s for the worker to exit. The worker writes nothing, so only its exit makes stdin readable."""
    return bool(select.select([0], [], [], 0.1)[0])


def main(command: list[str]) -> int:
    worker = psutil.Process().parent()

    was_terminated = False

    def forward_sigterm(*_: object) -> None:
        nonlocal was_terminated
        was_terminated = True
        with suppress(psutil.Error):
            if worker:
                worker.terminate()

    signal.signal(signal.SIGTERM, forward_sigterm)
    descendants = _Descendants()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    while child.poll() is None and not _worker_is_gone():
        descendants.reap_or_track(child)
    code = -signal.SIGKILL if child.returncode is None else child.returncode
    code = code if code >= 0 else 128 - code  # A shell reports a signal in the same way.
    # A shell or a launcher may end at SIGTERM, while the script that it started is still saving.
    if code == _SIGTERM_EXIT_CODE or was_terminated:
        forward_sigterm()
        while descendants.alive() and not _worker_is_gone():
            pass
    descendants.kill()
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
