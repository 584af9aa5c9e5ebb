"""A recipe's data: from the cache, from a preparation on a rented machine, or prepared here and now."""

import math
from collections.abc import Callable
from contextlib import suppress

from orchestrator.data import remote
from orchestrator.data.building import Progress
from orchestrator.data.pool import usable_cores
from orchestrator.data.preparation import Inputs, Prepared, cached, prepare_anew, remember
from orchestrator.data.sizing import estimate_size
from orchestrator.data.stream import FEW_ROWS
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import count, duration, size
from orchestrator.recipe.schema import Recipe
from orchestrator.storage.base import Store

LONG_S = 900.0
WORTH_A_SAMPLE_BYTES = 100_000_000
_DOWNLOAD_BYTES_PER_S = 10_000_000


def obtain(recipe: Recipe, store: Store | None, progress: Progress, advise: Callable[[str], None]) -> Prepared:
    """`advise` is told, before the work begins, if a rented machine would do it much sooner."""
    inputs = Inputs.of(recipe, progress)
    key = inputs.key()
    if prepared := cached(recipe, key):
        return prepared
    if store and (prepared := remote.find_remote(store, remote.run_name(key))):
        remember(recipe, prepared.info)
        return prepared
    with suppress(OrchError):  # The preparation itself says what is wrong.
        if advice := _advice(inputs):
            advise(advice)
    return prepare_anew(recipe, inputs, key, progress)


def _advice(inputs: Inputs) -> str:
    many = [feed for feed in inputs.feeds if (feed.source.max_rows or math.inf) > FEW_ROWS]
    if sum(file.size() for feed in many for file in feed.train) < WORTH_A_SAMPLE_BYTES:
        return ""
    found = estimate_size(inputs.settled().data, inputs.feeds, inputs.tokenizer, inputs.objective)
    seconds = max(found.core_s / usable_cores(), found.remote_bytes / _DOWNLOAD_BYTES_PER_S)
    if seconds < LONG_S:
        return ""
    download = f" and download {size(found.remote_bytes)}" if found.remote_bytes else ""
    return (
        f"Preparing about {count(found.info.tokens)} tokens here will take about {duration(seconds)}{download}. "
        "To do it on a rented machine instead, press Ctrl-C and run `orch data RECIPE --remote` with the same --set "
        "options. A launch then finds the result."
    )
