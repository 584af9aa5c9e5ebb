"""Compares `adamw8bit` with AdamW, by the loss curve on gsm8k.jsonl and the size of the last checkpoint.

Each optimizer gets a whole local run of a full fine-tune, with the same rows in the same order.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness import Figure, argument_parser, report

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.supervisor.control import supervise


def run(optimizer, args, folder):
    """Trains with the optimizer, and returns the loss of each step and the bytes of the last checkpoint."""
    recipe = {
        "model": args.model,
        "method": "full",
        "data": {"path": str((args.data / "text/gsm8k.jsonl").resolve()), "seq_len": 384, "pack": True},
        "train": {"steps": args.steps, "batch_size": 1, "learning_rate": 1e-4, "optimizer": optimizer},
        "checkpoint": {"every_steps": args.steps},
    }
    (path := folder / f"{optimizer}.yaml").write_text(json.dumps(recipe))
    launch_plan = prepare_launch(load_recipe(path), LaunchOptions(store=str(folder / "store"), provider="local"))
    # With a price on egress, the checkpoints are compressed, as they would be on their way out of a cloud.
    candidates = tuple(candidate.replace(upload_usd_per_gb=0.09) for candidate in launch_plan.spec.candidates)
    create_run(replace(launch_plan, spec=launch_plan.spec.replace(candidates=candidates)))
    if (state := supervise(store := launch_plan.store, optimizer)).verdict != "succeeded":
        sys.exit(state.message)
    saved = folder / "store" / list_checkpoints(store, optimizer)[-1].path
    return read_metrics(store, optimizer).loss, sum(file.stat().st_size for file in saved.iterdir())


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    if args.data is None or not (args.data / "text/gsm8k.jsonl").is_file():
        parser.error("--data must name a folder that holds text/gsm8k.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        (adamw_losses, adamw_bytes), (adamw8bit_losses, adamw8bit_bytes) = (
            run(optimizer, args, Path(folder)) for optimizer in ("adamw", "adamw8bit")
        )
    difference_percent = 100 * np.abs(adamw8bit_losses / adamw_losses - 1)
    figures = [
        Figure("AdamW's checkpoint, GB stored", adamw_bytes / 1e9),
        Figure("adamw8bit's checkpoint, over AdamW's", adamw8bit_bytes / adamw_bytes, 0.55),
        Figure(
            "AdamW's mean loss, last quarter over first",
            np.divide(*map(np.mean, np.array_split(adamw_losses, 4)[::-3])),
        ),
        Figure("the losses differ by, % in the mean step", difference_percent.mean()),
        Figure("the losses differ by, % in the worst step", difference_percent.max(), 1),
    ]
    report(figures, args.json, losses={"adamw": adamw_losses.tolist(), "adamw8bit": adamw8bit_losses.tolist()})


if __name__ == "__main__":
    main()
