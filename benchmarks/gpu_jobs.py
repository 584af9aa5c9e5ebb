"""Runs the jobs of gpu.py, each of which appends its results to FILE as lines of JSON as soon as it has them.

Usage: gpu_jobs.py FILE toy|gpu JOB...
"""

import gc
import json
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import experts
import generate
import gpu_sampling
import numpy as np
import psutil
import torch
import transformers
from gpu import NO_GPU
from gpu_peers import DcpSaves, OurSaves, TunedLoop
from planner_cases import GPT_OSS, LLAMA_8B, QWEN_MIXTURE
from planner_reach import longest_sequence

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.evaluation.generation import Sampling
from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import without_quantisation
from orchestrator.models.shrink import shrink
from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from orchestrator.planning.performance.fit import Misfit, find_fits
from orchestrator.planning.performance.memory import GIB
from orchestrator.planning.performance.speed import Cluster
from orchestrator.recipe.schema import Recipe
from orchestrator.system.gpus import find_gpu
from trainers.train.checkup import check_up
from trainers.train.hardware import DTYPES, join_ranks
from trainers.train.modeling.base import Base
from trainers.train.standalone import StandaloneTrainer, random_batch

SMALL, MIDDLE, LARGE = "meta-llama/Llama-3.2-1B", "Qwen/Qwen3-4B", "Qwen/Qwen3-8B"
PLANS = (
    (SMALL, "lora", {}),
    (LARGE, "lora", {}),
    (SMALL, "full", {}),
    (SMALL, "qlora", {}),
    (MIDDLE, "full", {"optimizer": "adamw8bit"}),
    (SMALL, "pretrain", {"activation_checkpointing": True}),
    (MIDDLE, "qlora", {}),
    # The planner's constants were fitted without these models.
    ("meta-llama/Llama-3.2-3B", "lora", {}),
    ("Qwen/Qwen2.5-1.5B", "full", {}),
    ("HuggingFaceTB/SmolLM2-360M", "lora", {}),
)
# Each technique is a name, a model and `train` settings, and is compared with the first one of its model.
_PLAIN = {"activation_checkpointing": True, "tiled_mlp": False, "activation_offload": False, "context_parallel": 1}
TECHNIQUES = (
    ("recomputed", SMALL, {}),
    ("tiled", SMALL, {"tiled_mlp": True}),
    ("offloaded", SMALL, {"activation_offload": True}),
    ("fp8", SMALL, {"precision": "fp8"}),
    ("sinks on SDPA", GPT_OSS, {"attention": "sdpa"}),
    ("sinks on FlashAttention", GPT_OSS, {}),
)
LONG_TOKENS, MIXTURE_LAYERS = 32768, 4
ROUNDS, LEARNING_RATE = 3, 1e-5


class Jobs:
    """Has a method for each job that gpu.py can name, and the helpers that those methods share."""

    def __init__(self, path, toy, names):
        self.path, self.toy = path, toy
        self.hardware = join_ranks(deterministic=names == ["checkup"], needs_group="offload" in names)
        self.on_gpu = self.hardware.capability is not None
        self.name = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        self.seq_len, self.batch_size = (64, 2) if toy else (2048, 8)

    def record(self, **line):
        if self.hardware.rank:
            return
        print(line, file=sys.stderr)
        with open(self.path, "a") as file:
            file.write(json.dumps(line) + "\n")

    def run_guarded(self, name, job):
        """Runs a job, records its failure instead of raising it, and frees the GPU's memory for the next job."""
        try:
            job()
        except Exception as error:
            traceback.print_exc()
            self.record(failed=f"{name}: {type(error).__name__}: {error}"[:500])
        gc.collect()
        torch.cuda.empty_cache()

    def seconds(self, work):
        """Returns how long `work` takes, including the GPU work that it queued."""
        began_at = time.perf_counter()
        work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began_at

    @property
    def gpu(self):
        """This machine's GPU as the planner knows it. An unknown one counts as an A100."""
        gpu = find_gpu(self.name) or find_gpu("A100")
        return replace(gpu, memory_gib=torch.cuda.mem_get_info()[1] / GIB) if self.on_gpu else gpu

    def config_of(self, model):
        config = without_quantisation(builtin_config(model))
        config |= {"num_hidden_layers": MIXTURE_LAYERS} if model in (GPT_OSS, QWEN_MIXTURE) else {}
        return shrink(Base(config).config().to_dict()) | {"vocab_size": 512} if self.toy else config

    def plan_case(self, model, method, seq_len=None, whole=False, **train):
        """Returns a base model, a recipe, the planner's fit and a random batch. `whole` gives full-length examples."""
        config, seq_len = self.config_of(model), seq_len if seq_len and not self.toy else self.seq_len
        train = (
            {"batch_size": self.batch_size, "zero_stage": 0} | train | ({} if self.on_gpu else {"precision": "fp32"})
        )
        data = {"path": "none", "seq_len": seq_len}
        recipe = Recipe.model_validate({"name": "gpu", "method": method, "data": data, "train": train})
        work = replace(workload(recipe, read_architecture(config, model), None), trained_share=0.5)
        batch = random_batch(recipe.batch_size, seq_len, config["vocab_size"], longest=min(600, seq_len))
        if whole:
            batch = [PackedSequence(sequence.tokens, sequence.trained, np.arange(seq_len)) for sequence in batch]
        fits = find_fits(work, recipe.train, Cluster(self.gpu, self.hardware.ranks))
        return Base(config), recipe, fits.best(None), batch

    def build_trainer(self, base, recipe, execution, read_image=None):
        with tempfile.TemporaryDirectory() as folder:
            # Quantisation reads its weights from files. The GPU generates random ones far faster than the CPU.
            if recipe.training.quantised:
                base.load(DTYPES[execution.precision], self.hardware.device).save_pretrained(folder)
                base = replace(base, weights=folder)
            if self.on_gpu:
                gc.collect()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            trainer = StandaloneTrainer(base, recipe, self.hardware, execution, read_image)
        for note in trainer.engine.model.notes:
            self.record(note=note)
        return trainer

    def checkup(self):
        checks = check_up(self.hardware)
        for check in checks:
            for note in check.notes:
                self.record(**{"skipped" if check.skipped else "note": note})
            if check.problem:
                self.record(failed=f"checkup of {check.name}: {check.problem}")
        self.record(
            figure=["checkup: methods that pass", sum(not (check.problem or check.skipped) for check in checks)]
        )

    def plans(self):
        for model, method, train in PLANS:
            name = " ".join([model.partition("/")[2], method, *map(str, {train.get("optimizer")} - {None})])
            if ("qlora" in name or "8bit" in name) and find_spec("bitsandbytes") is None:
                self.record(skipped=f"{name}: needs bitsandbytes")
            else:
                self.run_guarded(name, partial(self.compare_with_plan, name, model, method, train))

    def offload(self):
        self.compare_with_plan("Llama-3.2-1B full offloaded", SMALL, "full", {"zero_stage": 2, "offload": True})

    def longest(self):
        """Trains on short examples, which leaves the memory as it is and saves ten minutes of attention."""
        tokens = longest_sequence(LLAMA_8B, "qlora", self.gpu, 1, psutil.virtual_memory().available / GIB)
        name, settings = "Llama-3.1-8B qlora at its longest", {"seq_len": tokens, "batch_size": 1}
        if self.compare_with_plan(name, LLAMA_8B, "qlora", settings, steps=1):
            self.record(figure=[f"{name}: tokens in a sequence", self.seq_len if self.toy else tokens, 350_000, True])

    def techniques(self):
        first_step_s = {}

        def measure(name, model, train):
            settings = {"seq_len": LONG_TOKENS, "whole": True, "batch_size": 1} | _PLAIN | train
            step_s = self.compare_with_plan(name := f"{model.partition('/')[2]} {name}", model, "lora", settings, 2)
            self.record(figure=[f"{name}: speed over the first", first_step_s.setdefault(model, step_s) / step_s])

        for name, model, train in TECHNIQUES:
            if name == "fp8" and not (self.gpu.fp8 and find_spec("torchao")):
                self.record(skipped="fp8: needs torchao, and an H100 or later")
            else:
                self.run_guarded(name, partial(measure, name, model, train))
        for figure in experts.figures("experts", self.config_of(QWEN_MIXTURE), self.hardware, 2 * self.seq_len):
            self.record(figure=[figure.name, figure.value, figure.target, figure.at_least])

    def context(self):
        settings = {"seq_len": LONG_TOKENS, "whole": True, "batch_size": 2} | _PLAIN
        apart_s, shared_s = (
            self.compare_with_plan(f"{size} of 2 GPUs a sequence", SMALL, "lora", settings | {"context_parallel": size})
            for size in (1, 2)
        )
        self.record(figure=["2 GPUs a sequence: speed over one each", apart_s / shared_s])

    def compare_with_plan(self, name, model, method, train, steps=3):
        """Records a case's speed and memory beside the plan's, and returns the seconds of a step."""
        base, recipe, fit, batch = self.plan_case(model, method, **train)
        if isinstance(fit, Misfit):
            self.record(skipped=f"{name}: {fit.why}")
            return None
        trainer = self.build_trainer(base, recipe, fit.execution)
        step_s = min(self.seconds(partial(trainer.step, batch, step, LEARNING_RATE)) for step in range(1, steps + 1))
        self.record(figure=[f"{name}: tokens per second", recipe.batch_size * recipe.data.seq_len / step_s])
        if train.get("whole") or "seq_len" not in train:  # The plan's attention is over whole sequences.
            error = 100 * abs(fit.step.total_s / step_s - 1)
            self.record(figure=[f"{name}: error of the planned step time, %", error, 40])
        self.record(figure=[f"{name}: planned peak, GiB", fit.memory.total_gib])
        if self.on_gpu:
            free, total = torch.cuda.mem_get_info()
            outside_torch_bytes = total - free - torch.cuda.memory_reserved()
            held_gib = (torch.cuda.max_memory_allocated() + outside_torch_bytes) / GIB
            self.record(figure=[f"{name}: measured peak, GiB", torch.cuda.max_memory_allocated() / GIB])
            self.record(
                figure=[f"{name}: held with the runtime, over what the plan allows", held_gib / fit.needed_gib, 1]
            )
        if fit.offloads:
            self.record(figure=[f"{name}: host RAM, over the plan's", peak_rss_gib() / fit.ram_gib, 1])
        if fit.execution.offload and self.on_gpu:  # Before torch 2.13, pinned buffers are rounded up to powers of two.
            self.record(figure=[f"{name}: planned host RAM, GiB", fit.ram_gib])
            self.record(figure=[f"{name}: pinned, GiB", torch.cuda.host_memory_stats()["allocated_bytes.peak"] / GIB])
        return step_s

    def sampling(self):
        gpu_sampling.run(self)

    def images(self):
        import gpu_images  # It needs packages that the other jobs do not.

        gpu_images.run(self)

    def peer(self):
        for size in (2, self.batch_size)[self.toy :]:
            self.compare_with_peer(size)

    def compare_with_peer(self, size):
        """Times both sides with `size` sequences in a pass. With few, both mostly wait for the host."""
        base, recipe, fit, batch = self.plan_case(SMALL, "lora", micro_batch_size=size, activation_checkpointing=False)
        trainer = self.build_trainer(base, recipe, fit.execution)
        tuned_loop = TunedLoop(base, recipe, trainer.batcher, DTYPES[fit.execution.precision])
        self.record(note=f"The peer attends with {tuned_loop.attention}.")
        sides = {
            "orch": partial(trainer.step, batch, 1, LEARNING_RATE),
            "the tuned loop": partial(tuned_loop.step, batch),
        }
        rounds = [{name: self.seconds(step) for name, step in sides.items()} for _ in range(2 + 2 * ROUNDS)][2:]
        step_s = {name: statistics.median(timings[name] for timings in rounds) for name in sides}
        for name, seconds in step_s.items():
            self.record(figure=[f"{name}, {size} a pass: tokens per second", self.batch_size * self.seq_len / seconds])
        self.record(
            figure=[f"orch over the tuned loop, {size} a pass", step_s["the tuned loop"] / step_s["orch"], 1.2, True]
        )

    def answers(self):
        """Times generation with random weights, which never stop, on prompts of mixed length."""
        base, _, fit, _ = self.plan_case(SMALL, "lora")
        model = base.load(DTYPES[fit.execution.precision], self.hardware.device).eval()
        draw, (rows, longest, new_tokens) = random.Random(0), (8, 20, 4) if self.toy else (512, 512, 64)
        prompts = [draw.choices(range(2, 500), k=draw.randint(2, longest)) for _ in range(rows)]
        sampling = Sampling(max_new_tokens=new_tokens, stops=(1,))
        for figure in generate.compare(model, prompts, sampling, (rows // 8, rows // 2), target=None)[:4]:
            self.record(figure=[figure.name, figure.value])

    def saves(self):
        """Times saves of a high-rank adapter. Its 2 GB of state are saved quickly enough to repeat the saves."""
        base, recipe, fit, batch = self.plan_case(SMALL, "lora", micro_batch_size=2)
        trainer = self.build_trainer(base, recipe.changed("lora", rank=4 if self.toy else 256), fit.execution)
        trainer.step(batch, 1, LEARNING_RATE)
        with tempfile.TemporaryDirectory() as folder:
            sides = {
                "orch": OurSaves(f"{folder}/orch", trainer.engine.pieces()),
                "DCP, cached": DcpSaves(f"{folder}/cached", trainer.engine.pieces(), overlapped=False),
                "DCP, overlapped": DcpSaves(f"{folder}/overlapped", trainer.engine.pieces(), overlapped=True),
            }
            blocked_s = {name: [] for name in sides}
            for step in range(2, 3 + ROUNDS):
                for name, side in sides.items():
                    saving_s = thread_blocked_s(partial(side.save, step))
                    trainer.accumulate(batch, step)
                    blocked_s[name].append(saving_s + thread_blocked_s(side.before_update))
                    trainer.engine.update()
                    side.wait()
        # The first save is left out, since it allocates the buffers.
        blocked_s = {name: statistics.median(times[1:]) for name, times in blocked_s.items()}
        for name, seconds in blocked_s.items():
            self.record(figure=[f"{name}: training blocked per save, s", seconds])
        self.record(
            figure=["blocked per save, over the best DCP", blocked_s.pop("orch") / min(blocked_s.values()), 0.1]
        )


def thread_blocked_s(work):
    """Returns how long `work` blocks this thread. Waiting for the GPU would count a copy that runs beside training."""
    began_at = time.perf_counter()
    work()
    return time.perf_counter() - began_at


def peak_rss_gib():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(path, size, *names):
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    jobs = Jobs(path, size == "toy", list(names))
    jobs.record(machine=f"{jobs.name}, torch {torch.__version__}, transformers {transformers.__version__}")
    if not (jobs.on_gpu or jobs.toy):
        jobs.record(failed=f"{NO_GPU}. --toy runs without one.")
        return
    for name in names:
        jobs.run_guarded(name, getattr(jobs, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
