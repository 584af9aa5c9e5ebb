"""Compares the speed and peak memory of `objective: dpo` with TRL's DPOTrainer, on pairs made from gsm8k.jsonl.

A pair is a question with its own answer and the next question's. Both sides get the same model, LoRA settings,
precision, threads and token ids, and make one pass. The time includes scoring the pairs with the reference. Each
measurement is a process of its own, the sides take turns, and medians are compared.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import islice, pairwise
from pathlib import Path

import torch
from datasets import Dataset, disable_progress_bars
from harness import Figure, argument_parser, report, say
from peft import LoraConfig
from training import PRECISION, Stopwatch, create_assignment, one_epoch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from orchestrator.recipe.load import load_recipe
from trainers.session.session import Session
from trainers.train.batches import unpack
from trainers.train.loop import train

OURS = "orch"
PEERS = {"TRL default": {}, "TRL tuned": {"gradient_checkpointing": False, "per_device_train_batch_size": 1}}


class StopwatchFromScoring(Stopwatch):
    """Starts timing when orch begins to score the pairs with the reference model."""

    def send(self, report):
        if report.status.get("phase") == "scoring" or report.step:
            self.mark()


class PretokenizedDpoTrainer(DPOTrainer):
    """Takes rows that are token ids already, so that TRL trains on the same tokens as orch."""

    def _prepare_dataset(self, dataset, *_):
        return dataset


def write_recipe(folder, args):
    with (args.data / "text/gsm8k.jsonl").open() as file:
        rows = map(json.loads, islice(file, args.pairs + 1))
        pairs = [
            {"prompt": row["question"], "chosen": row["answer"], "rejected": next_row["answer"]}
            for row, next_row in pairwise(rows)
        ]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    recipe = {
        "model": args.model,
        "objective": "dpo",
        "data": {"path": "pairs.json", "seq_len": 256, "pack": True},
        "train": {"epochs": 1, "batch_size": 1, "precision": PRECISION},
    }
    (folder / "speed.yaml").write_text(json.dumps(recipe))
    return load_recipe(folder / "speed.yaml")


def train_with_trl(assignment, settings, stopwatch):
    recipe, examples = (
        assignment.spec.recipe,
        [example for sequence in one_epoch(assignment) for example in unpack(sequence)],
    )
    rows = [
        {
            "prompt_ids": chosen.tokens[~chosen.trained].tolist(),
            "chosen_ids": chosen.tokens[chosen.trained].tolist(),
            "rejected_ids": rejected.tokens[rejected.trained].tolist(),
        }
        for chosen, rejected in zip(examples[::2], examples[1::2], strict=True)
    ]
    on_cpu = not torch.cuda.is_available()
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    PretokenizedDpoTrainer(
        AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.float32 if on_cpu else torch.bfloat16),
        args=DPOConfig(
            str(assignment.scratch / "trl"), num_train_epochs=1, bf16=not on_cpu, use_cpu=on_cpu, **quiet, **settings
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(recipe.model, pad_token="<|endoftext|>"),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM",
            r=recipe.lora.rank,
            lora_alpha=recipe.lora.alpha_or_default,
            target_modules="all-linear",
        ),
        callbacks=[stopwatch],
    ).train()


def measure(args):
    torch.set_num_threads(args.threads)
    disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        os.environ["ORCH_CACHE"] = scratch
        assignment, stopwatch = (
            create_assignment(write_recipe(Path(scratch), args), Path(scratch)),
            StopwatchFromScoring(),
        )
        if args.side == OURS:
            with Session(assignment, stopwatch) as session:
                train(session)
        else:
            train_with_trl(assignment, PEERS[args.side], stopwatch)
    host_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    peak_gb = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else host_gb
    pairs = assignment.spec.data.rows - assignment.spec.data.skipped
    return {"pairs per second": pairs / stopwatch.seconds()["wall"], "peak GB": peak_gb}


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--side", choices=[OURS, *PEERS], help="measure only this one, in this process")
    args = parser.parse_args()
    if args.data is None or not (args.data / "text/gsm8k.jsonl").is_file():
        parser.error("--data must name a folder that holds text/gsm8k.jsonl")
    if args.side:
        print(json.dumps(measure(args)))
        return
    samples = {side: [] for side in (OURS, *PEERS)}
    for side in [*samples] * args.rounds:
        samples[side].append(json.loads(subprocess.check_output([sys.executable, *sys.argv, "--side", side])))
        say(f"{side}: {samples[side][-1]}")
    medians = {
        side: {name: statistics.median(sample[name] for sample in side_samples) for name in side_samples[0]}
        for side, side_samples in samples.items()
    }
    figures = [
        Figure(f"{side}: {name}", value)
        for side, side_medians in medians.items()
        for name, value in side_medians.items()
    ]
    for peer in PEERS:
        speed, memory = (value / medians[peer][name] for name, value in medians[OURS].items())
        figures += [Figure(f"speed / {peer}", speed, 1.3, at_least=True), Figure(f"memory / {peer}", memory, 1.0)]
    report(figures, args.json, samples=samples)


if __name__ == "__main__":
    main()
