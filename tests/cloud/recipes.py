"""Provides a `command:` recipe that needs no torch, and whose course a test decides without timing."""

import json

# The first attempt saves and then waits to be killed. An attempt that finds the save finishes.
SCRIPT = """\
import os, pathlib, time

saves = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"])
if (saves / "checkpoint-7").exists():
    print("resumed from", (saves / "checkpoint-7/state").read_text(), "with", os.environ["GREETING"])
else:
    (saves / "tmp-7").mkdir(parents=True)
    (saves / "tmp-7/state").write_text("step seven")
    (saves / "tmp-7").rename(saves / "checkpoint-7")
    while True:
        print("working", flush=True)
        time.sleep(5)
"""
# This value must reach the script unchanged, though a shell would expand or run parts of it.
AWKWARD = "a 'b' \"c\" $(touch /tmp/injected) `d` ; & é"


def write_command_recipe(folder, **sections):
    """Writes the script and the recipe of a run named `own`, and returns the recipe's path."""
    (folder / "project").mkdir(exist_ok=True)
    (folder / "project/train.py").write_text(SCRIPT)
    recipe = {
        "name": "own",
        "command": "python train.py",
        "workdir": "project",
        "env": {"GREETING": AWKWARD},
        "compute": {"gpus": ["L40S:1", "A100:1"], "hours": 0.02},
        "limits": {"budget_usd": 5},
    }
    (folder / "own.yaml").write_text(json.dumps(recipe | sections))
    return folder / "own.yaml"
