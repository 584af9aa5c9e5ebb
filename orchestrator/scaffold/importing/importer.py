"""Recognise the file, convert it, check the result as a launch would read it, and write it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.messages.errors import InputError
from orchestrator.planning.amount import find_amount
from orchestrator.recipe import document
from orchestrator.recipe.foreign import Tool, tool_of
from orchestrator.recipe.load import name_for, parse_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.scaffold.files import check_is_free, write_recipe
from orchestrator.scaffold.importing import axolotl, llama_factory, skypilot
from orchestrator.scaffold.importing.conversion import Conversion
from orchestrator.scaffold.starter import seen_from
from orchestrator.text.cleaning import redacted
from orchestrator.text.decoding import read_text

_CONVERTERS = {"axolotl": axolotl.convert, "LLaMA-Factory": llama_factory.convert, "SkyPilot": skypilot.convert}
_PLACES = ("model", "workdir", "start.adapter", "data.path", "data.eval_path", "data.chat_template")


@dataclass(frozen=True)
class Imported:
    tool: Tool
    files: list[Path]
    replaced: list[str]
    left_out: list[str]


def import_recipe(path: Path, theirs: Path, gpus: int | None = None) -> Imported:
    """`gpus` is how many their tool ran on, which its global batch depends on."""
    check_is_free(path)
    settings = document.read(theirs).value  # It holds the file to our limits.
    if not (isinstance(settings, dict) and (tool := tool_of(settings))):
        raise InputError(f"{theirs} is not a file for axolotl, LLaMA-Factory or SkyPilot, which orch can import.")
    try:
        config = Conversion(yaml.safe_load(read_text(theirs, "the file", document.MAX_BYTES)), theirs, gpus)
        config.set("name", name_for(path), "")
        _CONVERTERS[tool](config)
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{theirs} has a value that {tool} would not take either: {redacted(repr(error)):.200}"
        ) from error
    if config.refusals:
        lines = [f"A recipe would train something else than {theirs} does:", *map(redacted, config.refusals)]
        raise InputError("\n  ".join(lines))
    config.account_for_the_rest()
    config.replaced, config.left_out = [*map(redacted, config.replaced)], [*map(redacted, config.left_out)]
    _place_sources(config)
    if config.held_out_rows:
        _hold_out_a_share(config, *config.held_out_rows)
    for key in config.ours.keys() & set(_PLACES):
        if Path(value := config.ours[key][0]).is_absolute():
            config.ours[key] = seen_from(path, value), config.ours[key][1]
    for source in config.sources:
        source["path"] = seen_from(path, source["path"]) if Path(source["path"]).is_absolute() else source["path"]
    text = config.text(f"From {theirs.name}, for {tool}. Beside each key is the one that it was.")
    parse_recipe(text, f"the recipe made of {theirs}", path.resolve().parent)
    return Imported(
        tool, write_recipe(path, text, config.beside), list(dict.fromkeys(config.replaced)), config.left_out
    )


def _place_sources(config: Conversion) -> None:
    if len(config.sources) == 1:
        limit = config.ours.get("data.max_rows", (None,))[0]
        for key, value in config.sources[0].items():
            if key != "weight":
                config.set(f"data.{key}", min(value, limit) if key == "max_rows" and limit else value, "its data set")
    elif config.sources:
        weighed = all("weight" in source for source in config.sources)
        # Their tools join data sets end to end. A mixture does the same where each weighs as much as it holds.
        for source in () if weighed else config.sources:
            source["weight"] = _measured(config, source, "joins several data sets").sequences
        config.set("data.mix", config.sources, "its data sets" if weighed else "weighed by their sizes, as if joined")


def _hold_out_a_share(config: Conversion, wanted: int, key: str) -> None:
    rows = sum(_measured(config, source, "holds out a number of rows").rows for source in config.sources)
    config.set("data.eval_fraction", float(f"{wanted / rows:.3g}"), f"{key}: {wanted:,} of {rows:,} rows")


def _measured(config: Conversion, source: dict[str, Any], why: str) -> DataInfo:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in config.beside.items():
            Path(folder, name).write_bytes(content)
        alone = Conversion({}, config.file, ours=dict(config.ours), sources=[source])
        alone.ours.pop("data.mix", None)
        _place_sources(alone)
        for key in ("data.eval_path", "data.eval_split", "train.early_stop"):
            alone.ours.pop(key, None)
        recipe: Recipe = parse_recipe(alone.text(""), f"the recipe made of {config.file}", Path(folder))
        amount = find_amount(recipe)
    if amount.info is None:
        raise InputError(f"{config.file} {why}, so orch must measure {source['path']}. {amount.note}")
    return amount.info
