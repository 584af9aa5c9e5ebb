"""Trains one step of each case on one process group. test_sharded_families.py runs it in torchrun."""

import math
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from orchestrator.runs.records.training_inputs import ModelSetup
from tests.trainers.train.builders import CPU, TinyTrainer, base_in, forget_deepspeed, recipe_for, sequence
from trainers.train.hardware import join_ranks
from trainers.train.modeling import by_layer
from trainers.train.modeling.parts import whole_shape
from trainers.train.parallel import zero
from trainers.train.parallel.zero import deepspeed_settings

NEW_TOKEN_ROWS = {
    "setup": ModelSetup(vocabulary=260, rows=(5,), fresh_rows=(5,)),
    "row_sources": {5: [1], 258: [7, 8], 259: []},
}
# Each case is a model, a method, a ZeRO stage, the `lora` settings and the changes to the base.
CASES = {
    "towers and linear attention": ("qwen3_5_moe", "full", 3, {}, {}),
    "shared keys and embeddings for each layer": ("gemma4", "full", 3, {}, {}),
    "towers under ZeRO-2": ("gemma4", "full", 2, {}, {}),
    "sparse experts": ("llama4", "lora", 3, {"experts": True}, {}),
    "MXFP4 and sinks": ("mxfp4", "full", 3, {}, {}),
    "4-bit experts": ("mxfp4", "qlora", 0, {"experts": True}, {"setup": ModelSetup(quantises_experts=True)}),
    "MXFP4 into sharded nf4": ("mxfp4", "qlora", 3, {}, {}),
    "tied rows": ("gemma3", "lora", 3, {}, NEW_TOKEN_ROWS),
    "untied rows": ("llama", "lora", 3, {}, NEW_TOKEN_ROWS),
    "growth": ("llama", "full", 3, {}, NEW_TOKEN_ROWS),
    "GPT-2's transposed layers into sharded nf4": ("gpt2", "qlora", 3, {}, {}),
    "DoRA": ("llama", "lora", 3, {"use_dora": True}, {}),
}
LOADS = (("llama", "qlora"), ("mxfp4", "lora"), ("qwen3_5_moe", "full"))
SELF_INITIALISING = ("gemma3", "gpt2")  # Some modules of these families initialise their children's weights.


def first_step(folder, name, hardware=CPU):
    model, method, stage, lora, changes = CASES[name]
    base = replace(base_in(folder / model), **changes)
    trainer = TinyTrainer(
        base, recipe_for(method, lora), hardware, zero_stage=stage * (hardware.ranks > 1), activation_checkpointing=True
    )
    batch = [sequence((3, 9), (2, 30), seed=1), sequence((5, 15), seed=2)]
    batch[0].tokens[[4, 6, 20]] = (258, 5, 259) if "row_sources" in changes else 5
    for _ in range(2 if name == "sparse experts" else 0):  # ZeRO-3 prefetches only once it has recorded a pass.
        trainer.step(batch, rate=0.0)
    return trainer.step(batch, rate=0.0)


def settings_with_low_thresholds(*arguments):
    """Returns DeepSpeed's settings with low thresholds, without which these small weights would stay gathered."""
    settings = deepspeed_settings(*arguments)
    limits = ("param_persistence_threshold", "max_reuse_distance")
    settings["zero_optimization"] |= {f"stage3_{name}": 1000 for name in limits}
    return settings


def weight_deviations(folder, model, hardware=CPU):
    """Returns the standard deviation of each matrix of a model that is built without its weight files.

    Pretraining and a resumed `full` run build their models in this way.
    """
    base = replace(base_in(folder / model), weights=None)
    trainer = TinyTrainer(base, recipe_for("full"), hardware, zero_stage=3 * (hardware.ranks > 1))
    return {name: float(weight.std()) for name, weight in trainer.engine.whole_weights() if weight.numel() > 1000}


def whole_weights_held(folder, model, method, hardware):
    """Returns the most of the layers that was whole while loading, and the 4-bit weights kept and used by a pass."""
    shares, shard = [], by_layer._shard_loaded_weights

    def note_whole_weights(lm):
        layers = [weight for name, weight in lm.named_parameters() if ".layers." in name]
        whole = sum(weight.numel() for weight in layers if not weight.is_meta)
        shares.append(whole / sum(math.prod(whole_shape(weight)) for weight in layers))
        shard(lm)

    with mock.patch.object(by_layer, "_shard_loaded_weights", note_whole_weights):
        trainer = TinyTrainer(base_in(folder / model), recipe_for(method), hardware, zero_stage=3)
    gathered = []
    for module in trainer.engine.model.modules():
        if type(module).__name__ == "Linear4bit" and hasattr(module, "quant_state") and "weight" in module._parameters:
            module.register_forward_pre_hook(lambda m, _: gathered.append(weakref.ref(m.weight.untyped_storage())))
    loss = trainer.engine.forward(trainer.batcher.split([sequence((3, 9))] * 2)[0])
    alive = sum(storage() is not None for storage in gathered)
    trainer.engine._engine.backward(loss)
    return max(shares), alive, len(gathered)


def main(folder):
    hardware, results = join_ranks(deterministic=True, needs_group=True), {}
    zero.deepspeed_settings = settings_with_low_thresholds
    for name in (*CASES, *SELF_INITIALISING):
        forget_deepspeed()
        print(name, file=sys.stderr)
        results[name] = (first_step if name in CASES else weight_deviations)(folder, name, hardware)
    for model, method in LOADS:
        forget_deepspeed()
        results[model, method] = whole_weights_held(folder, model, method, hardware)
    if hardware.rank == 0:
        torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
