"""Starts all of orch's threads. They are daemons, so none keeps the process alive after Ctrl-C, as a pool's would."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")


def start_thread(task: Callable[[*Arguments], object], *arguments: *Arguments) -> threading.Thread:
    """Starts a task whose result is not needed. If the task raises, its traceback is printed."""
    thread = threading.Thread(target=task, args=arguments, daemon=True)
    thread.start()
    return thread


def in_background(call: Callable[[*Arguments], R], *arguments: *Arguments) -> Future[R]:
    """Starts the call in a thread, and returns a future of its result."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)

    start_thread(run)
    return future


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = 8) -> list[R]:
    """Returns the result of `work` for each item, in order.

    After a failure no more items are started, the running ones are waited for, and the first error is raised. An
    executor would retry every queued item against a store that is down, and keep the process from exiting.
    """
    queue = list(enumerate(items))[::-1]
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def drain() -> None:
        while not failures:
            try:
                position, item = queue.pop()
            except IndexError:
                return
            try:
                results[position] = work(item)
            except BaseException as error:
                failures.append(error)

    helpers = [start_thread(drain) for _ in range(min(threads, len(queue)) - 1)]
    drain()
    for thread in helpers:
        thread.join()
    if failures:
        raise failures[0]
    return [results[position] for position in range(len(results))]
