"""Recipes and price files for the planner's tests."""

import json

from orchestrator.planning import planner
from orchestrator.recipe.load import load_recipe

HEADER = "provider,region,instance_type,gpu,gpu_count,vcpus,ram_gib,on_demand_usd_h,spot_usd_h"
LLAMA = {
    "model": "meta-llama/Llama-2-7b-hf",
    "data": {"path": "someone/corpus", "seq_len": 2048},
    "train": {"steps": 500, "batch_size": 32},
}
COMMAND = {"command": "python train.py", "compute": {"gpus": ["L40S"], "hours": 3}}


def row(gpu, usd, spot="", count=1, provider="verda", region="US", ram=None, instance=""):
    """Returns a line of a price file. `usd` and `spot` are the hourly on-demand and spot prices."""
    return f"{provider},{region},{instance},{gpu},{count},16,{ram or 200 * count},{usd},{spot}"


def write(folder, rows, settings=LLAMA):
    """Writes a recipe and a price file, and returns their paths."""
    (folder / "job.yaml").write_text(json.dumps(settings))
    (folder / "prices.csv").write_text("\n".join([HEADER, *rows]) + "\n", encoding="utf-8")
    return folder / "job.yaml", folder / "prices.csv"


def plan(folder, rows, *sets, settings=LLAMA, **options):
    """Plans the recipe `settings`, with the overrides `sets`, at the prices in `rows`."""
    recipe, prices = write(folder, rows, settings)
    return planner.plan(load_recipe(recipe, sets), prices=prices, **options)
