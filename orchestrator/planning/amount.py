"""How much data a plan is for: counted where that is quick or done, estimated where it can be read, else unknown."""

from contextlib import suppress
from typing import NamedTuple

from orchestrator.data.files import LocalFile
from orchestrator.data.preparation import Inputs, Prepared, cached, last_prepared, prepare
from orchestrator.data.sizing import estimate_size
from orchestrator.data.sources import find_feeds
from orchestrator.data.tokenizer import load_tokenizer
from orchestrator.defaults.training import settle
from orchestrator.files.hub import is_remote
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import count
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DataInfo

COUNT_UP_TO_BYTES = 30_000_000  # Of data on this computer, which a plan prepares.


class DataAmount(NamedTuple):
    info: DataInfo | None
    spread: tuple[float, float] = (1.0, 1.0)  # The multiples of it between which the real amount should lie.
    note: str = ""
    problem: str = ""  # Why a launch would refuse it.


def find_amount(recipe: Recipe) -> DataAmount:
    """Nothing remote is downloaded but a sample."""
    assert recipe.data
    paths = (path for each in recipe.data.sources for path in (each.path, each.eval_path) if path)
    is_here = not any("://" in path or is_remote(path) for path in paths)
    if not is_here and (info := last_prepared(recipe)):
        return DataAmount(info)
    try:
        feeds, tokenizer = find_feeds(recipe.data, lambda note: None), None
        with suppress(OrchError):
            tokenizer = load_tokenizer(recipe)
        files = [file for feed in feeds for file in (*feed.train, *feed.held_out)]
        if tokenizer and all(isinstance(file, LocalFile) for file in files):
            if sum(file.size() for file in files) <= COUNT_UP_TO_BYTES:
                return _counted(prepare(recipe))
            if last_prepared(recipe) and (prepared := cached(recipe, Inputs.of(recipe).key())):
                return _counted(prepared)
        inputs = Inputs.of(recipe).settled() if tokenizer else None
        data = inputs.data if inputs else settle(recipe, None).recipe.data
        assert data
        size = estimate_size(data, inputs.feeds if inputs else feeds, tokenizer, recipe.training.objective)
    except OrchError as error:
        cause = str(error).splitlines()[0]
        return DataAmount(None, note=f"There is no total, as the data's size is not known. {cause}")
    tokens, basis = size.info.tokens, "" if tokenizer else ", at four characters a token for want of the tokenizer"
    note = (
        f"The data is about {count(tokens)} tokens ({count(tokens * size.low)} to {count(tokens * size.high)}), "
        f"from its files' sizes and {size.sampled_rows:,} of its rows{basis}. `orch data RECIPE` counts them."
    )
    info = size.info.replace(derived=inputs.derived if inputs else ())
    return DataAmount(info, (size.low, size.high), note, inputs.refusal(size.too_long) if inputs else "")


def _counted(prepared: Prepared) -> DataAmount:
    return DataAmount(prepared.info, problem=prepared.summary.problem)
