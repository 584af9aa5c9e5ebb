"""The few facts about a model that derived settings depend on."""

from contextlib import suppress
from typing import NamedTuple

from orchestrator.defaults.sequences import USUAL_SEQ_LEN, Room
from orchestrator.messages.errors import OrchError
from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import Settings, can_pack, positions, read_settings
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.support import text_settings, text_support
from orchestrator.recipe.schema import Recipe

# This is the context of a model whose config gives none, and the longest piece of plain text in fine-tuning.
_LONG_TOKENS = 8192
# A derived length stops here, since the time to render a conversation grows with the square of its length.
_MAX_TOKENS = 131_072


class ModelFacts(NamedTuple):
    """A zero means that the model's config does not give the value."""

    width: int = 0  # This is the hidden size.
    positions: int = 0  # This is the context length in tokens.
    has_adaptable_experts: bool = False


def model_facts(recipe: Recipe) -> ModelFacts:
    """Returns the facts, or zeros if the model cannot be read.

    A launch refuses such a model, and `orch data` goes on.
    """
    with suppress(OrchError):
        if config := _config(recipe):
            text_config = text_settings(config)
            dimensions = Dimensions(text_config, str(recipe.model))
            # On any other experts, adapters would have to be added to a copy of the weights.
            is_grouped = can_pack(config) or text_support(config)[1].grouped_experts
            return ModelFacts(
                dimensions.find("hidden"),
                max(positions(text_config) or 0, recipe.extend_context or 0),
                dimensions.find("experts") > 1 and is_grouped,
            )
    return ModelFacts()


def sequence_room(recipe: Recipe) -> Room:
    """Returns the limits on a derived `data.seq_len` for the recipe's model."""
    context = min(model_facts(recipe).positions or _LONG_TOKENS + recipe.new_tokens, _MAX_TOKENS + recipe.new_tokens)
    context = max(2, context - recipe.new_tokens)
    return Room(context, min(context, USUAL_SEQ_LEN if recipe.training.from_scratch else _LONG_TOKENS))


def _config(recipe: Recipe) -> Settings | None:
    return (builtin_config(recipe.model) or read_settings(recipe.model, recipe.revision)) if recipe.model else None
