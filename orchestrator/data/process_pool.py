"""A pool of processes for tokenizing. Templates and row parsing are Python code, so threads would share one core.

`multiprocessing` is not used, since it would either run the user's script again in each process or fork a process that
has threads. A child here exits when its input closes, so it ends with its parent, however the parent ends.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import orchestrator
from orchestrator.messages.errors import OrchError
from orchestrator.system import resources
from orchestrator.system.threads import start_thread

T = TypeVar("T")
R = TypeVar("R")

MAX_PROCESSES = 32  # The parent process, which reads and packs, can keep about this many children busy.
_BYTES_PER_PROCESS = 600_000_000  # A process takes this much memory with a large vocabulary.


def usable_cores() -> int:
    """Returns how many processes this machine's cores and free memory allow."""
    return max(1, min(resources.cores(), MAX_PROCESSES, resources.available_bytes() // _BYTES_PER_PROCESS))


class ProcessPool(Generic[T, R]):
    """Applies `work` to the submitted items in child processes. The work, items and results must be picklable."""

    def __init__(self, work: Callable[[T], R], processes: int) -> None:
        self._queue: SimpleQueue[tuple[T, Future[R]] | None] = SimpleQueue()
        path = os.pathsep.join([str(Path(orchestrator.__file__).parents[1]), *filter(None, sys.path)])
        env = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        pipe = subprocess.PIPE
        # Each child gets a session of its own, so that Ctrl-C reaches only this process.
        self._processes = [
            subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, start_new_session=True)
            for _ in range(processes)
        ]
        pickled = pickle.dumps(work)
        self._threads = [start_thread(self._feed, process, pickled) for process in self._processes]

    def submit(self, item: T) -> Future[R]:
        future: Future[R] = Future()
        self._queue.put((item, future))
        return future

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _feed(self, process: Any, work: bytes) -> None:
        """Passes queued items to one child. The pickled `work` goes in front of the first item only."""
        with suppress(OSError), process:
            while queued := self._queue.get():
                item, future = queued
                try:
                    process.stdin.write(work + pickle.dumps(item))
                    process.stdin.flush()
                    work, (result, error) = b"", pickle.load(process.stdout)
                # Unpickling from a broken pipe can raise nearly anything.
                except Exception:
                    error = OrchError("A process that prepares the data has died, probably for lack of memory.")
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(result)


def serve() -> None:
    """Runs in a child: it reads the work function from standard input, and then answers each item that follows."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not reach the replies.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        work = pickle.load(requests)
        while True:
            item = pickle.load(requests)
            try:
                reply: tuple[Any, Exception | None] = work(item), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies)
            replies.flush()
