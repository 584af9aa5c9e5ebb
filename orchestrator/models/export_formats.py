"""The table of the formats in which a trained model can be exported. It is read where torch is not installed.

A new format is one line in `EXPORT_FORMATS` and one module in `trainers/export/formats/`.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from orchestrator.messages.errors import InputError
from orchestrator.recipe.training import Training


class MadeFrom(Enum):
    """The weights from which a format is made."""

    ADAPTER = auto()  # Only a run that trained an adapter can be exported in such a format.
    WHOLE_MODEL = auto()  # Any run can be exported in such a format, since an adapter can be merged into its base.


@dataclass(frozen=True)
class CardText:
    """What a model card says about a format. The texts have the fields `{run}`, `{name}` and `{type}`."""

    library: str  # This is the `library_name` in the card's metadata.
    usage: str
    usage_with_new_tokens: str | None = None  # This text replaces `usage` if the run enlarged the vocabulary.


@dataclass(frozen=True)
class ExportFormat:
    """One format of export. `trainers.export.formats` says what its `module` must provide."""

    name: str
    module: str
    made_from: MadeFrom
    card: CardText
    is_delivered: bool = False  # The trainer writes this format at the end of a run that trained `made_from`.
    weight_type: str = ""  # This is one of `GGUF_BITS`, for a format whose weights can be quantised.

    @property
    def full_name(self) -> str:
        """The name from which `format_named` returns this format with its type of weights."""
        return f"{self.name}:{self.weight_type}" if self.weight_type else self.name

    def accepts(self, training: Training) -> bool:
        """Returns whether a run that trained in this way can be exported in this format."""
        return training.adapter or self.made_from is MadeFrom.WHOLE_MODEL

    def needs_merge(self, training: Training) -> bool:
        """Returns whether the run's adapter must be merged into its base to make this format."""
        return training.adapter and self.made_from is MadeFrom.WHOLE_MODEL

    def can_copy_output(self, training: Training) -> bool:
        """Returns whether the output that a finished run delivered is already in this format."""
        return self.is_delivered and not self.needs_merge(training)


_LOAD_PIPELINE = """\
from transformers import pipeline

generate = pipeline("text-generation", model="{name}", tokenizer="{name}")"""
_LOAD_ADAPTER_WITH_NEW_TOKENS = """\
from peft import AutoPeftModelForCausalLM
from transformers import pipeline

model = AutoPeftModelForCausalLM.from_pretrained("{name}")  # It gives the base rows for the new tokens.
generate = pipeline("text-generation", model=model, tokenizer="{name}")"""
_GENERATE = 'print(generate([{{"role": "user", "content": "Hello!"}}])[0]["generated_text"][-1]["content"])'
# The card advises a merge, since vLLM refuses an adapter with DoRA, with new tokens or, by default, of a rank over 16.
_SERVE_MERGED = "`vllm serve DIR`, after `orch export {run} DIR --merge`"


def _python_usage(loading: str, server: str) -> str:
    example = f"```python\n{loading}\n{_GENERATE}\n```\n"
    return f"{example}\n`orch serve {{run}}` serves it with OpenAI's API. So does {server}.\n"


_PEFT_CARD = CardText(
    "peft", _python_usage(_LOAD_PIPELINE, _SERVE_MERGED), _python_usage(_LOAD_ADAPTER_WITH_NEW_TOKENS, _SERVE_MERGED)
)
_MODEL_CARD = CardText("transformers", _python_usage(_LOAD_PIPELINE, "`vllm serve {name}`"))

# This replaces the example of any format for a run that trained on images.
USAGE_WITH_IMAGES = """\
```python
from transformers import pipeline

generate = pipeline("image-text-to-text", model="{name}", processor="{name}")  # It needs torchvision.
content = [{{"type": "image", "path": "photo.jpg"}}, {{"type": "text", "text": "What is this?"}}]
print(generate(text=[{{"role": "user", "content": content}}])[0]["generated_text"][-1]["content"])
```

This folder's processor scales images as training did. `orch serve {run}` serves it with OpenAI's API.
"""

_GGUF_CARD = CardText(
    "gguf",
    "```sh\nollama create {run} && ollama run {run}\nllama-server --model {run}-{type}.gguf\n```\n\n"
    "Run them in this folder, whose `Modelfile` has the chat template for Ollama.\n",
)

# These are the types of weights in a GGUF file, with about how many bits each takes for a parameter.
GGUF_BITS = {
    "f32": 32.0,
    "bf16": 16.0,
    "f16": 16.0,
    "q8_0": 8.5,
    "q6_k": 6.6,
    "q5_k_m": 5.8,
    "q5_k_s": 5.6,
    "q4_k_m": 5.0,
    "q4_k_s": 4.8,
    "q4_0": 4.7,
    "q3_k_l": 4.4,
    "q3_k_m": 4.1,
    "q3_k_s": 3.7,
    "q2_k": 3.2,
}
GGUF = ExportFormat("gguf", "trainers.export.formats.gguf", MadeFrom.WHOLE_MODEL, _GGUF_CARD, weight_type="q8_0")

EXPORT_FORMATS = [
    ExportFormat("peft", "trainers.export.formats.adapter", MadeFrom.ADAPTER, _PEFT_CARD, is_delivered=True),
    ExportFormat("transformers", "trainers.export.formats.model", MadeFrom.WHOLE_MODEL, _MODEL_CARD, is_delivered=True),
    GGUF,
]


def format_named(name: str) -> ExportFormat:
    """Returns a format of the table. A name like `gguf:q4_k_m` also chooses the type of its weights."""
    if name.startswith(f"{GGUF.name}:"):
        if (weight_type := name.partition(":")[2].lower()) not in GGUF_BITS:
            raise InputError(f"{weight_type or 'Nothing'} is not a type for GGUF. Use one of: {', '.join(GGUF_BITS)}.")
        return replace(GGUF, weight_type=weight_type)
    if export_format := next((known for known in EXPORT_FORMATS if known.name == name), None):
        return export_format
    names = ", ".join(known.name for known in EXPORT_FORMATS)
    raise InputError(f"{name} is not a format of export. Use one of: {names}.")


def default_format(training: Training, *, merge: bool = False) -> ExportFormat:
    """Returns the format that the trainer delivers, or with `merge` always the whole transformers model."""
    return format_named("peft" if training.adapter and not merge else "transformers")
