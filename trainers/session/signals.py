"""Handles the signals that a training process answers while its session is open."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from trainers.session.startup.sitecustomize import protect_data_loaders

SHOW_STACKS_SIGNAL = signal.SIGUSR2  # The worker sends this signal before it kills a job that hangs.


def handle_sigterm(on_sigterm: Callable[[], None]) -> Callable[[], None]:
    """Handles SIGTERM, and the SIGHUP that a shutdown sends with it. Returns a function that undoes this.

    Only the main thread can handle signals, so elsewhere they keep their meaning.
    """
    if threading.current_thread() is not threading.main_thread():
        return lambda: None

    def handler(number: int, frame: object) -> None:
        on_sigterm()

    def restore_handlers() -> None:
        for number, before in previous.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, before or signal.SIG_DFL)

    def restore_handlers_in_child() -> None:
        if signal.getsignal(signal.SIGHUP) is handler:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A data loader must last until its parent has saved.
        restore_handlers()  # A process pool ends its children by SIGTERM, which is not a preemption notice.

    previous = {signal.SIGTERM: signal.signal(signal.SIGTERM, handler)}
    # SIGHUP is already ignored under a worker, and under nohup.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        previous[signal.SIGHUP] = signal.signal(signal.SIGHUP, handler)
    protect_data_loaders()
    os.register_at_fork(after_in_child=restore_handlers_in_child)
    return restore_handlers


def show_stacks_on_request() -> None:
    with suppress(OSError, ValueError):  # Standard error is not a file.
        faulthandler.register(SHOW_STACKS_SIGNAL, sys.__stderr__ or sys.stderr)
