"""Compares the trained tokens per second of our trainer and TRL's SFTTrainer, on the same rows of gsm8k.jsonl.

Both sides get the same model, LoRA settings, precision, threads, token ids and trained positions, and make one
pass over the rows. A side's time runs from the start of its first step to the end of its last. Ours is the real
loop with its session and checkpoints, in this process. Each round runs every side once, and medians are compared,
by the wall clock and by CPU time, which other work on the machine disturbs less.
"""

import gc
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset, disable_progress_bars
from harness import Figure, argument_parser, report, say
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from orchestrator.data.prepared.reader import PackedData
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records.layout import attempt_id
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.storage.open import open_store
from trainers.session.link import Assignment, JobControl
from trainers.session.session import Session
from trainers.train.batches import trained_tokens, unpack
from trainers.train.loop import train

OURS, DEFAULT = "orch", "TRL default"
CLOCKS = ("wall", "CPU")
TUNED = {"gradient_checkpointing": False}
# Without packing, a batch of 8 rows is about as many tokens as the packed batches here.
PEERS = {
    DEFAULT: {},
    "TRL packed 1024x1": TUNED | {"packing": True, "max_length": 1024, "per_device_train_batch_size": 1},
    "TRL packed 512x2": TUNED | {"packing": True, "max_length": 512, "per_device_train_batch_size": 2},
    "TRL packed 512x1": TUNED | {"packing": True, "max_length": 512, "per_device_train_batch_size": 1},
}
PRECISION = "bf16" if torch.cuda.is_available() else "fp32"


class Stopwatch(TrainerCallback):
    """Times training from its first step to its last. It serves TRL as a callback, and our session as its link."""

    def __init__(self):
        self._marks = []

    def mark(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._marks.append((time.perf_counter(), time.process_time()))

    on_step_begin = on_step_end = mark

    def send(self, report):
        if report.begun or report.step:
            self.mark()

    def control(self):
        return JobControl()

    def seconds(self):
        return dict(zip(CLOCKS, np.subtract(self._marks[-1], self._marks[0]).tolist(), strict=True))


def write_recipe(folder, args):
    recipe = {
        "model": args.model,
        "data": {
            "path": str((args.data / "text/gsm8k.jsonl").resolve()),
            "seq_len": 1024,
            "pack": True,
            "max_rows": args.rows,
        },
        "lora": {"dropout": 0.05},
        "train": {"epochs": 1, "batch_size": 1, "precision": PRECISION},
    }
    (folder / "speed.yaml").write_text(json.dumps(recipe))
    return load_recipe(folder / "speed.yaml")


def create_assignment(recipe, folder):
    """Creates a local run, and returns the assignment that a worker would give to its trainer."""
    launch_plan = prepare_launch(recipe, LaunchOptions(store=str(folder / "store"), provider="local"))
    spec = create_run(launch_plan)
    attempt = AttemptSpec(id=attempt_id(1, "0"), machine="here", candidate=spec.candidates[0], ranks=1, heartbeat_s=1)
    return Assignment(store_url=launch_plan.store.url, spec=spec, attempt=attempt, scratch=folder)


def one_epoch(assignment):
    return PackedData(open_store(assignment.store_url), assignment.spec.data, assignment.scratch).batch(
        1, assignment.spec.data.sequences, 0
    )


def time_ours(assignment):
    stopwatch = Stopwatch()
    with Session(assignment, stopwatch) as session:
        train(session)
    return stopwatch.seconds()


def time_trl(recipe, sequences, settings, folder):
    examples = [example for sequence in sequences for example in unpack(sequence)]
    if max(len(example.tokens) for example in examples) > settings.get("max_length", 1024):
        sys.exit("An example is longer than a peer's max_length, so the peer would train fewer tokens.")
    rows = [
        {"input_ids": example.tokens.tolist(), "completion_mask": example.trained.astype(int).tolist()}
        for example in examples
    ]
    lora, stopwatch = recipe.lora, Stopwatch()
    config = SFTConfig(
        str(folder / "trl"),
        num_train_epochs=1,
        bf16=PRECISION == "bf16",
        use_cpu=not torch.cuda.is_available(),
        completion_only_loss=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    dtype = torch.bfloat16 if PRECISION == "bf16" else torch.float32
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(recipe.model, dtype=dtype),
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.alpha_or_default,
            lora_dropout=lora.dropout,
            target_modules="all-linear",
        ),
        callbacks=[stopwatch],
    )
    if sum(label != -100 for row in trainer.train_dataset for label in row["labels"]) != trained_tokens(sequences):
        sys.exit("TRL would train other tokens than orch does.")
    trainer.train()
    return stopwatch.seconds()


def measure(args):
    seconds = {name: [] for name in (OURS, *PEERS)}
    for round_ in range(args.rounds):
        with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, ORCH_CACHE=scratch):
            recipe = write_recipe(Path(scratch), args)
            assignment = create_assignment(recipe, Path(scratch))
            sequences = one_epoch(assignment)
            if round_ == 0:  # The first steps of a process pay for lazy imports and for growing the heap.
                time_trl(recipe, sequences[:1], PEERS["TRL packed 1024x1"], assignment.scratch)
            for name, times in seconds.items():
                times.append(
                    time_ours(assignment)
                    if name == OURS
                    else time_trl(recipe, sequences, PEERS[name], assignment.scratch)
                )
                say(f"{name}: {times[-1]['wall']:.1f} s, {times[-1]['CPU']:.1f} s of CPU")
                gc.collect()
    return seconds, trained_tokens(sequences)


def figures(seconds, tokens):
    for clock in CLOCKS[:1] if torch.cuda.is_available() else CLOCKS:
        speed = {name: tokens / statistics.median(timing[clock] for timing in times) for name, times in seconds.items()}
        best_packed = max(speed[name] for name in PEERS if name != DEFAULT)
        yield from (Figure(f"{name}: trained tokens per {clock} second", value) for name, value in speed.items())
        yield Figure(f"orch / TRL's default settings ({clock})", speed[OURS] / speed[DEFAULT], 1.3, at_least=True)
        yield Figure(f"orch / TRL's best packed settings ({clock})", speed[OURS] / best_packed, 1.0, at_least=True)


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=24, help="how many of the first rows to train on")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    if args.data is None or not (args.data / "text/gsm8k.jsonl").is_file():
        parser.error("--data must name a folder that holds text/gsm8k.jsonl")
    torch.set_num_threads(args.threads)
    disable_progress_bars()

    with redirect_stdout(sys.stderr):  # The libraries print, and stdout is for the figures.
        seconds, tokens = measure(args)
    report(list(figures(seconds, tokens)), args.json, seconds=seconds, trained_tokens=tokens)


if __name__ == "__main__":
    main()
