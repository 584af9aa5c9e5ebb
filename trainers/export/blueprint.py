"""Describes what an export needs besides the trained weights: the base model's settings and the run's details."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from tokenizers import Tokenizer

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.models.config import read_settings
from orchestrator.models.weights import WeightFiles
from orchestrator.recipe.schema import Precision, Recipe
from trainers.train.hardware import DTYPES
from trainers.train.modeling.base import Base

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Blueprint:
    """The base model's settings and tensor names, as recorded at training time.

    Every checkpoint stores a copy, so an export needs the base's own files only for weights that were not trained.
    """

    config: dict[str, Any]
    generation: dict[str, Any] | None
    precision: Precision
    processors: dict[str, dict[str, Any]] = field(default_factory=dict)  # The keys are file names.
    # This holds one tensor name from the base's files for each pattern (see `pattern_of`).
    names: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, base: Base, precision: Precision) -> "Blueprint":
        """Reads the blueprint from the base's files. A base without weights has only its config."""
        if not base.weights:
            return cls(base.settings, None, precision)
        processor_files = {name: read_settings(base.weights, base.revision, name) for name in _PROCESSOR_FILES}
        # A processor's own chat template would replace the template that the model was trained with.
        processors = {
            file: {key: value for key, value in settings.items() if key != "chat_template"}
            for file, settings in processor_files.items()
            if settings
        }
        names = {
            pattern_of(name): name
            for name in sorted(WeightFiles(base.weights, base.revision, may_download=True).names(), reverse=True)
        }
        generation = read_settings(base.weights, base.revision, "generation_config.json")
        return cls(base.settings, generation, precision, processors, sorted(names.values()))

    def to_json(self) -> str:
        """Returns the blueprint as JSON text.

        A checkpoint stores this text as one string, since some configs hold Infinity, which strict JSON lacks.
        """
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Blueprint":
        known = {declared.name for declared in fields(cls)}
        return cls(**{name: value for name, value in json.loads(text).items() if name in known})


def pattern_of(name: str) -> str:
    """Returns a tensor's name with the numbers of layers and experts replaced by `#`."""
    return re.sub(r"(?<![^.])(layers?|h|blocks?|experts)\.\d+\.", r"\1.#.", name)


@dataclass(frozen=True)
class Origin:
    """Everything that an export needs to know about the run that trained the weights."""

    recipe: Recipe
    blueprint: Blueprint
    base: Base  # The base has no weights if they were random, or have not been downloaded.
    tokenizer_files: Mapping[str, bytes]
    trained_stop_tokens: tuple[int, ...] = ()
    base_is_random: bool = False
    # A merge is checked on these training sequences, which also show whether the run trained reasoning.
    sample: Sequence[PackedSequence] = ()
    held_out: Sequence[PackedSequence] = ()  # What quantising loses is measured on these, or else on `sample`.
    weight_type: str = ""  # This is the format's type of weights, if it has several.
    pad_token: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.blueprint.precision]

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end an answer.

        The first release did not record them. For its runs this is the tokenizer's EOS token, with which nearly every
        chat template ends a turn.
        """
        if self.trained_stop_tokens or not self.base.setup.first_release:
            return self.trained_stop_tokens
        token = json.loads(self.tokenizer_files["tokenizer_config.json"]).get("eos_token")
        token_id = Tokenizer.from_buffer(self.tokenizer_files["tokenizer.json"]).token_to_id(str(token))
        return () if token_id is None else (token_id,)
