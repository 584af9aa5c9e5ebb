"""Provides planner.py with published training runs, and with the speed that the planner predicts for each."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator.models.builtin import builtin_config
from orchestrator.models.sizing import read_architecture
from orchestrator.planning.performance.fit import Fit, find_fits
from orchestrator.planning.performance.speed import Cluster, step_time
from orchestrator.planning.performance.workload import Workload
from orchestrator.recipe.schema import Train
from orchestrator.recipe.training import METHODS
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.system.gpus import find_gpu

# MPT's widths and depths come from llm-foundry's training YAMLs. Qwen's widths, depths and feed-forward sizes come from
# its configs.
_MPT = {"125M": (768, 12), "350M": (1024, 24), "760M": (1536, 24), "1B": (2048, 24), "3B": (2560, 32)}
_MPT |= {"7B": (4096, 32), "13B": (5120, 40), "30B": (7168, 48), "70B": (8192, 80)}
_QWEN = {"1.8B": (2048, 24, 11008), "7B": (4096, 32, 22016), "14B": (5120, 40, 27392), "72B": (8192, 80, 49152)}


@dataclass(frozen=True)
class PublishedRun:
    """A training run whose speed was published. A setting that the source omits is None, and the planner chooses it."""

    model: str
    method: str
    gpu: str
    gpu_count: int
    seq_len: int
    micro_batch: int | None
    recomputes: bool | None
    notes: str
    tokens_per_s_per_gpu: float
    params_b: float = 0.0

    def __str__(self) -> str:
        return f"{self.model} {self.method} {self.gpu_count}x {self.gpu} {self.seq_len}"


# These runs come from the benchmark pages of mosaicml/llm-foundry, AnswerDotAI/fsdp_qlora, QwenLM/Qwen and
# meta-pytorch/torchtune. They reach GPUs, sizes and lengths that measurements.csv does not.
FURTHER_RUNS = (
    PublishedRun("MPT-125M", "pretrain", "A100-80GB", 8, 2048, 32, False, "FSDP", 141737),
    PublishedRun("MPT-350M", "pretrain", "A100-80GB", 8, 8192, 8, False, "FSDP", 36569),
    PublishedRun("MPT-760M", "pretrain", "H100", 8, 512, 96, False, "FSDP", 83749),
    PublishedRun("MPT-3B", "pretrain", "H100", 8, 16384, 1, False, "FSDP", 11152),
    PublishedRun("MPT-3B", "pretrain", "A100-40GB", 8, 4096, 2, False, "FSDP", 8777),
    PublishedRun("MPT-7B", "pretrain", "A100-80GB", 8, 65536, 1, True, "FSDP", 1013),
    PublishedRun("MPT-7B", "pretrain", "H100", 8, 65536, 1, True, "FSDP", 1956),
    PublishedRun("MPT-13B", "pretrain", "A100-40GB", 32, 2048, 14, True, "FSDP", 1998),
    PublishedRun("MPT-30B", "pretrain", "H100", 8, 2048, 3, True, "FSDP", 2002),
    PublishedRun("MPT-70B", "pretrain", "A100-80GB", 64, 2048, 8, True, "FSDP", 410),
    PublishedRun("Llama-2-7B", "lora", "RTX3090", 2, 2048, 4, True, "", 2**20 / 881),
    PublishedRun("Llama-2-7B", "qlora", "RTX3090", 2, 2048, 8, True, "", 2**20 / 875),
    PublishedRun("Llama-2-7B", "lora", "RTX4090", 2, 2048, 6, True, "FSDP", 2**20 / 481),
    PublishedRun("Llama-2-70B", "qlora", "RTXA5000", 4, 2048, 1, True, "FSDP", 2**19 / 4829),
    PublishedRun("Llama-2-70B", "qlora", "RTX6000-Ada", 4, 2048, 3, True, "FSDP", 2**19 / 2904),
    PublishedRun("Llama-2-70B", "qlora", "A100-40GB", 8, 2048, 4, True, "FSDP", 2**18 / 672),
    PublishedRun("Qwen-1.8B", "lora", "A100-80GB", 1, 4096, 1, True, "per 8 sequences", 8 * 4096 / 3.3),
    PublishedRun("Qwen-7B", "lora", "A100-80GB", 1, 256, 1, True, "per 8 sequences", 8 * 256 / 1.2),
    PublishedRun("Qwen-14B", "qlora", "A100-80GB", 1, 8192, 1, True, "per 8 sequences", 8 * 8192 / 38.3),
    PublishedRun("Qwen-72B", "lora", "A100-80GB", 4, 2048, 1, True, "ZeRO-3; per 8 sequences", 8 * 2048 / 45.7),
    PublishedRun("Llama-3.1-8B", "lora", "RTX4090", 1, 2048, 2, True, "compiled", 3083),
    PublishedRun("Llama-3.1-8B", "qlora", "RTX4090", 1, 2048, 2, True, "compiled", 2413),
    PublishedRun("Llama-3.1-70B", "lora", "A100-80GB", 8, 2048, 2, True, "FSDP; compiled", 3497 / 8),
)


def read_published(path: Path) -> list[PublishedRun]:
    """Returns the runs that state a speed and a length, except those with selective activation checkpointing."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [
        PublishedRun(
            model=row["model"],
            method=row["method"],
            # If any row of a source used more than 40 GiB, that source's "A100" is the larger card.
            gpu="A100-80GB" if row["gpu"] == "A100" and _highest_peak_gib(rows, row["source"]) > 40 else row["gpu"],
            gpu_count=int(row["gpu_count"]),
            seq_len=int(row["seq_len"]),
            micro_batch=int(row["micro_batch"]) if row["micro_batch"] else None,
            recomputes={"yes": True, "no": False}.get(row["activation_checkpointing"]),
            notes=row["notes"],
            tokens_per_s_per_gpu=float(row["tokens_per_s_per_gpu"]),
            params_b=float(row["params_b"]),
        )
        for row in rows
        if row["tokens_per_s_per_gpu"] and row["seq_len"] and row["activation_checkpointing"] != "selective"
    ]


def _highest_peak_gib(rows: list[dict[str, str]], source: str) -> float:
    return max(float(row["peak_gib_per_gpu"] or 0) for row in rows if row["source"] == source)


def predict(run: PublishedRun) -> float:
    """Returns the predicted tokens per second per GPU at the stated settings, even if they would not fit."""
    gpu = find_gpu(run.gpu)
    cluster = Cluster(gpu, min(run.gpu_count, 8), max(1, run.gpu_count // 8))
    stated_batch = re.search(r"per (\d+) sequences", run.notes)
    work = Workload(
        read_architecture(_config(run), run.model),
        METHODS[run.method],
        run.seq_len,
        batch_size=run.gpu_count * (int(stated_batch[1]) if stated_batch else run.micro_batch or 1),
        compiled="compiled" in run.notes,
    )
    train = Train(
        micro_batch_size=run.micro_batch,
        activation_checkpointing=run.recomputes,
        zero_stage=3 if re.search("FSDP|ZeRO-3", run.notes) else 0 if run.gpu_count == 1 else None,
        offload=False,
        # None of the published runs used these.
        tiled_mlp=False,
        activation_offload=False,
        context_parallel=1,
    )
    fit = find_fits(work, train, cluster).best(None)
    fallback = ExecutionConfig(
        micro_batch_size=run.micro_batch or 1,
        activation_checkpointing=run.recomputes is not False,
        precision="bf16",
        zero_stage=train.zero_stage or 0,
    )
    step = step_time(work, fit.execution if isinstance(fit, Fit) else fallback, cluster)
    return work.tokens_per_step / step.total_s / run.gpu_count


def _config(run: PublishedRun) -> dict:
    family, _, size = run.model.partition("-")
    if family == "MPT" and size in _MPT:
        width, depth = _MPT[size]
        return {"model_type": "mpt", "d_model": width, "n_layers": depth, "n_heads": width // 64, "vocab_size": 50368}
    if family == "Qwen" and size in _QWEN:
        width, depth, ffn = _QWEN[size]
        # transformers lacks the first Qwen, so Qwen2 stands in. The first Qwen's config doubles the feed-forward size.
        return _config_with_dimensions("qwen2", width, depth, ffn // 2, 151936)
    if config := builtin_config(f"meta-llama/{run.model}"):
        return config
    # Any other model is given Llama's proportions, at the stated size.
    width = 128 * round((run.params_b * 1e9 / 12 * 128) ** (1 / 3) / 128)
    return _config_with_dimensions("llama", width, round(run.params_b * 1e9 / 12 / width**2), width * 8 // 3, 32000)


def _config_with_dimensions(model_type: str, width: int, depth: int, ffn: int, vocabulary: int) -> dict:
    return {
        "model_type": model_type,
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // 128,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
    }
