"""Deletes this machine when its allowance ends, or when its job has ended or hangs and no supervisor releases it.

It runs on every node under SkyPilot's own Python (3.10), which has the provider's client before anything
else is installed. It needs neither the supervisor nor the store. The job talks to it through a folder:

    pid             the id of the job's process
    deadline        when the allowance ends, in epoch seconds by the store's clock; the job keeps it up to date
    deadline.alive  touched whenever the job shows that it is alive
    watch.json      the watchdog's settings: provider, nodes, idle_s, silent_s and clock_url
    started         exists once the set-up is over
    proof           the result of the watchdog's self-check: `ok` if this machine can delete itself, or else why not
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
DELETE_S = 3  # The deletion starts this long before the deadline, so that billing has stopped by then.
RETRY_S = 10
SET_UP_IDLE_S = 120  # A machine whose set-up has failed stays this long, so that orch can read why.
OTHER_NODES_SAVE_S = 20  # In a shutdown the other nodes get this long to save, since deleting one can delete them all.
# The self-check is retried with doubling waits, since the provider may not know a new machine or its role at once.
SELF_CHECK_TRIES, SELF_CHECK_WAIT_S = 5, 2


@dataclass(frozen=True)
class Observation:
    """What the watchdog observes at one moment."""

    left_s: float  # The allowance ends in this many seconds.
    ended_s: float | None  # The job ended this long ago. It is None while the job runs.
    silent_s: float  # The job last showed that it was alive this long ago.


def reason_to_delete(observation: Observation, idle_s: float, silent_s: float) -> str | None:
    """Returns why the machine should be deleted now, or None.

    `idle_s` is how long the machine may stay after its job has ended, and `silent_s` is how long the job may be silent.
    """
    if observation.left_s <= DELETE_S:
        return "its allowance has ended"
    if observation.ended_s is not None and observation.ended_s >= idle_s:
        return "its job has ended"
    if observation.silent_s >= silent_s:
        return "its job shows no sign of life"
    return None


def is_running(pid: int) -> bool:
    """Returns whether the process exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def watch(state: Path, shutting_down: threading.Event) -> tuple[str, str]:
    """Polls the state folder until the machine should be deleted, and then returns the provider and the reason."""
    deadline, last_running_at = math.inf, time.monotonic()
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
        last_running_at = time.monotonic() if running else last_running_at
        observation = Observation(
            deadline - clock.now(), None if running else time.monotonic() - last_running_at, time.time() - alive_at
        )
        idle_s = settings["idle_s"] if (state / "started").exists() else SET_UP_IDLE_S
        if shutting_down.is_set():  # Some providers only stop a preempted machine, and its disk would bill on.
            idle_s = min(idle_s, OTHER_NODES_SAVE_S if settings.get("nodes", 1) > 1 else 0)
        if reason := reason_to_delete(observation, idle_s, settings["silent_s"]):
            return settings["provider"], reason
        time.sleep(TICK_S)


def own_machine(provider: str) -> tuple[Api, str]:
    """Returns the provider's API, and this machine's cluster name at the provider."""
    yaml: Any = importlib.import_module("yaml")
    cluster = yaml.safe_load((Path.home() / ".sky/sky_ray.yml").read_text())
    return own_api(provider, cluster["provider"]), cluster["cluster_name"]


def self_check_problem(provider: str) -> str | None:
    """Returns why this machine could not find or delete itself at the provider, or None if it could.

    This also imports the provider's client, which takes seconds that would otherwise delay the deletion.
    """
    try:
        api, cluster = own_machine(provider)
        if not (nodes := api.nodes(cluster)):
            return f"With the key or role that it has, {provider} lists no machine named {cluster}."
        api.check_may_delete(nodes)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


def run_self_check(state: Path) -> None:
    """Runs the self-check, and writes its result to the file `proof`."""
    provider = json.loads((state / "watch.json").read_text())["provider"]
    for try_number in range(SELF_CHECK_TRIES):
        time.sleep(SELF_CHECK_WAIT_S * (2**try_number // 2))
        if (cause := self_check_problem(provider)) is None:
            break
    (state / "proof.new").write_text(f"{cause or 'ok'}\n", encoding="utf-8")
    (state / "proof.new").replace(state / "proof")


def say(text: str) -> None:
    """Prints a line to the watchdog's log."""
    with contextlib.suppress(OSError):  # A full disk must not prevent the deletion.
        print(text, flush=True)


def main(state: Path) -> None:
    shutting_down = threading.Event()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A shutdown sends SIGHUP and SIGTERM to every process.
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
        threading.Thread(target=run_self_check, args=[state], daemon=True).start()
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
