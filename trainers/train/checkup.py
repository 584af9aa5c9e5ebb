"""Tries each method on this machine's fast kernels, for `make gpu` and `orch doctor --rent`.

A few steps must match the same steps in fp32 on the CPU, and must end with the same bits after a restore.
"""

import math
from dataclasses import replace
from importlib.util import find_spec

import torch

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.checkup import Check
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.train.hardware import Hardware, resolve_execution
from trainers.train.modeling.base import CPU, Base
from trainers.train.standalone import StandaloneTrainer, random_batch

_CASES = (("lora", "adamw"), ("qlora", "adamw"), ("full", "adamw"), ("pretrain", "adamw"), ("full", "adamw8bit"))
_VOCABULARY, _SEQ_LEN, _RATE, _TOLERANCE = 256, 64, 1e-3, 0.05
_SETTINGS = {
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def check_up(hardware: Hardware) -> list[Check]:
    """Returns one check for each method. On a GPU, deterministic kernels must be on. The other ranks take no part."""
    checks = []
    with Base(_SETTINGS).on_disk(torch.float32) as base:
        for method, optimizer in _CASES:
            check = Check(name=method if optimizer == "adamw" else optimizer)
            if check.name in ("qlora", "adamw8bit") and find_spec("bitsandbytes") is None:
                checks.append(check.replace(skipped=True, notes=(f"Skipped {check.name}, which needs bitsandbytes.",)))
                continue
            data, train = {"path": "none", "seq_len": _SEQ_LEN}, {"optimizer": optimizer, "batch_size": 2}
            settings = {"name": "checkup", "method": method, "data": data, "train": train, "lora": {"dropout": 0}}
            try:
                checks.append(_run(check, base, Recipe.model_validate(settings), replace(hardware, rank=0, ranks=1)))
            except Exception as error:  # The other methods may still work, and that is worth knowing.
                checks.append(check.replace(problem=f"{type(error).__name__}: {error}"[:200]))
    return checks


def _run(check: Check, base: Base, recipe: Recipe, hardware: Hardware) -> Check:
    execution = resolve_execution(ExecutionConfig(micro_batch_size=1, activation_checkpointing=True), recipe, hardware)
    plain = StandaloneTrainer(base, recipe, Hardware(CPU), ExecutionConfig(micro_batch_size=2, precision="fp32"))
    fast, resumed = (StandaloneTrainer(base, recipe, hardware, execution) for _ in range(2))
    fast.restore(plain.state())
    check = check.replace(notes=tuple(fast.engine.model.notes))
    for step in (1, 2, 3):
        batch = random_batch(2, _SEQ_LEN, _VOCABULARY, step, longest=40)
        if step == 3:
            resumed.restore(fast.state())
            resumed.step(batch, step, _RATE)
        actual, expected = fast.step(batch, step, _RATE), plain.step(batch, step, _RATE)
        if not all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in zip(actual, expected, strict=True)):
            return check.replace(
                problem=f"Step {step} has the loss and gradient norm {actual}, and {expected} on the CPU."
            )
    unbroken_tensors, resumed_tensors = fast.state()[0], resumed.state()[0]
    differing = next(
        (name for name in unbroken_tensors if not unbroken_tensors[name].equal(resumed_tensors[name])), None
    )
    return check.replace(problem=f"After a restore, {differing} has other bits." if differing else "")
