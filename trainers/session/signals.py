"""The signals that a training process answers while its session is open."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

SHOW_STACKS = signal.SIGUSR2  # From the worker, before it kills a job that hangs.


def take_sigterm(on_sigterm: Callable[[], None]) -> Callable[[], None]:
    """Returns what gives it back. Only the main thread can, so elsewhere SIGTERM keeps its meaning."""
    if threading.current_thread() is not threading.main_thread():
        return lambda: None

    def handler(number: int, frame: object) -> None:
        on_sigterm()

    def give_back() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    previous = signal.signal(signal.SIGTERM, handler)
    os.register_at_fork(after_in_child=give_back)  # A pool ends its children by SIGTERM, which is no notice.
    return give_back


def show_stacks_on_request() -> None:
    with suppress(OSError, ValueError):  # Standard error is not a file.
        faulthandler.register(SHOW_STACKS, sys.__stderr__ or sys.stderr)
