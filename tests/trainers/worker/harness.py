"""Provides a harness that takes the supervisor's place: it sets a run up, and starts and controls real workers."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil

from orchestrator import __version__
from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.launch.workdir import select
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys, attempt_id
from orchestrator.runs.records.messages import AttemptSpec, Heartbeat, WorkerControl
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.streams.logs import read_logs
from orchestrator.storage.folder_sync import put_folder
from orchestrator.storage.open import open_store
from tests.support import wait_until
from trainers.worker.guard import is_alive

RUN = "job"
LOCAL = Candidate(offer=Offer(provider="local"))
# This shell command reports one step and then sleeps.
FOREVER = 'echo \'{"step": 1}\' >> "$ORCH_METRICS_FILE"; sleep 600'


class WorkerHarness:
    """Holds one run in a store, and starts worker processes for its attempts."""

    def __init__(self, folder):
        self.folder, self.store = folder, open_store(str(folder / "store"))
        self.workdir = folder / "work"
        self.workdir.mkdir()
        self._workers, self._attempts = [], 0

    def script(self, text, name="job.py"):
        """Writes a file into the run's working directory.

        It must be called before `create`, which uploads that directory.
        """
        (self.workdir / name).write_text(textwrap.dedent(text))

    def create(self, command="python job.py", **settings):
        """Writes the run's spec for a recipe with this command and these settings, and returns the harness."""
        recipe = Recipe.model_validate({"name": RUN, "command": command, "workdir": str(self.workdir), **settings})
        uploads = {"workdir": f"_uploads/{time.time_ns()}/"}
        put_folder(self.store, uploads["workdir"], self.workdir, select(self.workdir).files)
        spec = RunSpec(recipe=recipe, created_at=time.time(), orch_version=__version__, uploads=uploads)
        codec.write(self.store, RunKeys(RUN).spec, spec)
        return self

    def attempt(self, candidate=LOCAL, ranks=1, kill_after=(), heartbeat_s=0.25, standby=False, **control):
        """Writes the spec and the control record of the next attempt, and returns the attempt's keys."""
        self._attempts += 1
        keys = AttemptKeys(RUN, attempt_id(self._attempts, "a1b2c3"))
        settings = {"candidate": candidate, "ranks": ranks, "heartbeat_s": heartbeat_s, "kill_after_steps": kill_after}
        spec = AttemptSpec(id=keys.attempt, machine="m", standby=standby, **settings)
        codec.write(self.store, keys.standby if standby else keys.spec, spec)
        codec.write(self.store, keys.control, WorkerControl(**control))
        return keys

    def start(self, keys=None, env=None, **attempt):
        """Starts a worker for the attempt `keys`, or for a new attempt with these settings."""
        scratch = self.folder / f"scratch-{len(self._workers)}"
        self._workers.append(Worker(self.store, keys or self.attempt(**attempt), scratch, env or {}))
        return self._workers[-1]

    def log(self):
        return "".join(text for _, _, text in read_logs(self.store, RUN))

    def saved_steps(self):
        return [manifest.step for manifest in list_checkpoints(self.store, RUN)]

    def close(self):
        for worker in self._workers:
            worker.kill_tree()


class Worker:
    """Runs one real worker process, and reads and writes its attempt's records."""

    def __init__(self, store, keys, scratch, env):
        self.store, self.keys, self.scratch = store, keys, scratch
        scratch.mkdir()
        arguments = ["--store", store.url, "--run", keys.run, "--attempt", keys.attempt]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "trainers.worker", *arguments],
            env=os.environ | {"ORCH_SCRATCH": str(scratch)} | env,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def heartbeat(self):
        return codec.read_optional(self.store, self.keys.heartbeat, Heartbeat)

    def wait_for(self, condition, what):
        """Waits for a heartbeat that meets the condition and returns it. The wait fails if the worker ends first."""

        def met():
            ended, heartbeat = self.process.poll() is not None, self.heartbeat
            if heartbeat and condition(heartbeat):
                return heartbeat
            assert not ended, f"The worker ended before {what}: {heartbeat}"
            return None

        return wait_until(met, what)

    def wait_for_step(self, step):
        return self.wait_for(lambda heartbeat: heartbeat.step >= step, f"step {step}")

    def write_control(self, **control):
        """Replaces the attempt's control record with one that has these fields."""
        codec.write(self.store, self.keys.control, WorkerControl(**control))

    def promote(self):
        """Promotes the standby, so that it starts its job."""
        spec = codec.read(self.store, self.keys.standby, AttemptSpec)
        codec.write(self.store, self.keys.spec, spec.replace(standby=False))

    def outcome(self):
        """Waits for the worker to exit, and returns the outcome in its last heartbeat."""
        assert self.process.wait(timeout=400) == 0
        return self.heartbeat.outcome

    def ending(self):
        """Waits for the worker to exit, and returns why it stopped, or else the kind of its outcome."""
        outcome = self.outcome()
        return outcome.stop_reason or outcome.kind

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal_tree(self, number):
        for process in [psutil.Process(self.process.pid), *self.descendants()]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill_tree(self):
        if self.process.poll() is None:
            self.signal_tree(9)
        self.process.wait()

    def output(self, name):
        return self.store.get(self.keys.output + name)


def all_gone(processes):
    """Waits until all of the processes have ended."""
    return wait_until(lambda: not any(map(is_alive, processes)), "the job's processes to end")
