"""Provides machines that are processes on this computer. Each attempt gets a fresh scratch folder."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.providers import base, wandb_login
from orchestrator.providers.base import LaunchError, LaunchResult, MachineJob, Provider, ProviderError
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import withheld_values
from orchestrator.runs.records.machines import Machine, Presence, Timeouts
from orchestrator.runs.records.offers import LOCAL, THIS_COMPUTER, Offer
from orchestrator.system.cache import cache_dir
from orchestrator.system.processes import find_process, is_alive, process_start_time

_EXIT_WAIT_S = 10.0
_OFFER = Offer(provider=LOCAL, capabilities=THIS_COMPUTER)


def spawn(command: list[str], log: Path, env: dict[str, str]) -> "subprocess.Popen[bytes]":
    """Starts a process that outlives this one, and that Ctrl-C in this terminal does not reach."""
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            env=os.environ | env,
            cwd=log.parent,  # In the user's folder, `python -m` might import a `trainers` package of theirs.
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )


def extra_env(recipe: Recipe) -> dict[str, str]:
    """Returns the variables that a local job needs beyond those that it inherits, since it starts in another folder."""
    return wandb_login.overrides(recipe) | withheld_values(recipe)


class LocalProvider(Provider):
    """Represents a machine by a folder, whose `pid` file lets any later process on this computer find the worker."""

    timeouts = Timeouts(
        tick_s=0.2,
        heartbeat_s=1.0,
        listen_after_s=0.0,
        cancel_every_s=0.0,
        probe_after_s=0.2,
        self_removal_s=0.0,
        unconfirmed_s=2.0,
    )
    capabilities = THIS_COMPUTER

    def __init__(self) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def needs(self, recipe: Recipe | None) -> list[base.RequiredSoftware]:
        training = base.RequiredSoftware(
            "Training on this computer", "train", ("torch", "transformers", "peft", "accelerate")
        )
        needs = [] if recipe and recipe.command else [training]
        return needs + (
            [base.RequiredSoftware("Reporting to trackers", "trackers", recipe.trackers)]
            if recipe and recipe.trackers
            else []
        )

    def accounts(self, wanted: Sequence[str]) -> base.Accounts:
        return base.Accounts([LOCAL], {})

    def offers(self, names: Sequence[str]) -> base.PriceList:
        return base.PriceList([_OFFER], [])

    def handle(self, name: str, offer: Offer) -> dict[str, str]:
        folder, log = cache_dir("machines") / name, cache_dir("logs") / f"{name}.log"
        return {"host": socket.gethostname(), "folder": str(folder), "log": str(log)}

    def launch(self, machine: Machine, job: MachineJob) -> LaunchResult:
        billed_from = job.clock.now()
        self.start(machine, job)
        return LaunchResult(billed_from)

    def start(self, machine: Machine, job: MachineJob) -> None:
        folder = Path(machine.handle["folder"])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # By default torch's threads spin so long for each other that a busy computer trains several times slower.
            env = {"ORCH_SCRATCH": tempfile.mkdtemp(dir=folder), "GOMP_SPINCOUNT": os.getenv("GOMP_SPINCOUNT", "10000")}
            child = spawn(
                [sys.executable, *job.arguments], Path(machine.handle["log"]), env | extra_env(job.spec.recipe)
            )
            self._children[machine.name] = child
            (folder / "pid").write_text(f"{child.pid} {process_start_time(psutil.Process(child.pid))}")
        except (OSError, psutil.Error) as error:
            raise LaunchError("setup", f"Cannot start a worker on this computer: {error}") from error

    def login(self, machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
        return ["sh", "-c"] if machine.handle["host"] == socket.gethostname() else None

    def probe(self, machine: Machine) -> Presence:
        if machine.handle["host"] != socket.gethostname():
            return Presence.UNREACHABLE
        if self._find_worker(machine):
            return Presence.WORKING
        child = self._children.get(machine.name)
        exit_code = child.poll() if child else None
        # A worker that a signal has killed counts as a lost machine.
        return Presence.IDLE if exit_code is not None and exit_code >= 0 else Presence.GONE

    def release(self, machine: Machine) -> bool:
        """Kills the worker and removes its folder.

        A worker on another computer is left alone. It costs nothing, and stops when it sees a later attempt.
        """
        folder, log = Path(machine.handle["folder"]), Path(machine.handle["log"])
        if folder.name != machine.name or machine.handle["host"] != socket.gethostname():
            return False
        if worker := self._find_worker(machine):
            self._kill_tree(worker)
        if child := self._children.pop(machine.name, None):
            child.poll()
        existed = folder.exists()
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            if not log.stat().st_size:
                log.unlink()
        return existed

    def find(self, prefix: str, warn: Callable[[str], None] = warnings.warn) -> list[Machine]:
        return [
            Machine(
                name=path.name, offer=_OFFER, handle=self.handle(path.name, _OFFER), requested_at=path.stat().st_mtime
            )
            for path in cache_dir("machines").glob(f"{prefix}*")
        ]

    def _find_worker(self, machine: Machine) -> psutil.Process | None:
        with suppress(OSError, ValueError, psutil.Error):
            pid, started_at = (Path(machine.handle["folder"]) / "pid").read_text().split()
            return find_process(int(pid), float(started_at))
        return None

    def _kill_tree(self, worker: psutil.Process) -> None:
        process_tree = [worker]
        with suppress(psutil.NoSuchProcess):
            process_tree += worker.children(recursive=True)
        for process in process_tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + _EXIT_WAIT_S
        while any(map(is_alive, process_tree)):
            if time.monotonic() > deadline:
                raise ProviderError(f"Process {worker.pid} does not exit.")
            time.sleep(0.02)
