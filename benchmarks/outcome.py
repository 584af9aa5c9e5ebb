"""Compares the held-out loss that orch's defaults reach on five tasks with a tuned grid and with TRL's defaults.

Our side is `orch launch` on a recipe that names only the model and the data. The grid is the same with a rate, a batch
and epochs set. TRL's side is its SFTTrainer with nothing set, which trains all weights, on the same tokens. Each result
is loaded with plain transformers and peft, and scored on the answers of rows that no side has seen. A gain is the fall
from the base's loss. The defaults were derived on the first four tasks, and the fifth played no part in that.

It takes a CPU core some three hours. With --keep, an interrupted run goes on where it was.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import torch
from datasets import Dataset, disable_progress_bars
from harness import Figure, argument_parser, report, say
from outcome_tasks import TASKS
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M"
END = "<|endoftext|>"
BASE, OURS, TRL = "base", "defaults", "TRL"
LEARNING_RATES = (3e-4, 1e-3, 2e-3)


def as_text(row):
    """Formats a row in the template that orch gives to a model which has no chat template."""
    return {"prompt": f"User: {row['prompt']}\nAssistant:", "completion": f" {row['completion']}{END}"}


@torch.no_grad()
def held_out_loss(model, tokenizer, rows):
    total, count = 0.0, 0
    for row in map(as_text, rows):
        prompt, answer = tokenizer.encode(row["prompt"]), tokenizer.encode(row["completion"])
        tokens = torch.tensor([prompt + answer], device=model.device)
        logits = model.eval()(input_ids=tokens[:, :-1], logits_to_keep=len(answer)).logits[0]
        total += torch.nn.functional.cross_entropy(logits.float(), tokens[0, len(prompt) :], reduction="sum").item()
        count += len(answer)
    return total / count


def train_with_orch(model, rows, sets, folder):
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "task.yaml").write_text(json.dumps({"model": MODEL, "data": {"path": "rows.json"}}))
    launch = ["launch", "task.yaml", "--provider", "local", *(f"--set={setting}" for setting in sets)]
    for command in (launch, ["export", "task", "adapter"]):
        argv = [sys.executable, "-m", "orchestrator", *command, "--store", "store"]
        if (process := subprocess.run(argv, cwd=folder, capture_output=True, text=True)).returncode:
            sys.exit(process.stderr)
    return PeftModel.from_pretrained(model, folder / "adapter")


def train_with_trl(model, tokenizer, rows, folder):
    """Trains with TRL's defaults. The settings here change only where it runs, how fast, and what it prints."""
    on_gpu = torch.cuda.is_available()
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "gradient_checkpointing": False}
    config = SFTConfig(str(folder), bf16=on_gpu, use_cpu=not on_gpu, **quiet)
    SFTTrainer(
        model, config, train_dataset=Dataset.from_list([*map(as_text, rows)]), processing_class=tokenizer
    ).train()
    return model


def measure(side, rows, held_out):
    """Returns one side's held-out loss. A side is BASE, OURS, TRL, or a point of the grid as `key=value` settings."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL, pad_token=END)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        if side == TRL:
            model = train_with_trl(model, tokenizer, rows, Path(folder))
        elif side != BASE:
            model = train_with_orch(model, rows, [] if side == OURS else side.split(), Path(folder))
    return held_out_loss(model, tokenizer, held_out)


def losses_of(name, rows, held_out, keep):
    """Returns every side's loss on a task, and reuses the losses that the folder `keep` holds already."""
    losses = {}
    points = product(TASKS[name].batches_and_epochs, LEARNING_RATES)
    grid = [
        f"train.batch_size={size} train.epochs={epochs} train.learning_rate={rate}" for (size, epochs), rate in points
    ]
    for side in (BASE, OURS, TRL, *grid):
        if not (loss_file := keep / f"{name} {side}.json").exists():
            loss_file.write_text(json.dumps(measure(side, rows, held_out)))
        losses[side] = json.loads(loss_file.read_text())
        say(f"{name}, {side}: {losses[side]:.4f}")
    return losses


def figures_of(name, losses):
    best = min(loss for side, loss in losses.items() if side not in (BASE, OURS, TRL))
    gain = losses[BASE] - losses[OURS]
    return [
        *(Figure(f"{name}: loss of {side}", losses[side]) for side in (BASE, OURS, TRL)),
        Figure(f"{name}: loss of the grid's best", best),
        Figure(f"{name}: gain / the grid's best", gain / (losses[BASE] - best), 0.9, at_least=True),
        Figure(f"{name}: gain / TRL's", gain / (losses[BASE] - losses[TRL]), 1.0, at_least=True),
    ]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each loss here, and reuse those that are there")
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data must name a folder that holds text/gsm8k.jsonl and text/shakespeare.txt")
    try:
        splits = {name: TASKS[name].split(args.data) for name in args.tasks}
    except (OSError, ImportError) as error:
        parser.error(f"{error}. docs/benchmarks.md says how to get the data.")
    disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        (keep := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        losses = {name: losses_of(name, *split, keep) for name, split in splits.items()}
    report([figure for name in losses for figure in figures_of(name, losses[name])], args.json, losses=losses)


if __name__ == "__main__":
    main()
