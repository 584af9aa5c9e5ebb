"""What an export needs besides weights and tokenizer."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from tokenizers import Tokenizer

from orchestrator.data.reader import Packed
from orchestrator.models.config import read_settings
from orchestrator.models.weights import WeightFiles
from orchestrator.recipe.schema import Precision, Recipe
from trainers.train.base import Base
from trainers.train.hardware import DTYPES

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Blueprint:
    """Checkpoints carry it, so that exporting needs the base only for weights that were not trained."""

    config: dict[str, Any]
    generation: dict[str, Any] | None
    precision: Precision
    processors: dict[str, dict[str, Any]] = field(default_factory=dict)  # By file name.
    names: list[str] = field(default_factory=list)  # In the base's files: one of each pattern.

    @classmethod
    def of(cls, base: Base, precision: Precision) -> "Blueprint":
        if not base.weights:
            return cls(base.settings, None, precision)
        found = {name: read_settings(base.weights, base.revision, name) for name in _PROCESSOR_FILES}
        # A processor's own template would take the place of the one that was trained.
        processors = {n: {k: v for k, v in each.items() if k != "chat_template"} for n, each in found.items() if each}
        names = {
            pattern_of(name): name
            for name in sorted(WeightFiles(base.weights, base.revision, may_download=True).names(), reverse=True)
        }
        generation = read_settings(base.weights, base.revision, "generation_config.json")
        return cls(base.settings, generation, precision, processors, sorted(names.values()))

    def to_json(self) -> str:
        return json.dumps(asdict(self))  # As text, since some configs hold Infinity, which strict JSON lacks.

    @classmethod
    def from_json(cls, text: str) -> "Blueprint":
        known = {each.name for each in fields(cls)}
        return cls(**{name: value for name, value in json.loads(text).items() if name in known})


def pattern_of(name: str) -> str:
    """Without the numbers of layers and experts."""
    return re.sub(r"(?<![^.])(layers?|h|blocks?|experts)\.\d+\.", r"\1.#.", name)


@dataclass(frozen=True)
class Origin:
    """The run that weights come from."""

    recipe: Recipe
    blueprint: Blueprint
    base: Base  # Without weights where they were random, or are not at hand.
    tokenizer_files: Mapping[str, bytes]
    trained_stops: tuple[int, ...] = ()
    base_is_random: bool = False
    sample: Sequence[Packed] = ()  # Some of what it was trained on, by which a merge is judged.
    pad_token: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.blueprint.precision]

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The first release did not note them, and nearly every template ends a turn with its tokenizer's."""
        if self.trained_stops or not self.base.setup.first_release:
            return self.trained_stops
        token = json.loads(self.tokenizer_files["tokenizer_config.json"]).get("eos_token")
        found = Tokenizer.from_buffer(self.tokenizer_files["tokenizer.json"]).token_to_id(str(token))
        return () if found is None else (found,)
