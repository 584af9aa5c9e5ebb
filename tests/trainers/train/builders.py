"""Builds small recipes, batches and trainers for the tests of the built-in trainer."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.defaults.training import derive_settings
from orchestrator.models.config import read_config
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.export.blueprint import Blueprint, Origin
from trainers.train import standalone
from trainers.train.hardware import Hardware
from trainers.train.modeling.base import Base

CPU = Hardware(torch.device("cpu"))
LEANEST = {"activation_checkpointing": True, "tiled_mlp": True, "activation_offload": True}


def recipe_for(method, lora=None, **train):
    """Returns a recipe with these `lora` and `train` settings. The rest is derived without reading a model."""
    settings = {"name": "test", "model": "org/base", "method": method, "data": {"path": "none"}, "train": train}
    recipe = Recipe.model_validate(settings | {"lora": {"rank": 4, "alpha": 8} | (lora or {})})
    return derive_settings(recipe.model_copy(update={"model": None}), None).recipe.model_copy(
        update={"model": recipe.model}
    )


def base_in(folder, **options):
    """Returns the base model that is stored in `folder`."""
    return Base(read_config(str(folder), None), str(folder), **options)


def origin_of(base, recipe, tokenizer_folder, precision="fp32", stop_tokens=()):
    """Returns the `Origin` that an export of this base and recipe needs."""
    tokenizer = {path.name: path.read_bytes() for path in tokenizer_folder.glob("tokenizer*")}
    return Origin(recipe, Blueprint.of(base, precision), base, tokenizer, stop_tokens, not base.weights)


def sequence(*examples, seed=0):
    """Returns a packed sequence of random tokens.

    Each example is a pair: its counts of prompt and of trained tokens.
    """
    trained = np.concatenate([np.arange(prompt + answer) >= prompt for prompt, answer in examples])
    positions = np.concatenate([np.arange(sum(example)) for example in examples])
    return PackedSequence(np.random.default_rng(seed).integers(2, 250, len(trained)), trained, positions)


def uneven_batch(seed=0):
    """Returns eight sequences whose counts of trained tokens range from 1 to 300."""
    rows = [
        [(20, 3)],
        [(5, 300)],
        [(4, 9), (4, 9), (1, 30)],
        [(9, 1)],
        [(1, 60)],
        [(3, 3), (7, 20)],
        [(2, 2)],
        [(8, 40)],
    ]
    return [sequence(*row, seed=100 * seed + index) for index, row in enumerate(rows)]


class TinyTrainer(standalone.StandaloneTrainer):
    """Trains in this process, by default on the CPU in fp32. Further keywords are fields of the `ExecutionConfig`."""

    def __init__(self, base, recipe, hardware=CPU, read_image=None, **execution):
        execution = ExecutionConfig(**{"precision": "fp32", "micro_batch_size": 2} | execution)
        super().__init__(base, recipe, hardware, execution, read_image)

    def gather(self, prefix):
        """Returns the tensors under `prefix`, assembled from every rank's pieces as in a checkpoint."""
        shapes = {name: weight.shape for name, weight in self.engine.whole_weights()}
        tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
        for piece in self.engine.pieces():
            if piece.name.startswith(prefix) and (piece.kind == "sharded" or self.hardware.rank == 0):
                target = tensors[piece.name.removeprefix(prefix)].view(-1)
                target[piece.offset : piece.offset + piece.tensor.numel()] = piece.tensor.flatten().cpu()
        return {name: self.hardware.sum(tensor) for name, tensor in tensors.items()}

    def fill_adapters(self):
        """Gives the adapters' B fixed values, the same in any layout. While it is zero, A has no gradient."""
        for piece in self.engine.pieces():
            if piece.name.startswith("weights/") and "lora_B" in piece.name:
                indices = piece.offset + torch.arange(piece.tensor.numel(), dtype=torch.float64)
                piece.tensor.copy_(0.05 * indices.square().sin().view_as(piece.tensor))
        self.engine.after_restore(self.engine.counters())
        return self

    def loss_and_gradients(self, batch):
        """Returns them from a first step that changes no weight. The recipe must not clip."""
        loss, _ = self.step(batch, rate=0.0)
        return loss, {name: 10 * moment for name, moment in self.gather("exp_avg/").items()}


def assert_same_gradients(actual, expected, precision="fp32"):
    """Compares two results of `loss_and_gradients`, each tensor relative to its own norm."""
    tolerance = 1e-4 if precision == "fp32" else 0.04
    assert actual[0] == pytest.approx(expected[0], rel=tolerance / 10)
    assert actual[1].keys() == expected[1].keys()
    largest = max(gradient.norm() for gradient in expected[1].values())
    assert largest > 0
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() <= tolerance * (gradient.norm() + 0.01 * largest), name


def forget_deepspeed():
    """Clears the global state of an earlier trainer, so that this process can build one with another layout."""
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    unset_hf_deepspeed_config()


def torchrun(ranks, module, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", module.__name__, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert result.returncode == 0, result.stderr[-6000:]
