"""`gpu_jobs.py FILE toy|gpu JOB...`: the jobs of gpu.py. Each appends lines of JSON to FILE as it learns something."""

import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from gpu import NO_GPU
from gpu_peers import DcpSaves, OurSaves, TunedLoop

from orchestrator.models.builtin import builtin_config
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
)
ROUNDS, RATE = 3, 1e-5


class Jobs:
    def __init__(self, path, toy, names):
        self.path, self.toy = path, toy
        self.hardware = join_ranks(deterministic=names == ["checkup"], needs_group="offload" in names)
        self.on_gpu = self.hardware.capability is not None
        self.name = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        self.seq_len, self.batch_size = (64, 2) if toy else (2048, 8)

    def tell(self, **line):
        print(line, file=sys.stderr)
        with open(self.path, "a") as file:
            file.write(json.dumps(line) + "\n")

    def attempt(self, name, job):
        """A case that fails leaves the GPU to the next."""
        try:
            job()
        except Exception as error:
            traceback.print_exc()
            self.tell(failed=f"{name}: {type(error).__name__}: {error}"[:500])
        gc.collect()
        torch.cuda.empty_cache()

    def seconds(self, work):
        began_at = time.perf_counter()
        work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began_at

    def planned(self, model, method, **train):
        """With what the planner chooses for this GPU, or for an A100 at toy size."""
        config = builtin_config(model)
        config = shrink(Base(config).config().to_dict()) | {"vocab_size": 512} if self.toy else config
        train = (
            {"batch_size": self.batch_size, "zero_stage": 0} | train | ({} if self.on_gpu else {"precision": "fp32"})
        )
        data = {"path": "none", "seq_len": self.seq_len}
        recipe = Recipe.model_validate({"name": "gpu", "method": method, "data": data, "train": train})
        gpu = find_gpu(self.name) or find_gpu("A100")
        if self.on_gpu:
            gpu = replace(gpu, memory_gib=torch.cuda.mem_get_info()[1] / GIB)
        work = replace(workload(recipe, read_architecture(config, model), None), trained_share=0.5)
        batch = random_batch(self.batch_size, self.seq_len, config["vocab_size"], longest=min(600, self.seq_len))
        return Base(config), recipe, find_fits(work, recipe.train, Cluster(gpu, 1)).best(None), batch

    def rig(self, base, recipe, shape):
        with tempfile.TemporaryDirectory() as folder:
            if recipe.training.quantised:  # That reads files, and the GPU draws their weights far sooner.
                base.load(DTYPES[shape.precision], self.hardware.device).save_pretrained(folder)
                base = replace(base, weights=folder)
            if self.on_gpu:
                gc.collect()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            rig = StandaloneTrainer(base, recipe, self.hardware, shape)
        for note in rig.engine.model.notes:
            self.tell(note=note)
        return rig

    def checkup(self):
        checks = check_up(self.hardware)
        for check in checks:
            for note in check.notes:
                self.tell(**{"skipped" if check.skipped else "note": note})
            if check.problem:
                self.tell(failed=f"checkup of {check.name}: {check.problem}")
        self.tell(figure=["checkup: methods that pass", sum(not (each.problem or each.skipped) for each in checks)])

    def plans(self):
        for model, method, train in PLANS:
            name = " ".join([model.partition("/")[2], method, *map(str, {train.get("optimizer")} - {None})])
            if ("qlora" in name or "8bit" in name) and find_spec("bitsandbytes") is None:
                self.tell(skipped=f"{name}: needs bitsandbytes")
            else:
                self.attempt(name, partial(self.against_plan, name, model, method, train))

    def offload(self):
        self.against_plan("Llama-3.2-1B full offloaded", SMALL, "full", {"zero_stage": 2, "offload": True})

    def against_plan(self, name, model, method, train):
        base, recipe, fit, batch = self.planned(model, method, **train)
        if isinstance(fit, Misfit):
            self.tell(skipped=f"{name}: {fit.why}")
            return
        rig = self.rig(base, recipe, fit.execution)
        step_s = min(self.seconds(partial(rig.step, batch, step, RATE)) for step in (1, 2, 3))
        self.tell(figure=[f"{name}: tokens per second", self.batch_size * self.seq_len / step_s])
        self.tell(figure=[f"{name}: error of the planned step time, %", 100 * abs(fit.step.total_s / step_s - 1), 40])
        self.tell(figure=[f"{name}: planned peak, GiB", fit.memory.total_gib])
        if self.on_gpu:
            free, total = torch.cuda.mem_get_info()
            beside_torch = total - free - torch.cuda.memory_reserved()
            held_gib = (torch.cuda.max_memory_allocated() + beside_torch) / GIB
            self.tell(figure=[f"{name}: measured peak, GiB", torch.cuda.max_memory_allocated() / GIB])
            self.tell(
                figure=[f"{name}: held with the runtime, over what the plan allows", held_gib / fit.needed_gib, 1]
            )
        if fit.execution.offload:
            self.tell(figure=[f"{name}: host RAM, over the plan's", peak_rss_gib() / fit.ram_gib, 1])

    def peer(self):
        base, recipe, fit, batch = self.planned(SMALL, "lora", micro_batch_size=2, activation_checkpointing=False)
        ours = self.rig(base, recipe, fit.execution)
        theirs = TunedLoop(base, recipe, ours.batcher, DTYPES[fit.execution.precision])
        self.tell(note=f"The peer attends with {theirs.attention}.")
        sides = {"orch": partial(ours.step, batch, 1, RATE), "the tuned loop": partial(theirs.step, batch)}
        rounds = [{name: self.seconds(step) for name, step in sides.items()} for _ in range(2 + 2 * ROUNDS)][2:]
        step_s = {name: statistics.median(each[name] for each in rounds) for name in sides}
        for name, seconds in step_s.items():
            self.tell(figure=[f"{name}: tokens per second", self.batch_size * self.seq_len / seconds])
        self.tell(figure=["orch over the tuned loop", step_s["the tuned loop"] / step_s["orch"], 1.2, True])

    def saves(self):
        """An adapter of a high rank: 2 GB of state, whose saves end soon enough to repeat them."""
        base, recipe, fit, batch = self.planned(SMALL, "lora", micro_batch_size=2)
        rig = self.rig(base, recipe.changed("lora", rank=4 if self.toy else 256), fit.execution)
        rig.step(batch, 1, RATE)
        with tempfile.TemporaryDirectory() as folder:
            sides = {
                "orch": OurSaves(f"{folder}/orch", rig.engine.pieces()),
                "DCP, cached": DcpSaves(f"{folder}/cached", rig.engine.pieces(), overlapped=False),
                "DCP, overlapped": DcpSaves(f"{folder}/overlapped", rig.engine.pieces(), overlapped=True),
            }
            blocked_s = {name: [] for name in sides}
            for step in range(2, 3 + ROUNDS):
                for name, side in sides.items():
                    saving_s = wall_s(partial(side.save, step))
                    rig.accumulate(batch, step)
                    blocked_s[name].append(saving_s + wall_s(side.before_update))
                    rig.engine.update()
                    side.wait()
        blocked_s = {name: statistics.median(times[1:]) for name, times in blocked_s.items()}  # The first allocates.
        for name, seconds in blocked_s.items():
            self.tell(figure=[f"{name}: training blocked per save, s", seconds])
        self.tell(figure=["blocked per save, over the best DCP", blocked_s.pop("orch") / min(blocked_s.values()), 0.1])


def wall_s(work):
    """Of the training thread. Waiting for the GPU here would count a copy that runs beside training."""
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
    jobs.tell(machine=f"{jobs.name}, torch {torch.__version__}, transformers {transformers.__version__}")
    if not (jobs.on_gpu or jobs.toy):
        jobs.tell(failed=f"{NO_GPU}. --toy runs without one.")
        return
    for name in names:
        jobs.attempt(name, getattr(jobs, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
