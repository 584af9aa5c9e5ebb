"""Delete this machine when its allowance ends, or when its job has ended or hangs and nobody comes.

It runs on every node under SkyPilot's own Python (3.10), which has the provider's client before anything
else is installed. It needs neither the supervisor nor the store. The job talks to it through a folder:

    pid             the job's process
    deadline        when the allowance ends, in epoch seconds by the store's clock; the job keeps it up to date
    deadline.alive  touched whenever the job shows life
    watch.json      provider, nodes, idle_s, silent_s, clock_url
    started         there once set-up is over
    proof           written here: `ok` if this machine can be deleted from within, or else why not
"""

import contextlib
import fcntl
import importlib
import json
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .identity import own_api
from .nodes import Api
from .store_clock import StoreClock

TICK_S = 0.5
DELETE_S = 3  # Start this early, so that billing has stopped by the deadline.
RETRY_S = 10
SET_UP_IDLE_S = 120  # A machine whose set-up has failed stays until the launching side has read why.
OTHER_NODES_SAVE_S = 20  # Deleting one node can take the others with it.
PROOF_TRIES, PROOF_WAIT_S = 5, 2  # The waits double. A new machine, or its role, may take a moment to be known.


@dataclass(frozen=True)
class Sight:
    left_s: float  # Of the allowance.
    ended_s: float | None  # Since the job ended.
    silent_s: float


def reason_to_delete(sight: Sight, idle_s: float, silent_s: float) -> str | None:
    if sight.left_s <= DELETE_S:
        return "its allowance has ended"
    if sight.ended_s is not None and sight.ended_s >= idle_s:
        return "its job has ended"
    if sight.silent_s >= silent_s:
        return "its job shows no sign of life"
    return None


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def watch(state: Path, shutting_down: threading.Event) -> tuple[str, str]:
    """Returns the provider and the reason, once there is one."""
    deadline, ran_at = math.inf, time.monotonic()
    alive_at, pid, settings = time.time(), 0, json.loads((state / "watch.json").read_text())
    clock = StoreClock(settings.get("clock_url"))
    while True:
        # A file that is missing or damaged leaves the last good value in force.
        with contextlib.suppress(OSError, ValueError):
            deadline = float((state / "deadline").read_text())
        with contextlib.suppress(OSError, ValueError):
            pid = int((state / "pid").read_text())
            settings = json.loads((state / "watch.json").read_text())
            alive_at = (state / "deadline.alive").stat().st_mtime
        running = is_running(pid)
        ran_at = time.monotonic() if running else ran_at
        sight = Sight(deadline - clock.now(), None if running else time.monotonic() - ran_at, time.time() - alive_at)
        idle_s = settings["idle_s"] if (state / "started").exists() else SET_UP_IDLE_S
        if shutting_down.is_set():  # Some providers only stop a preempted machine, and its disk would bill on.
            idle_s = min(idle_s, OTHER_NODES_SAVE_S if settings.get("nodes", 1) > 1 else 0)
        if reason := reason_to_delete(sight, idle_s, settings["silent_s"]):
            return settings["provider"], reason
        time.sleep(TICK_S)


def own_machine(provider: str) -> tuple[Api, str]:
    yaml: Any = importlib.import_module("yaml")
    cluster = yaml.safe_load((Path.home() / ".sky/sky_ray.yml").read_text())
    return own_api(provider, cluster["provider"]), cluster["cluster_name"]


def why_blind(provider: str) -> str | None:
    """This also spends the seconds that imports take before they would delay a deletion."""
    try:
        api, cluster = own_machine(provider)
        if not (nodes := api.nodes(cluster)):
            return f"With the key or role that it has, {provider} lists no machine named {cluster}."
        api.check_may_delete(nodes)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


def prove(state: Path) -> None:
    provider = json.loads((state / "watch.json").read_text())["provider"]
    for tried in range(PROOF_TRIES):
        time.sleep(PROOF_WAIT_S * (2**tried // 2))
        if (cause := why_blind(provider)) is None:
            break
    (state / "proof.new").write_text(f"{cause or 'ok'}\n", encoding="utf-8")
    (state / "proof.new").replace(state / "proof")


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk must not save the machine.
        print(text, flush=True)


def main(state: Path) -> None:
    shutting_down = threading.Event()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A shutdown sends both signals to every process.
    signal.signal(signal.SIGTERM, lambda *_: shutting_down.set())
    socket.setdefaulttimeout(60)
    # At AWS the machine deletes itself by its own role, also where a supervisor has other credentials.
    os.environ.update(AWS_SHARED_CREDENTIALS_FILE=os.devnull, AWS_CONFIG_FILE=os.devnull)
    # Azure's client runs `az`, which is installed beside this Python.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    with (state / "watchdog.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # An earlier job's watchdog is still running, and reads the same files.
            return
        threading.Thread(target=prove, args=[state], daemon=True).start()
        provider, reason = watch(state, shutting_down)
        while True:  # Success ends this process along with the machine.
            say(f"Deleting this machine: {reason}.")
            try:
                api, cluster = own_machine(provider)
                api.delete(cluster)
            except Exception:
                say(traceback.format_exc())
            time.sleep(RETRY_S)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
