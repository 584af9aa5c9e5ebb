"""The table of the formats in which a trained model can be exported. It is read where torch is not installed.

A new format is one line in `EXPORT_FORMATS` and one module in `trainers/export/formats/`.
"""

from dataclasses import dataclass
from enum import Enum, auto

from orchestrator.messages.errors import InputError
from orchestrator.recipe.training import Training


class MadeFrom(Enum):
    """The weights from which a format is made."""

    ADAPTER = auto()  # Only a run that trained an adapter can be exported in such a format.
    WHOLE_MODEL = auto()  # Any run can be exported in such a format, since an adapter can be merged into its base.


@dataclass(frozen=True)
class CardText:
    """What a model card says about a format. The texts are templates, with the fields `{run}` and `{name}`."""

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

EXPORT_FORMATS = [
    ExportFormat("peft", "trainers.export.formats.adapter", MadeFrom.ADAPTER, _PEFT_CARD, is_delivered=True),
    ExportFormat("transformers", "trainers.export.formats.model", MadeFrom.WHOLE_MODEL, _MODEL_CARD, is_delivered=True),
]


def format_named(name: str) -> ExportFormat:
    if export_format := next((known for known in EXPORT_FORMATS if known.name == name), None):
        return export_format
    names = ", ".join(known.name for known in EXPORT_FORMATS)
    raise InputError(f"{name} is not a format of export. Use one of: {names}.")


def default_format(training: Training, *, merge: bool = False) -> ExportFormat:
    """Returns the format that the trainer delivers, or with `merge` always the whole transformers model."""
    return format_named("peft" if training.adapter and not merge else "transformers")
