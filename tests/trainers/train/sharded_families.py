"""Run under torchrun by test_sharded_families.py: one step of each case, on one process group."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from orchestrator.runs.records.training_inputs import ModelSetup
from tests.trainers.train.parts import CPU, Rig, base_in, recipe_for, sequence
from trainers.train.hardware import join_ranks
from trainers.train.parallel import zero
from trainers.train.parallel.zero import deepspeed_settings

ROWS = {"setup": ModelSetup(vocabulary=260, rows=(5,), fresh_rows=(5,)), "row_sources": {5: [1], 258: [7, 8], 259: []}}
# name: (model, method, ZeRO stage, lora, changes to the base)
CASES = {
    "towers and linear attention": ("qwen3_5_moe", "full", 3, {}, {}),
    "shared keys and embeddings for each layer": ("gemma4", "full", 3, {}, {}),
    "towers under ZeRO-2": ("gemma4", "full", 2, {}, {}),
    "sparse experts": ("llama4", "lora", 3, {"experts": True}, {}),
    "MXFP4 and sinks": ("mxfp4", "full", 3, {}, {}),
    "4-bit experts": ("mxfp4", "qlora", 0, {"experts": True}, {"setup": ModelSetup(quantises_experts=True)}),
    "MXFP4 into sharded nf4": ("mxfp4", "qlora", 3, {}, {}),
    "tied rows": ("gemma3", "lora", 3, {}, ROWS),
    "untied rows": ("llama", "lora", 3, {}, ROWS),
    "growth": ("llama", "full", 3, {}, ROWS),
    "DoRA": ("llama", "lora", 3, {"use_dora": True}, {}),
}
DRAWN = ("gemma3", "gpt2")  # Some of their modules draw their children's weights.


def first_step(folder, name, hardware=CPU):
    model, method, stage, lora, changes = CASES[name]
    base = replace(base_in(folder / model), **changes)
    rig = Rig(
        base, recipe_for(method, lora), hardware, zero_stage=stage * (hardware.ranks > 1), activation_checkpointing=True
    )
    batch = [sequence((3, 9), (2, 30), seed=1), sequence((5, 15), seed=2)]
    batch[0].tokens[[4, 6, 20]] = (258, 5, 259) if "row_sources" in changes else 5
    for _ in range(2 if name == "sparse experts" else 0):  # ZeRO-3 prefetches only once it has recorded a pass.
        rig.step(batch, rate=0.0)
    return rig.step(batch, rate=0.0)


def like_a_large_model(*arguments):
    """DeepSpeed would keep all of these small weights gathered."""
    settings = deepspeed_settings(*arguments)
    limits = ("param_persistence_threshold", "max_reuse_distance")
    settings["zero_optimization"] |= {f"stage3_{name}": 1000 for name in limits}
    return settings


def spreads(folder, model, hardware=CPU):
    """Of the matrices of a model that is built without its files, as for pretraining and for a resumed `full` run."""
    base = replace(base_in(folder / model), weights=None)
    rig = Rig(base, recipe_for("full"), hardware, zero_stage=3 * (hardware.ranks > 1))
    return {name: float(weight.std()) for name, weight in rig.engine.whole_weights() if weight.numel() > 1000}


def main(folder):
    hardware, seen = join_ranks(deterministic=True, needs_group=True), {}
    zero.deepspeed_settings = like_a_large_model
    for name in (*CASES, *DRAWN):
        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        unset_hf_deepspeed_config()
        print(name, file=sys.stderr)
        seen[name] = (first_step if name in CASES else spreads)(folder, name, hardware)
    if hardware.rank == 0:
        torch.save(seen, folder / "seen")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
