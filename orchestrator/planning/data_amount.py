"""Finds how much data a plan is for. It is counted if that is quick or already done, and otherwise estimated."""

from contextlib import suppress
from typing import NamedTuple

from orchestrator.data.measurement import estimate_size
from orchestrator.data.preparation import Inputs, Prepared, find_cached, last_prepared, prepare
from orchestrator.data.sources import find_feeds
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer, load_tokenizer
from orchestrator.defaults.model import sequence_room
from orchestrator.defaults.training import derive_settings
from orchestrator.files.folder import LocalFile
from orchestrator.files.hub import is_hub_id
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import count
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DataInfo

COUNT_UP_TO_BYTES = 30_000_000  # A plan prepares local data up to this size, in order to count it exactly.


class DataAmount(NamedTuple):
    info: DataInfo | None  # This is None if the data cannot be read from here.
    spread: tuple[float, float] = (1.0, 1.0)  # The real amount should lie between these multiples of `info`.
    note: str = ""
    problem: str = ""  # This says why a launch would refuse the data.
    longest: int | None = None  # The longest example has this many tokens, if all were counted.


def find_data_amount(recipe: Recipe) -> DataAmount:
    """Returns the size of the recipe's data. Of remote data, only a sample is downloaded."""
    assert recipe.data
    paths = (path for source in recipe.data.sources for path in (source.path, source.eval_path) if path)
    is_local = not any("://" in path or is_hub_id(path) for path in paths)
    if not is_local and (info := last_prepared(recipe)):
        return DataAmount(info)
    try:
        feeds, tokenizer = find_feeds(recipe.data, lambda note: None), None
        with suppress(OrchError):
            tokenizer = load_tokenizer(recipe)
        files = [file for feed in feeds for file in (*feed.train, *feed.held_out)]
        if tokenizer and all(isinstance(file, LocalFile) for file in files):
            if sum(file.size() for file in files) <= COUNT_UP_TO_BYTES and not _has_large_images(recipe, tokenizer):
                return _counted(prepare(recipe))
            if last_prepared(recipe) and (prepared := find_cached(recipe, Inputs.of(recipe).key())):
                return _counted(prepared)
        inputs = Inputs.of(recipe).with_derived_settings() if tokenizer else None
        data = inputs.data if inputs else derive_settings(recipe, None).recipe.data
        assert data
        size = estimate_size(data, inputs.feeds if inputs else feeds, tokenizer, recipe.training.objective)
    except OrchError as error:
        cause = str(error).splitlines()[0]
        effect = "The limits alone give the length" if recipe.train.has_auto_steps else "There is no total"
        return DataAmount(None, note=f"{effect}, as the data's size is not known. {cause}")
    tokens, basis = size.info.tokens, "" if tokenizer else ", at four characters a token for want of the tokenizer"
    note = (
        f"The data is about {count(tokens)} tokens ({count(tokens * size.low)} to {count(tokens * size.high)}), "
        f"from its files' sizes and {size.sampled_rows:,} of its rows{basis}. `orch data RECIPE` counts them."
    )
    info = size.info.replace(derived=inputs.derived if inputs else ())
    return DataAmount(info, (size.low, size.high), note, inputs.length_refusal(size.too_long) if inputs else "")


def _has_large_images(recipe: Recipe, tokenizer: ModelTokenizer) -> bool:
    """Returns whether the rows name more images than a plan has the time to decode, judging by a sample."""
    if isinstance(tokenizer.image_processor, str):
        return False
    inputs, longest = Inputs.of(recipe), sequence_room(recipe).example
    data = inputs.data.model_copy(update={"seq_len": inputs.data.seq_len or longest})
    images = estimate_size(data, inputs.feeds, tokenizer, recipe.training.objective).info.images
    return bool(images and images.stored_bytes > COUNT_UP_TO_BYTES)


def _counted(prepared: Prepared) -> DataAmount:
    return DataAmount(prepared.info, problem=prepared.summary.problem, longest=prepared.summary.longest)
