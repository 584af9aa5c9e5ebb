"""Find a recipe's prepared data in the cache or in the store, or else prepare it on this computer."""

import math
from collections.abc import Callable
from contextlib import suppress

from orchestrator.data import remote
from orchestrator.data.measurement import estimate_size
from orchestrator.data.preparation import Inputs, Prepared, find_cached, prepare_anew, record_last_prepared
from orchestrator.data.prepared.build import Progress
from orchestrator.data.process_pool import usable_cores
from orchestrator.data.tokenizing.stream import FEW_ROWS
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import count, duration, size
from orchestrator.recipe.schema import Recipe
from orchestrator.storage.base import Store

ADVISE_REMOTE_FROM_S = 900.0  # A preparation that takes this long here is better done on a rented machine.
ESTIMATE_FROM_BYTES = 100_000_000  # The time to prepare less data than this is not worth estimating.
_DOWNLOAD_BYTES_PER_S = 10_000_000


def find_or_prepare(recipe: Recipe, store: Store | None, progress: Progress, advise: Callable[[str], None]) -> Prepared:
    """Returns the prepared data. Before a long preparation, `advise` gets a message that suggests a rented machine."""
    inputs = Inputs.of(recipe, progress)
    key = inputs.key()
    if prepared := find_cached(recipe, key):
        return prepared
    if store and (prepared := remote.find_remote(store, remote.run_name(key))):
        record_last_prepared(recipe, prepared.info)
        return prepared
    # If the estimate fails, the preparation reports the same error.
    with suppress(OrchError):
        if advice := _advice(inputs):
            advise(advice)
    return prepare_anew(recipe, inputs, key, progress)


def _advice(inputs: Inputs) -> str:
    """Returns the suggestion to prepare on a rented machine, or "" if this computer will be quick enough."""
    large_feeds = [feed for feed in inputs.feeds if (feed.source.max_rows or math.inf) > FEW_ROWS]
    if sum(file.size() for feed in large_feeds for file in feed.train) < ESTIMATE_FROM_BYTES:
        return ""
    estimate = estimate_size(inputs.with_derived_settings().data, inputs.feeds, inputs.tokenizer, inputs.objective)
    seconds = max(estimate.core_s / usable_cores(), estimate.remote_bytes / _DOWNLOAD_BYTES_PER_S)
    if seconds < ADVISE_REMOTE_FROM_S or estimate.has_image_files:
        return ""
    download = f" and download {size(estimate.remote_bytes)}" if estimate.remote_bytes else ""
    return (
        f"Preparing about {count(estimate.info.tokens)} tokens here will take about {duration(seconds)}{download}. "
        "To do it on a rented machine instead, press Ctrl-C and run `orch data RECIPE --remote` with the same --set "
        "options. A launch then finds the result."
    )
