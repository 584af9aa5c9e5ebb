"""`python -m tests.forkserver.server SOCKET GROUP`: imports a group of modules, then forks once for each request."""

import atexit
import gc
import json
import os
import resource
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress

import psutil

from tests.forkserver.preload import preload

_POLL_S = 0.05


def serve(path):
    """Serves until its standard input is closed, which happens however pytest ends."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the monitors.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                try:
                    _monitor(connection)
                finally:
                    os._exit(0)


def _monitor(connection):
    """Forks the process that a proxy asks for, passes the proxy's signals on to it, and reports how it ended."""
    message, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    request = json.loads(message)
    proxy = psutil.Process(request["proxy"])
    if (pid := os.fork()) == 0:
        connection.close()
        _become(request, streams, proxy)
        os._exit(_run(request["module"]))
    for stream in streams:
        os.close(stream)
    ended, is_stopped = os.pidfd_open(pid), False
    with suppress(psutil.NoSuchProcess, ConnectionError):
        while ended not in (ready := select.select([connection, ended], [], [], _POLL_S)[0]):
            if ready:
                os.kill(pid, int(connection.recv(16) or signal.SIGKILL))  # Only SIGKILL ends a proxy unasked.
            elif is_stopped != (proxy.status() == psutil.STATUS_STOPPED):
                is_stopped = not is_stopped
                os.kill(pid, signal.SIGSTOP if is_stopped else signal.SIGCONT)
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(ended, signal.SIGKILL)


def _become(request, streams, proxy):
    """Gives this process all that the proxy inherited from its own parent."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    buffering = 1 if "-u" in request["flags"] else -1
    sys.stdout = open(1, "w", buffering, errors=sys.stdout.errors, closefd=False)  # noqa: SIM115
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["env"])
    os.getppid = proxy.ppid  # An export ends when its parent does.
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    for limit, values in request["limits"]:
        resource.setrlimit(limit, values)
    time.tzset()
    tempfile.tempdir = None
    sys.path[:1] = [] if "-P" in request["flags"] else [request["cwd"]]
    sys.argv[1:] = request["arguments"]
    # Forks that shared their random numbers would hide a generator that training forgets to seed.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _run(module):
    """Runs a module as `python -m` does, and returns its exit status. It skips the slow teardown of every module."""
    exit_code = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        exit_code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        exit_code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    return exit_code


if __name__ == "__main__":
    gc.disable()
    preload(sys.argv[2])
    gc.freeze()
    gc.enable()
    serve(sys.argv[1])
