"""Trains in every parallel layout on one process group, and saves the results. test_engines.py runs it in torchrun."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from orchestrator.runs.records.layout import attempt_id
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.storage.open import open_store
from tests.trainers.train.builders import TinyTrainer, base_in, forget_deepspeed, recipe_for, uneven_batch
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.state import State
from trainers.session.failures import BadHost, outcome_of
from trainers.train.gpu_check import check_gpus
from trainers.train.hardware import join_ranks
from trainers.train.parallel.engine import OptimizerCounters
from trainers.train.step import evaluate

# Each case is a method and the fields of its execution config.
GRADIENTS = {
    "ddp-1": ("full", {"micro_batch_size": 1}),
    "ddp-8": ("full", {"micro_batch_size": 8}),
    "zero2-2": ("full", {"zero_stage": 2}),
    "zero2-offload-1": ("full", {"zero_stage": 2, "offload": True, "micro_batch_size": 1}),
    "zero3-1": ("full", {"zero_stage": 3, "micro_batch_size": 1, "activation_checkpointing": True}),
    "zero3-8": ("full", {"zero_stage": 3, "micro_batch_size": 8}),
    "zero3-offload-2": ("full", {"zero_stage": 3, "offload": True}),
    "zero3-lora": ("lora", {"zero_stage": 3}),
    "zero3-qlora": ("qlora", {"zero_stage": 3}),
    "ddp-qlora": ("qlora", {}),
}
RESUMES = {
    "ddp": ("full", {}),
    "ddp-lora": ("lora", {"activation_checkpointing": True}),
    "zero2-bf16": ("full", {"zero_stage": 2, "precision": "bf16"}),
    "zero2-offload-fp16": ("lora", {"zero_stage": 2, "offload": True, "precision": "fp16"}),
    "zero3-bf16": ("full", {"zero_stage": 3, "precision": "bf16"}),
    "zero3-offload-fp16": ("full", {"zero_stage": 3, "offload": True, "precision": "fp16"}),
    "zero3-lora-bf16": ("lora", {"zero_stage": 3, "precision": "bf16", "activation_checkpointing": True}),
}


def first_step(trainer):
    """Returns the losses, the gradient norm and the moments after one step.

    AdamW's first moment after one step is a tenth of the clipped gradient.
    """
    loss, norm = trainer.step(uneven_batch(), rate=0.0)
    eval_loss = evaluate(trainer.learner, [uneven_batch(), uneven_batch(1)[:1]], trainer.objective).mean
    return {"loss": loss, "norm": norm, "eval_loss": eval_loss, "moments": trainer.gather("exp_avg/")}


def resume_8_bit_moments(new_trainer, model, folder):
    """Saves 8-bit moments under ZeRO-2, resumes under ZeRO-2, ZeRO-3 and DDP, and returns the later losses of each."""
    store, losses = open_store(str(folder)), {}
    for number, (name, stage) in enumerate({"unbroken": 2, "resumed": 2, "zero3": 3, "ddp": 0}.items(), 1):
        trainer = new_trainer("full", {"zero_stage": stage}, model=model, optimizer="adamw8bit")
        engine, saver = trainer.engine, Checkpointer(store, "adamw8bit", attempt_id(number, "0"), keep=1)
        if name == "unbroken":
            for step in (1, 2):
                trainer.step(uneven_batch()[2:5], step, 1e-3)
            saver.save_durably(2, State(engine.pieces()), 0)
        else:
            saver.restore(lambda saved, e=engine: e.optimizer_state.expect(saved.tensors) or State(e.pieces()))
            engine.after_restore(OptimizerCounters(2))
        losses[name] = [trainer.step(uneven_batch()[2:5], step, 1e-3)[0] for step in (3, 4, 5)]
    return losses


def run_gpu_checks(hardware):
    """Returns the measured link speed, the outcome for a link that is too slow, and a new process group's timeout."""
    candidate = Candidate(offer=Offer(provider="aws"))
    gb_s = check_gpus(hardware, candidate)
    with mock.patch.dict(os.environ, ORCH_MIN_LINK_GB_PER_S="1e6"), pytest.raises(BadHost) as slow:
        check_gpus(hardware, candidate)
    # DeepSpeed creates its process groups in this way.
    waits_s = dist.new_group()._get_backend(hardware.device).options._timeout.total_seconds()
    return {"gb_s": gb_s, "slow": outcome_of(slow.value).model_dump(), "waits_s": waits_s}


def main(model, wider_model, out):
    hardware = join_ranks(deterministic=True, needs_group=True)

    # DeepSpeed asks for fp16 instructions, which few CPUs have. PyTorch computes fp16 without them too.
    get_accelerator().is_fp16_supported = lambda: True

    def new_trainer(method, execution, dropout=0.0, model=model, **train):
        forget_deepspeed()
        return TinyTrainer(
            base_in(model), recipe_for(method, {"dropout": dropout}, max_grad_norm=0.05, **train), hardware, **execution
        )

    def finish(trainer):
        losses = [trainer.step(uneven_batch(step)[2:], step)[0] for step in (3, 4)]
        return {"losses": losses, "counters": tuple(trainer.engine.counters()), "weights": trainer.gather("weights/")}

    results = {name: first_step(new_trainer(*case)) for name, case in GRADIENTS.items()}
    for name, case in RESUMES.items():
        unbroken = new_trainer(*case, dropout=0.1)
        if (counters := unbroken.engine.counters()).loss_scale:  # This scale is so high that the first step overflows.
            unbroken.engine.after_restore(counters._replace(loss_scale=2.0**40))
        unbroken.step(uneven_batch(1)[2:], 1)
        if (counters := unbroken.engine.counters()).loss_scale:
            unbroken.engine.after_restore(counters._replace(loss_scale=counters.loss_scale / 2**30))
        unbroken.step(uneven_batch(2)[2:], 2)
        saved = unbroken.state()
        results[f"{name} unbroken"] = finish(unbroken)
        resumed = new_trainer(*case, dropout=0.1)
        resumed.restore(saved)
        results[f"{name} resumed"] = finish(resumed)
        results[f"{name} gathered"] = {key: value.cpu() for key, value in resumed.engine.whole_weights()}
    results["adamw8bit"] = resume_8_bit_moments(new_trainer, wider_model, out.parent / "store")
    results["gpu_checks"] = run_gpu_checks(hardware)
    compiled = new_trainer("lora", {"zero_stage": 3}, compile=True).engine.model
    results["compiled"] = [
        *compiled.notes,
        *(name for name, module in compiled.named_modules() if module._compiled_call_impl),
    ]
    if hardware.rank == 0:
        torch.save(results, out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
