"""The models and settings under which planner.py compares its estimate of memory with the trainer's own peak."""

from typing import NamedTuple

from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import text_part, without_quantisation
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig

SMOL, TINY = "HuggingFaceTB/SmolLM2-135M", "TinyLlama/TinyLlama_v1.1"
LLAMA_7B, LLAMA_13B = "meta-llama/Llama-2-7b-hf", "meta-llama/Llama-2-13b-hf"
LLAMA_8B, LLAMA_70B = "meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.3-70B-Instruct"
GPT_OSS, GPT_OSS_120B, QWEN_MIXTURE = "openai/gpt-oss-20b", "openai/gpt-oss-120b", "Qwen/Qwen3-30B-A3B"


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
    fake: bool = False  # The case runs on fake tensors, which have shapes and no data.
    offload: bool = False  # On a CPU the GPU's and the host's tensors share one memory, so their sum is compared.
    optimizer: str = "adamw"
    layers: int | None = None  # The model is cut to this many layers.
    narrow: bool = False  # The model gets an eighth of its width, so that real tensors fit.
    vocabulary: int | None = None  # A narrow model gets this vocabulary, so that its logits do not hide the rest.
    tiled: bool = False
    offloads_activations: bool = False
    context_parallel: int = 1
    experts: bool = False  # The experts get adapters.
    attention: str = "auto"
    saved_as: str | None = None  # The files are in this quantised format.

    @property
    def recipe(self) -> Recipe:
        batch_size = self.micro_batch_size * self.passes * self.ranks // self.context_parallel
        train = {"batch_size": batch_size, "optimizer": self.optimizer, "attention": self.attention}
        settings = {"data": {"path": "none", "seq_len": self.seq_len}, "lora": {"experts": self.experts}}
        train |= {"zero_stage": self.zero_stage}
        return Recipe.model_validate({"name": "x", "method": self.method, "train": train} | settings)

    @property
    def execution(self) -> ExecutionConfig:
        return ExecutionConfig(
            micro_batch_size=self.micro_batch_size,
            activation_checkpointing=self.recomputes,
            precision=self.precision,
            zero_stage=self.zero_stage,
            offload=self.offload,
            tiled_mlp=self.tiled,
            activation_offload=self.offloads_activations,
            context_parallel=self.context_parallel,
        )

    @property
    def reads_files(self) -> bool:
        return self.method != "pretrain" and (self.zero_stage == 3 or bool(self.saved_as))

    def __str__(self) -> str:
        parts = (
            self.model.partition("/")[2].removesuffix("-hf") + (f"/{self.layers}L" if self.layers else ""),
            self.narrow and "narrow",
            f"{self.method} {self.precision} {self.passes}x{self.micro_batch_size}x{self.seq_len}",
            self.recomputes and "recomputed",
            self.tiled and "tiled",
            self.offloads_activations and "activations offloaded",
            self.experts and "on experts",
            self.attention != "auto" and self.attention,
            self.saved_as and f"from {self.saved_as}",
            self.context_parallel > 1 and f"{self.context_parallel} a sequence",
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
SMALL = {"narrow": True, "layers": 4, "vocabulary": 512}
TILED = {"recomputes": True, "tiled": True}
OFFLOADED = {"recomputes": True, "offloads_activations": True}
LEANEST, SHARDED = TILED | OFFLOADED, {"zero_stage": 3, "ranks": 8}
# Each technique for long contexts and large mixtures is measured on real tensors, and then at full size on fake ones.
LONG_CASES = (
    Case(LLAMA_8B, "lora", 8192, **SMALL, **TILED),
    Case(LLAMA_8B, "lora", 8192, **SMALL, **OFFLOADED),
    Case(LLAMA_8B, "full", 4096, precision="fp32", **SMALL, **LEANEST),
    Case(LLAMA_8B, "qlora", 16384, **SMALL, **LEANEST),
    Case(LLAMA_8B, "lora", 16384, **SMALL, ranks=2, context_parallel=2, recomputes=True),
    Case(LLAMA_8B, "full", 32768, **SMALL, zero_stage=3, ranks=4, context_parallel=4, **LEANEST),
    Case("transformers/qwen3_5", "lora", 2048, **SMALL, ranks=2, context_parallel=2, **LEANEST),
    Case(GPT_OSS, "lora", 2048, **SMALL, experts=True),
    Case(GPT_OSS, "lora", 2048, **SMALL, attention="sdpa"),
    Case(GPT_OSS_120B, "lora", 512, **SMALL, experts=True, saved_as="mxfp4", **SHARDED),
    *(
        case._replace(fake=True)
        for case in (
            Case(LLAMA_8B, "lora", 131_072, **TILED),
            Case(LLAMA_8B, "qlora", 131_072, **OFFLOADED),
            Case(LLAMA_8B, "qlora", 399_000, **LEANEST),
            Case(LLAMA_70B, "qlora", 106_000, **LEANEST),
            Case(LLAMA_8B, "full", 262_144, recomputes=True, context_parallel=8, **SHARDED),
            Case(LLAMA_8B, "full", 2_957_000, offload=True, context_parallel=8, **LEANEST, **SHARDED),
            Case(LLAMA_8B, "full", 1_000_000, zero_stage=2, ranks=8, context_parallel=8, **OFFLOADED),
            Case(LLAMA_70B, "qlora", 2048, recomputes=True, **SHARDED),
            Case(GPT_OSS, "qlora", 4096, experts=True),
            Case(GPT_OSS, "qlora", 430_000, experts=True, **LEANEST),
            Case(GPT_OSS, "lora", 32768, experts=True, recomputes=True, attention="sdpa"),
            Case(GPT_OSS_120B, "lora", 2048, experts=True, saved_as="mxfp4", **SHARDED),
            Case(GPT_OSS_120B, "lora", 2048, recomputes=True, experts=True, saved_as="mxfp4", zero_stage=3, ranks=4),
            Case(GPT_OSS_120B, "qlora", 2048, recomputes=True, experts=True, saved_as="mxfp4", zero_stage=2, ranks=2),
            Case(GPT_OSS_120B, "lora", 32768, recomputes=True, experts=True, saved_as="mxfp4", **SHARDED),
            Case(QWEN_MIXTURE, "lora", 4096, experts=True),
            Case(QWEN_MIXTURE, "lora", 512, recomputes=True, experts=True, saved_as="fp8", **SHARDED),
            Case(QWEN_MIXTURE, "full", 4096, **SHARDED),
            Case(QWEN_MIXTURE, "full", 262_144, context_parallel=8, layers=12, **LEANEST, **SHARDED),
            Case("Qwen/Qwen3-8B", "full", 65536, layers=8, **LEANEST),
            Case("google/gemma-4-31B", "lora", 65536, layers=12, **LEANEST),
            Case("transformers/llama4", "lora", 65536, layers=4, experts=True, **LEANEST),
        )
    ),
)
_FORMATS = {"mxfp4": {"quant_method": "mxfp4"}, "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_WIDTH_KEY_SUFFIXES = ("size", "size_mlp", "size_per_layer_input", "_heads", "_experts")
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
QUICK_CASES = (
    Case(LLAMA_7B, "lora", 4096, 2, fake=True, layers=2),
    Case(LLAMA_7B, "lora", 8192, recomputes=True, fake=True, layers=2),
    Case(LLAMA_8B, "qlora", 350_000, fake=True, layers=2, **LEANEST),
    Case(LLAMA_8B, "full", 1_000_000, fake=True, layers=2, context_parallel=8, **LEANEST, **SHARDED),
    Case(GPT_OSS_120B, "lora", 2048, fake=True, layers=3, recomputes=True, experts=True, saved_as="mxfp4", **SHARDED),
    Case("meta-llama/Llama-3.2-1B", "full", 2048, passes=2, fake=True, layers=2),
)


def config_of(case: Case) -> dict:
    config = _published_config(case) | ({"quantization_config": _FORMATS[case.saved_as]} if case.saved_as else {})
    if not case.narrow:
        return config
    text = text_part(config)
    sizes = {
        key: value for key, value in text.items() if key.endswith(_WIDTH_KEY_SUFFIXES) and type(value) is int and value
    }
    sizes = {key: max(1, value // 8) if value <= 256 else value // 256 * 32 for key, value in sizes.items()}
    return (
        text
        | {key: value for key, value in sizes.items() if "chunk" not in key and "top_k" not in key}
        | {"pad_token_id": 0, "vocab_size": case.vocabulary or sizes["vocab_size"]}
    )


def _published_config(case: Case) -> dict:
    """Returns the model's config at the case's depth, without its quantisation."""
    from transformers import CONFIG_MAPPING

    depth = {"num_hidden_layers": case.layers} if case.layers else {}
    if config := builtin_config(case.model):
        config = without_quantisation(config)
        return config | ({"text_config": config["text_config"] | depth} if "text_config" in config else depth)
    kind, _, variant = case.model.removeprefix("transformers/").partition("-")
    config = CONFIG_MAPPING[kind]()
    text = type(config.get_text_config())(**depth, **(_GEMMA4_EXPERTS if variant else {}))
    return CONFIG_MAPPING[kind](text_config=text).to_dict() if hasattr(config, "text_config") else text.to_dict()
