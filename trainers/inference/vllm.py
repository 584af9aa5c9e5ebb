"""Installs vLLM, chooses its flags for a trained model, and runs it as an engine.

vLLM gets an environment of its own, since it pins another torch, and so this module never imports it.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.evaluation.chat_format import ChatFormat
from orchestrator.evaluation.generation import Sampling
from orchestrator.lineage import adapters
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import positions, quantisation, read_settings
from orchestrator.models.download import download_model
from orchestrator.models.files import model_file
from orchestrator.models.footprint import LEAST_CONVERSATIONS, VLLM_GPU_SHARE, VLLM_RESERVED_BYTES
from orchestrator.models.parts import includes_embeddings
from orchestrator.models.sizing import measure_architecture
from orchestrator.models.support import VLLM_ADAPTER_RANKS, VLLM_ADAPTER_TYPES, is_multimodal, text_settings
from orchestrator.models.weights import WeightFiles
from orchestrator.system.gpus import CUDA_13_DRIVER
from orchestrator.system.ports import HOST
from orchestrator.system.processes import process_group
from trainers.inference import vllm_worker
from trainers.inference.engine import Completion, Engine, Question
from trainers.inference.loading import ModelFiles
from trainers.session.link import current_attempt
from trainers.worker.gpus import find_gpus

VLLM = "vllm==0.36.0"
ENVIRONMENT_VARIABLE, FLAGS_VARIABLE = "ORCH_VLLM", "ORCH_VLLM_FLAGS"
_DEFAULT_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,  # vLLM's processes talk to each other without a key, so they stay on loopback.
    # This sampler would be compiled at start-up, by whatever nvcc the machine has.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_UNSUPPORTED_ADAPTER_KEYS = ("use_dora", "trainable_token_indices", "target_parameters", "modules_to_save")
_MOST_CONVERSATIONS = 256
_COMPILER_SCRIPT = Path(__file__).parents[2] / "orchestrator/providers/bootstrap/compiler.sh"


@dataclass(frozen=True)
class Vllm:
    """A Python environment that has vLLM."""

    folder: Path

    def variables(self, env: Mapping[str, str] | None = None) -> dict[str, str]:
        env = env or os.environ
        path = os.pathsep.join([str(self.folder / "bin"), env.get("PATH", os.defpath)])
        return {**_DEFAULT_VARIABLES, **env, "PATH": path}


def is_wanted() -> bool:
    """Returns whether this job runs vLLM: on another machine's GPU, or wherever the user has named their own."""
    attempt = current_attempt()
    is_remote = bool(attempt and attempt.candidate.offer.capabilities.remote)
    return bool(os.environ.get(ENVIRONMENT_VARIABLE)) or (is_remote and torch.cuda.is_available())


def check_driver() -> None:
    """Raises OrchError if the driver is too old for vLLM. Call it before paid time goes into downloading the model."""
    gpus = find_gpus()
    if gpus and (gpus.cuda_version or (0, 0)) < (13, 0) and not os.environ.get(ENVIRONMENT_VARIABLE):
        raise OrchError(
            f"vLLM needs an NVIDIA GPU with driver {CUDA_13_DRIVER} or later, which this machine lacks. The model is "
            "safely stored. Use another --provider, or export it."
        )


def install(scratch: Path) -> Vllm:
    """Returns the user's own vLLM, or else installs the pinned one under `scratch`."""
    if own := os.environ.get(ENVIRONMENT_VARIABLE):
        if not Path(own, "bin/vllm").exists():
            raise OrchError(f"{ENVIRONMENT_VARIABLE} names {own}, which has no bin/vllm. Name a Python environment.")
        return Vllm(Path(own))
    folder, python = scratch / "vllm-env", scratch / "vllm-env/bin/python"
    uv = shutil.which("uv") or Path.home() / ".local/bin/uv"  # SkyPilot's set-up installs uv there.
    try:
        subprocess.run([uv, "venv", "--no-config", "--allow-existing", "--python", sys.executable, folder], check=True)
        subprocess.run([uv, "pip", "install", "--no-config", "--python", python, VLLM], check=True)
        subprocess.run(["bash", _COMPILER_SCRIPT, python], check=True)  # Triton needs a C compiler.
    except (OSError, subprocess.CalledProcessError) as error:
        raise OrchError("vLLM could not be installed. The installer's own words are above, in the log.") from error
    return Vllm(folder)


def installed_in(scratch: Path) -> Vllm:
    """Returns what an earlier call of `install` returned."""
    return Vllm(Path(os.environ.get(ENVIRONMENT_VARIABLE) or scratch / "vllm-env"))


def takes(files: ModelFiles) -> bool:
    """Returns whether vLLM computes these files as they were trained. If not, the adapter must be merged first."""
    if not files.adapter:
        return True
    adapter, config = _adapter_config(files.adapter), files.config
    return (
        config.get("model_type") in VLLM_ADAPTER_TYPES
        and not (quantisation(config) or files.spec.setup.vocabulary or files.spec.recipe.extend_context)
        and not any(map(adapter.get, _UNSUPPORTED_ADAPTER_KEYS))
        and not includes_embeddings(adapter["target_modules"])
        and adapter["r"] <= VLLM_ADAPTER_RANKS[-1]
    )


def engine_flags(files: ModelFiles, context_tokens: int) -> list[str]:
    """Downloads the model, and returns the flags that the server and the engine share."""
    revision, config = files.spec.recipe.revision, files.config
    download_model(files.location, revision)
    options: dict[str, object] = {
        "model": Path(str(model_file(files.location, revision, "config.json"))).parent,
        "max-model-len": min(context_tokens, positions(text_settings(config)) or context_tokens),
        "tensor-parallel-size": max(1, torch.cuda.device_count()),
    }
    gpu_bytes = 0.0
    if torch.cuda.is_available():
        options["gpu-memory-utilization"] = share = _usable_share()
        gpu_bytes = torch.cuda.device_count() * (share * _gpu_total_bytes() - VLLM_RESERVED_BYTES)
    architecture = measure_architecture(config, WeightFiles(files.location, revision))
    if architecture.state_bytes:
        # vLLM does not start unless it has a recurrent state for each conversation. They get half of the spare memory.
        fitting = int((gpu_bytes - 2 * architecture.params) / 2 / architecture.state_bytes)
        options["max-num-seqs"] = max(LEAST_CONVERSATIONS, min(_MOST_CONVERSATIONS, fitting))
    flags = [f"--{name}={value}" for name, value in options.items()]
    if files.adapter:
        rank = next(rank for rank in VLLM_ADAPTER_RANKS if rank >= _adapter_config(files.adapter)["r"])
        flags += ["--enable-lora", f"--max-lora-rank={rank}"]
    return flags


def server_flags(files: ModelFiles, name: str, chat: ChatFormat | None) -> list[str]:
    """Returns the flags that only the server takes. The result's folder has the tokenizer and the stop tokens."""
    result = files.adapter or Path(files.location)
    flags = [f"--tokenizer={result}", f"--generation-config={result}"]
    if files.adapter:
        adapter = json.dumps({"name": name, "path": str(files.adapter)})
        flags += [f"--served-model-name={name}-base", f"--lora-modules={adapter}"]
    else:
        flags.append(f"--served-model-name={name}")
    return flags + (chat_flags(chat, has_images=files.spec.setup.has_images) if chat else [])


def chat_flags(chat: ChatFormat, *, has_images: bool = False) -> list[str]:
    """Returns the flags with which vLLM renders the trained prompts, and parses the model's calls and reasoning."""
    style, reasoning = chat.call_style, ""
    tools = style.vllm_tools
    # The parsers for `<think>` take an answer that has no such tag for reasoning, so they suit only some models.
    has_think_tags = chat.thought_marks == ("<think>", "</think>")
    if chat.always_reasons or (chat.may_reason and not has_think_tags):
        reasoning = style.vllm_reasoning or "qwen3" * has_think_tags
    elif (chat.trained_reasoning or chat.answer_closing) and chat.response_template:
        tools = reasoning = "hf"  # This parser goes by the tokenizer's response template.
    flags = ["--enable-auto-tool-choice", f"--tool-call-parser={tools}"] if tools else []
    flags += [f"--reasoning-parser={reasoning}"] if reasoning else []
    if has_images:  # Given text, vLLM would itself decide where the images stand.
        flags.append("--chat-template-content-format=openai")
    elif chat.templates() != chat.tokenizer.chat_templates and not chat.dialect().spelling.parts:
        flags.append("--chat-template-content-format=string")  # What orch put before the template misleads its guess.
    return flags + ([f"--default-chat-template-kwargs={json.dumps(chat.settings)}"] if chat.settings else [])


def users_flags() -> list[str]:
    """Returns the user's own flags, which come last and so override orch's."""
    return shlex.split(os.environ.get(FLAGS_VARIABLE, ""))


def start_engine(
    files: ModelFiles, context_tokens: int, scratch: Path, warn: Callable[[str], None]
) -> "VllmEngine | None":
    """Returns vLLM with the model loaded, or None if transformers has to answer instead."""
    if not (is_wanted() and takes(files)):
        return None
    try:
        check_driver()
        return VllmEngine(install(scratch), files, context_tokens)
    except OrchError as error:
        warn(f"Generating with transformers, which is slower. {str(error).partition('. ')[0].rstrip('.')}.")
        return None


class VllmEngine(Engine):
    """Runs `vllm_worker`. Unlike vLLM's server it schedules a call's prompts alike each time, and so rounds alike."""

    part_rows = 2048

    def __init__(
        self,
        vllm: Vllm,
        files: ModelFiles,
        context_tokens: int,
        more_flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        flags = [*engine_flags(files, context_tokens), "--skip-tokenizer-init", "--generation-config=vllm", *more_flags]
        flags += ["--language-model-only"] if is_multimodal(files.config) else []
        self._adapter, self._stack = files.adapter, ExitStack()
        self._version = 1  # This counts the versions of the weights in the files.
        command = [vllm.folder / "bin/python", "-P", vllm_worker.__file__, *flags, *users_flags()]
        env = vllm.variables(env) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = self._stack.enter_context(process_group(command, env=env, text=True, **pipes))
        try:
            self._receive()
        except OrchError:
            self.close()
            raise

    def reload(self) -> None:
        """Makes the next call read the adapter's or the model's files again."""
        self._version += 1

    def complete(
        self,
        questions: Sequence[Question],
        sampling: Sampling,
        progress: Callable[[int], None],
        *,
        with_log_probs: bool = False,
    ) -> list[Completion]:
        seeds = [int(np.random.default_rng([sampling.seed, question.number]).integers(2**31)) for question in questions]
        call = {
            "prompts": [list(question.tokens) for question in questions],
            "seeds": seeds,
            "adapter": self._adapter and str(self._adapter),
            "version": self._version,
            "settings": {
                "max_tokens": sampling.max_new_tokens,
                "logprobs": 0 if with_log_probs else None,
                "stop_token_ids": sampling.stops,
                **sampling.model_dump(include={"temperature", "top_p", "top_k"}),
            },
        }
        print(json.dumps(call), file=self._process.stdin, flush=True)
        while isinstance(reply := self._receive(), int):
            progress(reply)
        return [Completion(*completion) for completion in reply]

    def close(self) -> None:
        self._stack.close()

    def _receive(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise OrchError("vLLM failed, and its own words are in the log.")
        return json.loads(line)


def _adapter_config(folder: Path) -> dict[str, Any]:
    return read_settings(str(folder), None, adapters.CONFIG) or {}


def _gpu_total_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


def _usable_share() -> float:
    """Returns the share of each GPU's memory that vLLM may take.

    vLLM refuses to start unless its whole share is free, and on a user's own host a desktop may hold some memory.
    """
    gpus = find_gpus()
    used_gib = max((sample.get("memory_gib", 0.0) for sample in (gpus.sample() if gpus else ())), default=0.0)
    return round(min(VLLM_GPU_SHARE, 0.95 - used_gib * 2**30 / _gpu_total_bytes()), 2)
