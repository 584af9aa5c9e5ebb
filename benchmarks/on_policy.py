"""Compares the speed of `objective: grpo` and `distill` with TRL's trainers, and their memory with the plan.

speed:  Both sides get the same model, LoRA settings, prompts from gsm8k.jsonl, batch, answer length, precision and
        threads. orch saves a checkpoint after every step, and TRL saves none. GRPO's reward differs between any two
        answers, so orch can leave none out of its backward pass. Each measurement is a process of its own, the sides
        take turns, and medians are compared.
memory: The plan's peak beside that of the trainer's live tensors, on shallow models with random weights.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

import torch
from harness import Figure, argument_parser, report, say

from orchestrator.models.builtin import builtin_config
from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from orchestrator.planning.performance.memory import gpu_memory
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.session.session import Session
from trainers.train.loop import train
from trainers.train.modeling.base import Base

OURS = "orch"
PEERS = {"TRL default": {}, "TRL tuned": {"gradient_checkpointing": False}}
SAMPLES, ANSWERS_PER_STEP = {"grpo": 8, "distill": 1}, {"grpo": 16, "distill": 8}
REWARD = "from zlib import crc32\n\n\ndef score(answer, **row):\n    return crc32(answer.encode()) / 2**32\n"
SMALL, LARGER = "HuggingFaceTB/SmolLM2-360M", "Qwen/Qwen3-0.6B"
# Each case is a model, an objective, a method, the tokens of a prompt and of an answer, and the micro-batch size.
MEMORY_CASES = (
    (SMALL, "grpo", "lora", 32, 96, 2),
    (SMALL, "grpo", "full", 192, 16, 2),
    (LARGER, "grpo", "lora", 48, 16, 4),
    (SMALL, "distill", "lora", 128, 32, 2),
    (SMALL, "distill", "full", 16, 64, 1),
)


def write_recipe(folder, args):
    with (args.data / "text/gsm8k.jsonl").open() as file:
        questions = (json.loads(line)["question"] for line in file)
        prompts = args.steps * ANSWERS_PER_STEP[args.objective] // SAMPLES[args.objective]
        rows = [{"prompt": text} for text in islice((text for text in questions if len(text) < 130), prompts)]
    (folder / "prompts.json").write_text(json.dumps(rows))
    (folder / "rewards.py").write_text(REWARD)
    own = {"grpo": {"reward": "rewards.py:score"}, "distill": {"teacher": args.teacher}}[args.objective]
    recipe = {
        "model": args.model,
        "objective": args.objective,
        args.objective: own | {"max_new_tokens": args.new_tokens},
        "data": {"path": "prompts.json"},
        "train": {"steps": args.steps, "batch_size": len(rows) // args.steps},
        "checkpoint": {"every_steps": 1},
    }
    (folder / "speed.yaml").write_text(json.dumps(recipe))
    return load_recipe(folder / "speed.yaml"), rows


def train_with_trl(recipe, rows, settings, folder, stopwatch):
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM

    on_cpu, functions = not torch.cuda.is_available(), {}
    dtype, lora = torch.float32 if on_cpu else torch.bfloat16, recipe.lora
    shared = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "bf16": not on_cpu, "use_cpu": on_cpu}
    shared |= {"max_steps": recipe.train.steps, "max_completion_length": recipe.new_tokens, "logging_steps": 1}
    shared |= {
        "learning_rate": recipe.train.learning_rate,
        "per_device_train_batch_size": recipe.batch_size * recipe.samples,
    }
    exec(REWARD, functions)
    if recipe.teacher:
        kind, config = trl.DistillationTrainer, trl.DistillationConfig(str(folder), **shared, **settings)
        judge = AutoModelForCausalLM.from_pretrained(recipe.distill.teacher, dtype=dtype)
    else:
        kind, config = (
            trl.GRPOTrainer,
            trl.GRPOConfig(str(folder), num_generations=recipe.samples, **shared, **settings),
        )

        def judge(completions, **_):
            return [functions["score"](messages[-1]["content"]) for messages in completions]

    kind(
        AutoModelForCausalLM.from_pretrained(recipe.model, dtype=dtype),
        judge,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"),
        callbacks=[stopwatch],
    ).train()


def samples_per_second(args):
    from training import Stopwatch, create_assignment

    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        os.environ["ORCH_CACHE"] = scratch
        recipe, rows = write_recipe(Path(scratch), args)
        assignment, stopwatch = create_assignment(recipe, Path(scratch)), Stopwatch()
        if args.side == OURS:
            with Session(assignment, stopwatch) as session:
                train(session)
        else:
            train_with_trl(assignment.spec.recipe, rows, PEERS[args.side], Path(scratch, "trl"), stopwatch)
    return args.steps * ANSWERS_PER_STEP[args.objective] / stopwatch.seconds()["wall"]


def speed_figures(args):
    for objective in SAMPLES:
        samples = {side: [] for side in (OURS, *PEERS)}
        for side in [*samples] * args.rounds:
            command = [sys.executable, *sys.argv, "--objective", objective, "--side", side]
            samples[side].append(float(subprocess.check_output(command)))
            say(f"{objective}, {side}: {samples[side][-1]:.3f}")
        medians = {side: statistics.median(values) for side, values in samples.items()}
        yield from (Figure(f"{objective}, {side}: samples per second", value) for side, value in medians.items())
        yield from (Figure(f"{objective}: speed / {peer}", medians[OURS] / medians[peer], 0.95, True) for peer in PEERS)


def memory_figures():
    from planner_memory import measure

    for model, objective, method, prompt_len, new_tokens, size in MEMORY_CASES:
        config, teacher = (builtin_config(model) | {"num_hidden_layers": layers} for layers in (4, 6))
        own = {"teacher": model} if objective == "distill" else {"reward": "exact"}
        settings = {"data": {"path": "none", "seq_len": prompt_len}, objective: own | {"max_new_tokens": new_tokens}}
        train_settings = {"batch_size": 8 * size // SAMPLES[objective], "fused_kernels": False}
        recipe = Recipe(name="memory", method=method, objective=objective, train=train_settings, **settings)
        execution = ExecutionConfig(precision="fp32", micro_batch_size=size, activation_checkpointing=True)
        teacher_model = read_architecture(teacher, model) if recipe.teacher else None
        work = workload(recipe, read_architecture(config, model), None, teacher=teacher_model)
        measured_gib = measure(Base(config), recipe, execution, teacher=recipe.teacher and Base(teacher)).step
        name = f"{model.partition('/')[2]} {objective} {method}, {prompt_len} + {new_tokens} tokens"
        yield Figure(
            f"{name}: planned over measured peak",
            gpu_memory(work, execution, 1)[0].total_gib / measured_gib,
            0.98,
            True,
        )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=["speed", "memory"], default=["speed", "memory"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--objective", choices=SAMPLES, help="with --side")
    parser.add_argument("--side", choices=[OURS, *PEERS], help="measure only this one, in this process")
    args = parser.parse_args()
    if "speed" in args.only and (args.data is None or not (args.data / "text/gsm8k.jsonl").is_file()):
        parser.error("--data must name a folder that holds text/gsm8k.jsonl")
    if args.side:
        print(samples_per_second(args))
        return
    figures = list(memory_figures()) if "memory" in args.only else []
    report([*figures, *(speed_figures(args) if "speed" in args.only else ())], args.json)


if __name__ == "__main__":
    main()
