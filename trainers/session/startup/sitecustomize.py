"""Keeps the helper processes of a user's script alive while the script saves. Python runs this file as it starts.

A shutdown signals every process of the machine, and torchrun passes SIGTERM on to each rank's whole process group. The
script may run under any Python 3, so this file imports only from the standard library.
"""

from __future__ import annotations

import os
import signal
import sys

_SIGTERM = {signal.SIGTERM}
_POLL_S = 0.5
_LOADER_FUNCTION = "_worker_loop"  # A DataLoader's process runs this function, in torch and in torchdata.


def protect_data_loaders() -> None:
    """Makes the processes of a DataLoader obey SIGTERM only from their parent, which ends them that way.

    Otherwise they die at once, and their death raises an error in the script before it can save.
    """
    from multiprocessing.process import BaseProcess

    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]
    # macOS lacks sigtimedwait, and a second call must not patch again.
    if not hasattr(signal, "sigtimedwait") or bootstrap.__name__ == "protected_bootstrap":
        return

    def protected_bootstrap(process: BaseProcess, *args: object, **options: object) -> object:
        if getattr(getattr(process, "_target", None), "__name__", "") == _LOADER_FUNCTION:
            import threading

            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGTERM)
            threading.Thread(target=_exit_with_parent, daemon=True).start()
        else:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGTERM)
        return bootstrap(process, *args, **options)

    BaseProcess._bootstrap = protected_bootstrap  # type: ignore[attr-defined]
    if "--multiprocessing-fork" in sys.argv:  # A spawned process may start threads before it learns what it is for.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGTERM)


def _exit_with_parent() -> None:
    """Ends this process once its parent has sent SIGTERM, or has died."""
    from multiprocessing import parent_process

    started_by = os.getppid()
    while os.getppid() == started_by:
        received, parent = signal.sigtimedwait(_SIGTERM, _POLL_S), parent_process()
        if received and parent and received.si_pid == parent.pid:
            break
    os._exit(0)  # torch's own handler does the same.


def _make_accelerate_wait() -> None:
    """Stops `accelerate launch` from killing its process 5 s after SIGTERM. The worker decides how long a save gets."""
    import contextlib

    with contextlib.suppress(ImportError):
        import psutil

        wait_procs = psutil.wait_procs
        psutil.wait_procs = lambda procs, timeout=None, callback=None: wait_procs(procs, None, callback)


def _run_the_next_sitecustomize() -> None:
    """Runs the user's or the distribution's own sitecustomize, which this file hides."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    here = os.path.dirname(os.path.abspath(__file__))
    later = sys.path[max(i for i, path in enumerate(sys.path) if os.path.abspath(path) == here) + 1 :]
    spec = PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    # A program that a user starts in `orch ssh` lacks this variable, and is left alone.
    if "ORCH_LINK" in os.environ:
        # A launcher that handles SIGHUP has reset it to the default for its children.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        protect_data_loaders()
        if os.path.basename("".join(sys.argv[:1])) in ("accelerate", "accelerate-launch"):
            _make_accelerate_wait()
    _run_the_next_sitecustomize()
