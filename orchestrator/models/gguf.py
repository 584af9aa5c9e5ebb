"""What is known of GGUF where llama.cpp is not installed: the architectures that it has, and an export's check."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from orchestrator.messages.errors import InputError
from orchestrator.models.support import is_multimodal, support_of
from orchestrator.runs.records import codec

CHECK_FILE = "gguf_check.json"
_NOTICEABLE_SHARE = 0.25


class GgufCheck(codec.Record):
    """How a GGUF file in llama.cpp compares with the trained model, on some trained tokens of the run's rows."""

    weight_type: str
    llama_cpp: str  # This is llama.cpp's commit.
    tokens: int
    held_out: bool  # The rows are held-out ones, and not training rows.
    kl_nats: float
    same_top_share: float
    # The next two are in nats for each token. The tokens of a rejected answer count with the opposite sign, if at all.
    added_loss: float
    gain: float | None = None  # Training lowered the base's loss by this much. A run from random weights has none.
    is_chat: bool
    llama_cpp_takes_tools: bool
    ollama_takes_tools: bool

    @property
    def lost_share(self) -> float | None:
        """The share of the training's gain that the file has lost, or None if these rows show no gain."""
        return max(0.0, self.added_loss) / self.gain if self.gain and self.gain > 0 else None

    @property
    def summary(self) -> str:
        compared = "its prompts, tokens and stops" if self.is_chat else "its tokens and stops"
        share = "" if self.lost_share is None else f", which is {self.lost_share:.1%} of what training gained"
        return (
            f"Checked in llama.cpp: {compared} are the trained model's. On {self.tokens:,} "
            f"{'held-out' if self.held_out else 'training'} tokens, {self.weight_type} has the same likeliest token at "
            f"{self.same_top_share:.0%} and a KL divergence of {self.kl_nats:.4f}. "
            f"It adds {max(0.0, self.added_loss):.4f} to the loss{share}."
        )

    @property
    def warnings(self) -> list[str]:
        is_lossy = (self.lost_share or 0) > _NOTICEABLE_SHARE and self.weight_type.startswith("q")
        lossy = [f"{self.weight_type} loses much of what training gained. A type with more bits keeps more."] * is_lossy
        programs = {"llama.cpp": self.llama_cpp_takes_tools, "Ollama": self.ollama_takes_tools}
        lacking = " or ".join(name for name, takes_tools in programs.items() if self.is_chat and not takes_tools)
        return lossy + [f"Tools do not work with this model's chat template in {lacking}."] * bool(lacking)


def read_check(folder: Path) -> GgufCheck | None:
    """Returns the check of the GGUF export in this folder, or None for an export in another format."""
    path = folder / CHECK_FILE
    return codec.decode(GgufCheck, path.read_bytes(), str(path)) if path.exists() else None


@cache
def architectures() -> frozenset[str]:
    """Returns the classes of transformers that the pinned llama.cpp converts."""
    return frozenset(files("orchestrator.models").joinpath("gguf_architectures.txt").read_text().split())


def require_architecture(run: str, config: Mapping[str, Any], *, has_towers: bool) -> None:
    """Raises InputError unless llama.cpp converts the class in which a run with this config is exported."""
    support = support_of(config)
    name = support.multimodal if is_multimodal(config) and (has_towers or not support.causal) else support.causal
    if name not in architectures():
        raise InputError(f"{run} is a {name}, which llama.cpp cannot convert. Export it without --gguf.")
