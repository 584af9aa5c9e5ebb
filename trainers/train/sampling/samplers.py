"""The two ways to sample from the current weights: with transformers on the trained model itself, or with vLLM."""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from orchestrator.evaluation.generation import Sampling
from orchestrator.lineage import adapters
from orchestrator.models.footprint import sampled_at_once, vllm_sampler_bytes
from orchestrator.models.sizing import read_architecture
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.spec import RunSpec
from trainers.inference import vllm
from trainers.inference.batching import TransformersEngine
from trainers.inference.engine import Completion, Question
from trainers.inference.loading import ModelFiles
from trainers.runtime.store_cache import fill_once
from trainers.train.batches import MicroBatcher
from trainers.train.hardware import Hardware
from trainers.train.modeling.base import Base
from trainers.train.modeling.build import trained_parameters
from trainers.train.modeling.loss import NextTokenLoss

Progress = Callable[[int], None]
# vLLM would take these variables to mean that it is one of the trainer's ranks.
_TORCHRUN_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_",
    "ROLE_",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
)


class Sampler(ABC):
    @abstractmethod
    def sample(self, questions: Sequence[Question], sampling: Sampling, progress: Progress) -> list[Completion]:
        """Answers this rank's questions with the model's present weights. This is collective."""

    def close(self) -> None:
        return


def rows_at_once(recipe: Recipe, batcher: MicroBatcher) -> int:
    return sampled_at_once(
        batcher.micro_batch_size, math.ceil(recipe.batch_size * recipe.samples / batcher.layout.ranks)
    )


class TransformersSampler(Sampler):
    """Needs no second copy of the weights, and gives the same answers again on the same hardware."""

    def __init__(self, model: NextTokenLoss, rows: int) -> None:
        self._model, self._engine = model, TransformersEngine(model.lm, batch_rows=rows)

    def sample(self, questions: Sequence[Question], sampling: Sampling, progress: Progress) -> list[Completion]:
        with self._model.generating():
            return self._engine.complete(questions, sampling, progress)


class VllmSampler(Sampler):
    """Runs vLLM on this rank's GPU, and hands it the trained weights through a file on the node's disk."""

    def __init__(
        self, spec: RunSpec, base: Base, model: NextTokenLoss, hardware: Hardware, rows: int, scratch: Path
    ) -> None:
        """Raises OrchError if vLLM does not start. Call `write_weights` on the same folder first."""
        recipe = spec.recipe
        self._model, self._hardware, self._folder = model, hardware, weights_folder(scratch)
        is_adapter = recipe.training.adapter
        files = ModelFiles(spec, str(base.weights), self._folder) if is_adapter else ModelFiles(spec, str(self._folder))
        flags = ["--tensor-parallel-size=1", f"--max-num-seqs={rows}", "--logprobs-mode=processed_logprobs"]
        env = {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN_VARIABLES)}
        if (device := hardware.device).type == "cuda":
            architecture = read_architecture(base.settings, str(recipe.model))
            cache_bytes = rows * architecture.cache_bytes(recipe.sequence_tokens + 1)
            share = vllm_sampler_bytes(architecture.params, cache_bytes) / torch.cuda.mem_get_info(device)[1]
            flags.append(f"--gpu-memory-utilization={min(share, 1.0):.3f}")
            visible = env.get("CUDA_VISIBLE_DEVICES")
            env["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
            torch.cuda.empty_cache()
        vllm.check_driver()
        installed: list[vllm.Vllm] = []
        fill_once(scratch / "vllm", lambda folder: installed.append(vllm.install(folder)))
        program = installed[0] if installed else vllm.installed_in(scratch / "vllm")
        self._engine = vllm.VllmEngine(program, files, recipe.sequence_tokens + 1, flags, env)

    def sample(self, questions: Sequence[Question], sampling: Sampling, progress: Progress) -> list[Completion]:
        write_weights(self._model, self._hardware, self._folder)
        self._engine.reload()
        return self._engine.complete(questions, sampling, progress, with_log_probs=True)

    def close(self) -> None:
        self._engine.close()


def weights_folder(scratch: Path) -> Path:
    return scratch / "sampled-weights"


def write_weights(model: NextTokenLoss, hardware: Hardware, folder: Path) -> None:
    """Writes the adapter or the whole model, once on each node. This is collective."""
    if int(os.environ.get("LOCAL_RANK", "0")) == 0:
        folder.mkdir(exist_ok=True)
        lm, is_adapter = model.lm, hasattr(model.lm, "peft_config")
        dtype = model.autocast or lm.get_input_embeddings().weight.dtype
        weights = {
            name: weight.detach().to("cpu", dtype, copy=True) for name, weight in trained_parameters(model).items()
        }
        save_file(weights, partial := folder / "partial")
        partial.replace(folder / (adapters.WEIGHTS if is_adapter else "model.safetensors"))
        if is_adapter:
            lm.peft_config["default"].save_pretrained(folder)
        else:
            settings = {"architectures": [type(lm).__name__], "dtype": str(dtype).removeprefix("torch.")}
            (folder / "config.json").write_text(json.dumps(json.loads(lm.config.to_json_string()) | settings))
    hardware.any(False)  # No rank goes on to read the file before it is whole.
