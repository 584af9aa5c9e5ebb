"""Compares the planner's estimates with measurements.

memory: the estimated peak against the trainer's own, across methods, sizes, lengths and sharding.
speed:  the estimated tokens per second against published runs (--data DIR, for measurements.csv).
time:   how long `orch plan` takes over a small price file and over 50,000 offers.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness import Figure, argument_parser, report, say
from planner_speed import FURTHER_RUNS, predict, read_published

from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import text_part, without_quantisation
from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from orchestrator.planning.performance.memory import GIB, RUNTIME_GIB, gpu_memory, offloaded_bytes
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.system.gpus import GPUS

SMOL, TINY = "HuggingFaceTB/SmolLM2-135M", "TinyLlama/TinyLlama_v1.1"
LLAMA_7B, LLAMA_13B = "meta-llama/Llama-2-7b-hf", "meta-llama/Llama-2-13b-hf"
TIMED_RUNS = 5


class Case(NamedTuple):
    """A model and the settings under which its peak memory is measured."""

    model: str
    method: str
    seq_len: int
    micro_batch_size: int = 1
    passes: int = 1  # Each rank accumulates this many micro-batches in a step.
    recomputes: bool = False  # This turns on activation checkpointing.
    precision: str = "bf16"
    zero_stage: int = 0
    ranks: int = 1
    fake: bool = False  # The case runs on PyTorch's fake tensors, which have shapes and no data.
    offload: bool = False  # On a CPU the GPU's and the host's tensors share one memory, so their sum is compared.
    optimizer: str = "adamw"
    layers: int | None = None  # The model is cut to this many layers.
    narrow: bool = False  # The model gets an eighth of its width, for cases that cannot run on fake tensors.

    def __str__(self) -> str:
        parts = (
            self.model.partition("/")[2].removesuffix("-hf") + (f"/{self.layers}L" if self.layers else ""),
            self.narrow and "narrow",
            f"{self.method} {self.precision} {self.passes}x{self.micro_batch_size}x{self.seq_len}",
            self.recomputes and "recomputed",
            self.ranks > 1 and f"{self.ranks} ranks",
            self.zero_stage and f"ZeRO-{self.zero_stage}",
            self.offload and "offloaded",
            self.optimizer != "adamw" and self.optimizer,
            "fake" if self.fake else "real",
        )
        return " ".join(part for part in parts if part)


CASES = (
    Case(SMOL, "lora", 128, precision="fp32"),
    Case(SMOL, "full", 128, precision="fp32"),
    Case(SMOL, "lora", 1024, recomputes=True),
    Case(SMOL, "qlora", 512),
    Case(SMOL, "pretrain", 256, passes=2, ranks=2),
    Case(TINY, "full", 128, passes=2, zero_stage=2, ranks=8, layers=12),
    Case(TINY, "full", 128, recomputes=True, zero_stage=3, ranks=8, layers=12),
    Case(TINY, "lora", 256, zero_stage=3, ranks=4, layers=12),
    Case(TINY, "full", 128, passes=2, zero_stage=2, offload=True, ranks=4, layers=12),
    Case(TINY, "full", 128, passes=2, recomputes=True, zero_stage=3, offload=True, ranks=4, layers=12),
    Case(TINY, "full", 128, passes=2, zero_stage=2, ranks=2, layers=6, optimizer="adamw8bit"),
    Case("meta-llama/Llama-3.2-1B", "pretrain", 1024, passes=2, recomputes=True, fake=True),
    Case("Qwen/Qwen3-8B", "lora", 4096, fake=True),
    Case("mistralai/Mixtral-8x7B-v0.1", "lora", 4096, 2, recomputes=True, fake=True),
    Case(LLAMA_7B, "lora", 2048, 4, fake=True),
    Case(LLAMA_7B, "lora", 32768, recomputes=True, fake=True),
    Case(LLAMA_7B, "full", 2048, fake=True),
    Case(LLAMA_13B, "lora", 512, fake=True),
    Case(LLAMA_13B, "full", 4096, 2, passes=2, recomputes=True, fake=True),
)
# These recent families are held to the same target, each cut to the given number of layers. A name that begins with
# "transformers/" stands for the default config of that model type.
RECENT_MODEL_LAYERS = {
    "Qwen/Qwen3-30B-A3B": 4,
    "transformers/qwen3_5": 4,
    "transformers/qwen3_5_moe": 4,
    "transformers/gemma3_text": 6,
    "transformers/gemma4": 6,
    "google/gemma-4-31B": 6,
    "transformers/gemma4-experts": 6,
    "openai/gpt-oss-20b": 4,
    "transformers/llama4": 4,
    "transformers/mistral3": 4,
}
RECENT_CASES = tuple(
    case._replace(fake=not case.narrow, layers=layers)
    for model, layers in RECENT_MODEL_LAYERS.items()
    for case in (
        Case(model, "lora", 4096, 4) if "3_5" not in model else Case(model, "lora", 256, 4, narrow=True),
        Case(model, "lora", 8192, 8, recomputes=True)
        if "3_5" not in model
        else Case(model, "qlora", 256, 4, recomputes=True, narrow=True),
        Case(model, "full", 256, 4, zero_stage=2, ranks=8, narrow=True),
    )
)
_WIDTH_KEY_SUFFIXES = ("size", "size_mlp", "size_per_layer_input", "_heads", "_experts")
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
QUICK_CASES = (
    Case(LLAMA_7B, "lora", 4096, 2, fake=True, layers=2),
    Case(LLAMA_7B, "lora", 8192, recomputes=True, fake=True, layers=2),
    Case("meta-llama/Llama-3.2-1B", "full", 2048, passes=2, fake=True, layers=2),
)


def config_of(case: Case) -> dict:
    config = _published_config(case)
    if not case.narrow:
        return config
    text = text_part(config)
    sizes = {
        key: value for key, value in text.items() if key.endswith(_WIDTH_KEY_SUFFIXES) and type(value) is int and value
    }
    sizes = {key: max(1, value // 8) if value <= 256 else value // 128 * 16 for key, value in sizes.items()}
    return (
        text
        | {key: value for key, value in sizes.items() if "chunk" not in key and "top_k" not in key}
        | {"pad_token_id": 0}
    )


def _published_config(case: Case) -> dict:
    """Returns the model's config at the case's depth, without quantisation since the weights here are random."""
    from transformers import CONFIG_MAPPING

    depth = {"num_hidden_layers": case.layers} if case.layers else {}
    if config := builtin_config(case.model):
        config = without_quantisation(config)
        return config | ({"text_config": config["text_config"] | depth} if "text_config" in config else depth)
    kind, _, variant = case.model.removeprefix("transformers/").partition("-")
    config = CONFIG_MAPPING[kind]()
    text = type(config.get_text_config())(**depth, **(_GEMMA4_EXPERTS if variant else {}))
    return CONFIG_MAPPING[kind](text_config=text).to_dict() if hasattr(config, "text_config") else text.to_dict()


def memory_figures(cases: tuple[Case, ...]) -> Iterator[Figure]:
    from planner_memory import measure_gib  # The import is late because it loads torch.

    errors, false_fits = [], 0
    for case in cases:
        config = config_of(case)
        data = {"path": "none", "seq_len": case.seq_len}
        train = {"batch_size": case.micro_batch_size * case.passes * case.ranks, "optimizer": case.optimizer}
        recipe = Recipe.model_validate({"name": "x", "method": case.method, "data": data, "train": train})
        execution = ExecutionConfig(
            micro_batch_size=case.micro_batch_size,
            activation_checkpointing=case.recomputes,
            precision=case.precision,
            zero_stage=case.zero_stage,
            offload=case.offload,
        )
        work = workload(recipe, read_architecture(config, case.model), None)
        peak, needed_gib = gpu_memory(work, execution, case.ranks)
        on_host_gib = offloaded_bytes(work, execution) / case.ranks / GIB
        peak, needed_gib = replace(peak, optimizer=peak.optimizer + on_host_gib), needed_gib + on_host_gib
        measured_gib = measure_gib(config, recipe, execution, case.ranks, fake=case.fake)
        errors.append(abs(peak.total_gib / measured_gib - 1))
        # The plan reserves RUNTIME_GIB for the GPU's runtime, which a CPU does not have.
        false_fits += measured_gib > needed_gib - RUNTIME_GIB
        change = peak.total_gib / measured_gib - 1
        say(f"{case!s:66} measured {measured_gib:7.2f} GiB, planned {peak.total_gib:7.2f} ({change:+.1%})")
    yield Figure("memory: median error, %", 100 * statistics.median(errors))
    yield Figure("memory: worst error, %", 100 * max(errors), 10)
    yield Figure("memory: said to fit where it would not", false_fits, 0)


def speed_figures(data: Path | None) -> Iterator[Figure]:
    sets = {"measurements.csv": read_published(data / "measurements.csv")} if data else {}
    if not data:
        say("Give --data DIR to compare with its measurements.csv too.")
    for name, runs in (sets | {"further runs": FURTHER_RUNS}).items():
        errors = []
        for run in runs:
            predicted = predict(run)
            errors.append(predicted / run.tokens_per_s_per_gpu - 1)
            say(f"{run!s:44} published {run.tokens_per_s_per_gpu:7,.0f}, planned {predicted:7,.0f} ({errors[-1]:+.0%})")
        yield Figure(f"speed, {name} ({len(runs)}): median error, %", 100 * statistics.median(map(abs, errors)), 20)
        yield Figure(f"speed, {name} ({len(runs)}): worst error, %", 100 * max(map(abs, errors)), 40)


def time_figures(data: Path | None) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = {"model": LLAMA_7B, "data": {"path": "none.jsonl"}, "train": {"steps": 1000, "batch_size": 32}}
        (folder / "job.yaml").write_text(json.dumps(recipe))
        small = data / "prices.csv" if data else _write_prices(folder / "small.csv", 120)
        large = _write_prices(folder / "large.csv", 50_000)
        large_job = ["--set=method=pretrain", "--set=train.batch_size=1024", "--set=data.seq_len=4096"]
        large_job += ["--set=train.tokens=100B", "--set=limits.deadline=48h"]
        auto_steps = [*large_job, "--set=train.steps=auto", "--set=limits.budget_usd=5000"]
        for label, prices, options, target_s in (
            ("a small price file", small, [], 1),
            ("the same, with a search over nodes", small, large_job, 1),
            ("the same, with that search and steps: auto", small, auto_steps, 1),
            ("50,000 offers", large, [], 3),
        ):
            command = [sys.executable, "-m", "orchestrator", "plan", folder / "job.yaml", "--prices", prices, "--json"]
            command += options
            median_s = statistics.median(_wall_s(command) for _ in range(TIMED_RUNS))
            yield Figure(f"time: a plan over {label}, s", median_s, target_s)


def _write_prices(path: Path, rows: int) -> Path:
    """Writes a price file in which every row is a different machine with its own price."""
    generator, lines = (
        random.Random(0),
        ["provider,region,instance_type,gpu,gpu_count,vcpus,ram_gib,on_demand_usd_h,spot_usd_h"],
    )
    for number in range(rows):
        provider, gpu = generator.choice(("aws", "gcp", "azure", "runpod", "lambda", "verda")), generator.choice(GPUS)
        count = generator.choice((1, 2, 4, 8))
        usd = count * gpu.peak_tflops / 300 * generator.uniform(0.7, 2)
        sizes = f"{count},{8 * count},{count * generator.randrange(16, 256)}"
        lines.append(
            f"{provider},r{number % 97},m{number},{gpu.name},{sizes},{usd:.4f},{usd * generator.uniform(0.2, 1):.4f}"
        )
    path.write_text("\n".join(lines))
    return path


def _wall_s(command: list) -> float:
    env, began = {name: value for name, value in os.environ.items() if name != "ORCH_STORE"}, time.perf_counter()
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=("memory", "speed", "time"), help="run one part")
    parser.add_argument("--quick", action="store_true", help="measure memory on three shallow models only")
    args = parser.parse_args()
    parts = {
        "time": time_figures(args.data),
        "speed": speed_figures(args.data),
        "memory": memory_figures(QUICK_CASES if args.quick else CASES + RECENT_CASES),
    }
    report([figure for name, part in parts.items() if args.only in (None, name) for figure in part], args.json)


if __name__ == "__main__":
    main()
