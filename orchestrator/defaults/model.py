"""What the defaults need to know of a model."""

from contextlib import suppress
from typing import NamedTuple

from orchestrator.defaults.sequences import USUAL_TOKENS, Room
from orchestrator.messages.errors import OrchError
from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import Settings, can_pack, positions, read_settings
from orchestrator.models.dimensions import Dimensions
from orchestrator.models.support import text_settings
from orchestrator.recipe.schema import Recipe

_LONG_TOKENS = 8192
_MOST_TOKENS = 131_072  # Rendering a conversation takes time with the square of its length.


class ModelFacts(NamedTuple):
    """A zero stands for what its config does not say."""

    width: int = 0
    positions: int = 0
    has_adaptable_experts: bool = False


def facts_of(recipe: Recipe) -> ModelFacts:
    """A model that cannot be read has none. A launch refuses it, and `orch data` can do without."""
    with suppress(OrchError):
        if config := _config(recipe):
            text = text_settings(config)
            keys = Dimensions(text, str(recipe.model))
            # Adapters on experts are tested for the architectures that the trainer packs.
            return ModelFacts(keys.find("hidden"), positions(text) or 0, keys.find("experts") > 1 and can_pack(config))
    return ModelFacts()


def room_of(recipe: Recipe) -> Room:
    context = min(facts_of(recipe).positions or _LONG_TOKENS, _MOST_TOKENS)
    return Room(context, min(context, USUAL_TOKENS if recipe.training.from_scratch else _LONG_TOKENS))


def _config(recipe: Recipe) -> Settings | None:
    return (builtin_config(recipe.model) or read_settings(recipe.model, recipe.revision)) if recipe.model else None
