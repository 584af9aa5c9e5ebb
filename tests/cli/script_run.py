"""Provides a `command` recipe that starts in a moment, for tests of the supervisor that need no model."""

import json
import os
import subprocess

from tests.support import ORCH, orch_json, wait_until

SCRIPT = """\
import os, pathlib, sys, time

folder, gate = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"]), pathlib.Path(os.environ["GATE"])
step = max((int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*")), default=0)
print(f"starting at {step} as process {os.getpid()} [bold]\\x1b[2J", flush=True)
held = (2, 3) if os.environ.get("HOLD_RESUMED") else (2,)  # An attempt that resumes from step 2 is past its gate.
while step < 4:
    step += 1
    (folder / "next.tmp").mkdir(exist_ok=True)
    (folder / "next.tmp" / "state").write_text(str(step))
    (folder / "next.tmp").rename(folder / f"checkpoint-{step}")
    for _ in range(6000):  # Step 2 lasts until the test opens the gate.
        if step not in held or gate.exists():
            break
        time.sleep(0.1)
if os.environ.get("FAIL"):
    raise ValueError("the user's own mistake")
pathlib.Path(os.environ["ORCH_OUTPUT_DIR"], "result.txt").write_text(f"reached {step}")
"""


class ScriptRun:
    """A run named `job`, whose script saves steps 1 to 4 and pauses after step 2 until the file `gate` exists."""

    def __init__(self, folder, store):
        self.folder, self.store, self.gate = folder, str(store), folder / "gate"
        self.recipe = folder / "work" / "job.yaml"
        self.recipe.parent.mkdir()
        (self.recipe.parent / "job.py").write_text(SCRIPT)
        recipe = {"command": "python job.py", "env": {"GATE": str(self.gate)}, "checkpoint": {"store": self.store}}
        self.recipe.write_text(json.dumps(recipe))
        self.launch = ["launch", self.recipe, "--provider", "local"]
        self._started = []

    def start(self, *args, program=ORCH):
        """Starts `orch` in the background and returns its process, which `close` kills."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._started.append(subprocess.Popen([*program, *map(str, args)], env=os.environ, text=True, **pipes))
        return self._started[-1]

    def status(self):
        return orch_json("status", "job", "--store", self.store)

    def wait_at_gate(self):
        """Waits until the checkpoint of step 2 is recorded, and returns the run's state."""
        from orchestrator.runs.journal import load_state
        from orchestrator.storage.open import open_store

        wait_until(lambda: load_state(open_store(self.store), "job").checkpoint_step == 2, "the checkpoint of step 2")
        return load_state(open_store(self.store), "job")

    def close(self):
        self.gate.touch()
        for process in self._started:
            process.kill()
            process.communicate()
