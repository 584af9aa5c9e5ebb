"""Work shared among processes, since templates and rows are Python and a process has one core of that.

Not `multiprocessing`: it would run a user's script again in each process, or fork one that has threads. These end
when their input closes, and so with the process that started them, however that ends.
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

from orchestrator.messages.errors import OrchError
from orchestrator.system import resources
from orchestrator.system.threads import start_thread

T = TypeVar("T")
R = TypeVar("R")

MOST_PROCESSES = 32  # The one that reads and packs keeps about so many busy.
_BYTES_EACH = 600_000_000  # With a large vocabulary.


def usable_cores() -> int:
    return max(1, min(resources.cores(), MOST_PROCESSES, resources.available_bytes() // _BYTES_EACH))


class ProcessPool(Generic[T, R]):
    def __init__(self, work: Callable[[T], R], processes: int) -> None:
        self._queue: SimpleQueue[tuple[T, Future[R]] | None] = SimpleQueue()
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        env = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        pipe = subprocess.PIPE  # And a session of their own, so that Ctrl-C reaches only this process.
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
        with suppress(OSError), process:
            while job := self._queue.get():
                item, future = job
                try:
                    process.stdin.write(work + pickle.dumps(item))
                    process.stdin.flush()
                    work, (result, error) = b"", pickle.load(process.stdout)
                except Exception:  # A pipe that was cut can raise nearly anything.
                    error = OrchError("A process that prepares the data has died, probably for lack of memory.")
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(result)


def serve() -> None:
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
