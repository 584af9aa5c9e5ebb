"""Provides a user who types `orch` at a laptop on the test cloud, and ways to wait for what happens."""

import itertools
import json
import signal
import subprocess
import sys
import time

import psutil

from tests import wrong_clock

WAIT_TIMEOUT_S = 1200  # A launch takes 40 s on a quiet computer, and many times that on a busy one.
_numbers = itertools.count(1)


class Command:
    """A running `orch`. Its output goes to files, which a failed test leaves behind to read."""

    def __init__(self, user, args):
        stem = user.folder / f"orch-{next(_numbers)}-{args[0]}"
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = user.laptop.start(*user.program, *args, cwd=user.folder, **pipes)

    @property
    def output(self):
        return self._out.read_text() + self._err.read_text()

    def finish(self, code=0):
        assert self.process.wait(WAIT_TIMEOUT_S) == code, self.output
        return self

    def json(self, code=0):
        return json.loads(self.finish(code)._out.read_text())

    def interrupt(self):
        """Sends Ctrl-C, and waits for the command to end."""
        (orch,) = psutil.Process(self.process.pid).children()
        orch.send_signal(signal.SIGINT)
        self.process.wait(WAIT_TIMEOUT_S)

    def until(self, condition, what):
        """Waits for `condition` and returns its value, but fails at once if the command ends first."""
        return until(lambda: condition() or (self.process.poll() is not None and _fail(self.output)), what)


class User:
    """Someone at a laptop, whose commands run in `folder`. A test may change the Python, or set the clock fast."""

    def __init__(self, laptop, folder):
        self.laptop, self.folder = laptop, folder
        self.python, self.clock_fast_s = sys.executable, 0

    @property
    def program(self):
        return wrong_clock.command(self.clock_fast_s) if self.clock_fast_s else [self.python, "-m", "orchestrator"]

    def start(self, *args):
        return Command(self, args)

    def orch(self, *args, code=0):
        return self.start(*args).finish(code).output

    def json(self, *args, code=0):
        return self.start(*args, "--json").json(code)


def until(condition, what):
    """Waits for `condition()` to be true and returns its value. `what` names it in the error after a timeout."""
    give_up_at = time.monotonic() + WAIT_TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < give_up_at, f"Timed out waiting for {what}."
        time.sleep(0.3)
    return result


def has_checkpoint(cloud, run, attempt=None):
    keys = cloud.objects(f"runs/{run}/checkpoints/")
    return any(key.endswith("manifest.json") and (not attempt or f"/{attempt:06d}-" in key) for key in keys)


def _fail(output):
    raise AssertionError(f"orch ended too soon:\n{output}")
