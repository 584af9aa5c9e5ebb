"""Writes the store that later versions must open: `python -m tests.stores.write FOLDER`.

Every run trains an adapter on the model in `format-1/model`, and has a variable with a secret-like name under `env`.

- `whole` ran its 12 steps and was evaluated.
- `half` is the same run, preempted and then cancelled at step 8.
- `next` goes on from the result of `whole`, and `branch` from its checkpoint of step 8. Both were cancelled at step 4.
- `gone` had a price and was deleted, so only its receipt is left.
"""

import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.recipe.load import load_recipe
from orchestrator.supervisor.control import request_cancel, supervise
from tests.support import orch
from tests.tiny import write_tiny_recipe

FAKE_KEY = "not-a-real-key-0000"


def train(recipe, name, *sets, kills=(), usd_per_hour=0.0):
    """Runs a recipe, killing its worker after each step in `kills`. A run with kills is cancelled after the last."""
    loaded = load_recipe(recipe, [f"name={name}", f"env.SERVICE_API_KEY={FAKE_KEY}", *sets])
    launch_plan = prepare_launch(loaded, LaunchOptions(provider="local", preempt_at=kills))
    if usd_per_hour:
        (free,) = launch_plan.spec.candidates
        offer = free.offer.replace(usd_per_hour=usd_per_hour, capabilities=free.offer.capabilities.replace(billed=True))
        launch_plan = replace(
            launch_plan, spec=launch_plan.spec.replace(candidates=(free.replace(offer=offer),), budget_usd=10.0)
        )
    create_run(launch_plan)

    def cancel_after_kills(status, notices):
        if kills and len(status.state.attempts) > len(kills) and not status.state.verdict:
            request_cancel(launch_plan.store, name, save=False)

    supervise(launch_plan.store, name, observer=cancel_after_kills)


def write(target, scratch):
    os.environ.update(ORCH_CACHE=str(scratch / "cache"), OMP_NUM_THREADS="1", ORCH_USER="tester")
    model = shutil.copytree(Path(__file__).with_name("format-1") / "model", scratch / "model")
    recipe, store = write_tiny_recipe(scratch, model), ("--store", scratch / "store")
    train(recipe, "whole")
    train(recipe, "half", kills=(6, 9))
    train(recipe, "next", "model=run:whole", "train.steps=8", kills=(7,))
    train(recipe, "branch", "model=run:whole@8", "train.steps=8", kills=(7,))
    few = ("--set", "eval.max_rows=2", "--set", "eval.max_new_tokens=4")
    orch("eval", "whole", "--path", scratch / "sums.jsonl", *few, *store)
    train(recipe, "gone", "train.steps=2", usd_per_hour=3.6)
    orch("delete", "gone", "--yes", *store)
    shutil.copytree(scratch / "store", target / "store")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(sys.argv[1]), Path(temporary))
