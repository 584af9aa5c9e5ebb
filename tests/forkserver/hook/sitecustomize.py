"""Hands this process over to a fork server, if there is one for it. Python runs this file as it starts.

It imports as little as it can, since every Python process of the tests pays for that.
"""

import atexit
import gc
import os
import sys

_GROUP_OF_MODULE = {
    "orchestrator": "cli",
    **dict.fromkeys(("trainers.train", "trainers.evaluate", "trainers.export"), "training"),
    "tests.trainers.checkpoint.on_ranks": "training",
    "tests.trainers.train.parallel.several_ranks": "training",
    "tests.trainers.train.parallel.sharded_families": "training",
}
# Libraries read these variables while they are imported, so each set of their values has a server of its own.
_READ_AT_IMPORT = (
    *("HF_", "OMP_", "MKL_", "GOMP_", "PYTORCH_", "TORCH_DISABLE_", "TRANSFORMERS_", "CUDA_", "DS_"),
    *("LD_", "LC_", "LANG", "PYTHON", "HOME", "XDG_"),
)


def _hand_over(folder):
    flags, (module, *arguments) = _split(sys.orig_argv[1:])
    group = _GROUP_OF_MODULE.get(module)
    # Only `tests.support.orch` asks for this. Tests signal other `orch` commands, and look at their children.
    if not group or (group == "cli" and not os.environ.pop("TESTS_FORK_THE_COMMAND", None)):
        return
    if os.environ.get("PYTHONPATH") != os.environ["TESTS_FORK_PYTHONPATH"] or not flags <= {"-u", "-P"}:
        return
    import json
    import socket
    import zlib

    group = "distributed" if group == "training" and "WORLD_SIZE" in os.environ else group
    at_import = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}
    server = os.path.join(folder, f"{group}-{zlib.crc32(json.dumps(at_import, sort_keys=True).encode()):x}")
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if not _connect(connection, server, json.dumps(at_import), waits=group != "cli"):
        return
    request = {"module": module, "arguments": arguments, "flags": [*flags], "env": dict(os.environ)}
    request |= {"cwd": os.getcwd(), "umask": os.umask(0o022), "proxy": os.getpid()}
    _act_as_proxy(connection, request)


def _connect(connection, server, variables, waits):
    """Returns whether it could connect. It asks for a missing server, and may wait until that is up or has failed."""
    import time

    if connection.connect_ex(server):
        with open(f"{server}.wanted", "a", encoding="utf-8") as requests:
            requests.write(variables + "\n")
        while connection.connect_ex(server):
            if not waits or os.path.exists(f"{server}.failed") or not os.path.exists(f"{server}.wanted"):
                return False
            time.sleep(0.1)
    return True


def _split(argv):
    """Returns the interpreter's flags, and the module with its arguments. A script or `-c` has no module."""
    at = next((index for index, word in enumerate(argv) if word == "-m" or not word.startswith("-")), len(argv))
    return set(argv[:at]), argv[at + 1 :] if argv[at : at + 1] == ["-m"] else [None]


def _act_as_proxy(connection, request):
    import json
    import resource
    import signal
    import socket

    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    request["ignored"] = [number for number in catchable if signal.getsignal(number) == signal.SIG_IGN]
    limits = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    request["limits"] = [(limit, resource.getrlimit(limit)) for limit in limits]
    socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
    for number in catchable:
        signal.signal(number, lambda number, _: connection.send(b"%d" % number))
    exit_code = int(connection.recv(16) or -signal.SIGKILL)
    if exit_code < 0:
        if -exit_code in catchable:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


if _folder := os.environ.get("TESTS_FORK_SERVERS"):
    # Searching the libraries' objects for garbage takes a fifth of a short process's time, and more as it exits.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    _hand_over(_folder)
