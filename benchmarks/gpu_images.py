"""The job `images` of gpu.py: tiny models against transformers, and towers of full width beside their plans."""

import tempfile
from functools import partial
from pathlib import Path

import images
import torch

from orchestrator.planning.performance.fit import find_fits
from orchestrator.planning.performance.memory import GIB
from orchestrator.planning.performance.speed import Cluster
from tests.trainers.train.images.setting import ImageSetting, distance
from tests.vision import FIRST_CLASS, write_vision_model


def run(jobs):
    for kind in ["qwen3_vl"] if jobs.toy else FIRST_CLASS:
        jobs.run_guarded(f"{kind} on images", partial(compare_with_transformers, jobs, kind))
    for kind in ["idefics3"] if jobs.toy else images.TOWERS:
        jobs.run_guarded(f"the tower of {kind}", partial(compare_with_plan, jobs, kind))


def compare_with_transformers(jobs, kind):
    with tempfile.TemporaryDirectory() as folder:
        setting = ImageSetting(kind, Path(folder))
        exact, rounded = (setting.own_loss_and_gradients(dtype)[1] for dtype in (torch.float32, torch.bfloat16))
        trainers = (setting.trainer("full", jobs.hardware, is_frozen=False, precision="bf16") for _ in range(2))
        (loss, gradients), (loss_again, _) = (trainer.loss_and_gradients(setting.batch) for trainer in trainers)
    excess = float(distance(gradients, exact, gradients) / distance(rounded, exact, gradients))
    jobs.record(figure=[f"{kind} full: gradients' error on images, over that of transformers in bf16", excess, 2])
    jobs.record(figure=[f"{kind} full: the same loss on images again", int(loss == loss_again), 1, True])


def compare_with_plan(jobs, kind):
    with tempfile.TemporaryDirectory() as folder:
        images.write_rows(Path(folder), 2, (768, 576))
        model = (write_vision_model if jobs.toy else images.write_model)(kind, Path(folder, "model"))
        for is_frozen in (True, False):
            name = f"{kind} lora with a {'frozen' if is_frozen else 'learning'} tower"
            job, base, open_data = images.plan_case(model, "lora", is_frozen)
            fit, data = find_fits(job.work, job.recipe.train, Cluster(jobs.gpu, 1)).best(None), open_data()
            trainer = jobs.build_trainer(base, job.recipe, fit.execution, data.image)
            step_s = min(jobs.seconds(partial(trainer.step, data.batch(1, 2, 0), step, 1e-6)) for step in (1, 2, 3))
            error = 100 * abs(fit.step.total_s / step_s - 1)
            jobs.record(figure=[f"{name}: error of the planned step time, %", error, 40])
            if jobs.on_gpu:
                share = torch.cuda.max_memory_allocated() / GIB / fit.memory.total_gib
                jobs.record(figure=[f"{name}: measured peak over the plan's", share, 1.1])
            del trainer
