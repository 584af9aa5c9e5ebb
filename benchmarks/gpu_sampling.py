"""The job `sampling` of gpu.py: steps of GRPO and of distillation with random weights, beside their plans."""

import random
from functools import partial

import torch

from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from orchestrator.planning.performance.fit import find_fits
from orchestrator.planning.performance.memory import GIB
from orchestrator.planning.performance.speed import Cluster
from orchestrator.recipe.schema import Recipe
from trainers.train.modeling.base import Base
from trainers.train.modeling.teacher import load_teacher
from trainers.train.standalone import sampled_batch

SMALL, MIDDLE = "meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-3B"
# Each case is a model, a method, and a teacher for distillation or None for GRPO.
CASES = (("Qwen/Qwen3-4B", "lora", None), (SMALL, "full", None), (SMALL, "lora", MIDDLE), (SMALL, "qlora", None))


def run(jobs):
    for model, method, teacher in CASES:
        name = f"{model.partition('/')[2]} {method} {'distill' if teacher else 'grpo'}"
        jobs.run_guarded(name, partial(compare_with_plan, jobs, name, model, method, teacher))


def compare_with_plan(jobs, name, model, method, teacher):
    config, objective = jobs.config_of(model), "distill" if teacher else "grpo"
    answers, tokens = (8, 8) if jobs.toy else (128, 128)
    own = {"teacher": teacher} if teacher else {"reward": "exact"}
    train = {
        "batch_size": answers // (1 if teacher else 8),
        "zero_stage": 0,
        "precision": None if jobs.on_gpu else "fp32",
    }
    sections = {
        "data": {"path": "none", "seq_len": tokens},
        "train": train,
        objective: own | {"max_new_tokens": tokens},
    }
    recipe = Recipe(name="gpu", method=method, objective=objective, **sections)
    taught = teacher and read_architecture(jobs.config_of(teacher), teacher)
    work = workload(recipe, read_architecture(config, model), None, teacher=taught)
    fit = find_fits(work, recipe.train, Cluster(jobs.gpu, 1)).best(None)
    trainer = jobs.build_trainer(Base(config), recipe, fit.execution)
    if teacher:
        trainer.objective.teacher = load_teacher(
            Base(jobs.config_of(teacher), seed=1), trainer.engine.model, jobs.hardware.device
        )
    batches = []

    def sample():
        batches.append(sampled_batch(trainer.learner, recipe, random.Random(0)))

    sampling_s = min(jobs.seconds(sample) for _ in range(2))
    repeats = all(first.tokens.tolist() == second.tokens.tolist() for first, second in zip(*batches, strict=True))
    training_s = min(jobs.seconds(partial(trainer.step, batches[0], step, 1e-6)) for step in (1, 2))
    jobs.record(figure=[f"{name}: the same answers again", int(repeats), 1, True])
    jobs.record(figure=[f"{name}: samples per second", answers / (sampling_s + training_s)])
    jobs.record(
        figure=[f"{name}: error of the planned sampling time, %", 100 * abs(fit.step.sampling / sampling_s - 1), 40]
    )
    if jobs.on_gpu:
        jobs.record(
            figure=[
                f"{name}: measured peak over the plan's",
                torch.cuda.max_memory_allocated() / GIB / fit.memory.total_gib,
                1.1,
            ]
        )
