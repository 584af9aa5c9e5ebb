"""Starts a fork server for each group of modules and each environment that the tests use."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

SERVERS_VARIABLE = "TESTS_FORK_SERVERS"
_HOOK, _ROOT = Path(__file__).with_name("hook"), Path(__file__).parents[2]
_LOOK_S = 0.2
_MOST_SERVERS = 30  # One that has imported torch holds about 500 MB.


@contextmanager
def fork_servers():
    """Every process that is started within this block, and inherits its environment, may use the servers."""
    python_path = os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH"))))
    servers, done = {}, threading.Event()
    with tempfile.TemporaryDirectory(prefix="forks-") as folder:
        thread = threading.Thread(target=_start_wanted, args=(Path(folder), dict(os.environ), servers, done))
        os.environ.update({SERVERS_VARIABLE: folder, "PYTHONPATH": python_path, "TESTS_FORK_PYTHONPATH": python_path})
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            for server in servers.values():
                server.kill()
                server.communicate()


def _start_wanted(folder, env, servers, done):
    """A process that finds no server adds a line to NAME.wanted, with the variables that the server must have."""
    while not done.wait(_LOOK_S):
        for wanted in folder.glob("*.wanted"):
            group, server = wanted.stem.partition("-")[0], servers.get(wanted.stem)
            requests = wanted.read_text(encoding="utf-8").splitlines()
            if server.poll() is not None if server else len(servers) >= _MOST_SERVERS:
                wanted.with_suffix(".failed").touch()
            # The command line starts quickly, so its server pays off only for an environment that recurs.
            elif not server and len(requests) >= (2 if group == "cli" else 1):
                command = [sys.executable, "-m", "tests.forkserver.server", wanted.with_suffix(""), group]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
                servers[wanted.stem] = subprocess.Popen(command, cwd=_ROOT, env=env | json.loads(requests[0]), **pipes)
