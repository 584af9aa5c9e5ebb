"""Recognise another tool's file, convert it, check that the result loads as a recipe, and write the recipe."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.messages.errors import InputError
from orchestrator.planning.data_amount import find_data_amount
from orchestrator.recipe import document
from orchestrator.recipe.load import Tool, detect_other_tool, name_for, parse_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.scaffold.files import check_does_not_exist, write_recipe
from orchestrator.scaffold.importing import axolotl, llama_factory, skypilot
from orchestrator.scaffold.importing.conversion import Conversion
from orchestrator.scaffold.starter import location_for_recipe
from orchestrator.text.cleaning import redact_secrets
from orchestrator.text.decoding import read_text

_CONVERTERS = {"axolotl": axolotl.convert, "LLaMA-Factory": llama_factory.convert, "SkyPilot": skypilot.convert}
_PATH_KEYS = ("model", "workdir", "start.adapter", "data.path", "data.eval_path", "data.chat_template")


@dataclass(frozen=True)
class Imported:
    tool: Tool
    files: list[Path]
    replaced: list[str]  # These notes say what orch does differently.
    left_out: list[str]  # These keys were not carried over.


def import_recipe(path: Path, imported_file: Path, gpus: int | None = None) -> Imported:
    """Writes a recipe at `path`. `gpus` is how many GPUs the other tool ran on, which its global batch depends on."""
    check_does_not_exist(path)
    # This read enforces the limits on size, before PyYAML loads the file below.
    settings = document.read(imported_file).value
    if not (isinstance(settings, dict) and (tool := detect_other_tool(settings))):
        raise InputError(
            f"{imported_file} is not a file for axolotl, LLaMA-Factory or SkyPilot, which orch can import."
        )
    try:
        conversion = Conversion(
            yaml.safe_load(read_text(imported_file, "the file", document.MAX_BYTES)), imported_file, gpus
        )
        conversion.set("name", name_for(path), "")
        _CONVERTERS[tool](conversion)
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{imported_file} has a value that {tool} would not take either: {redact_secrets(repr(error)):.200}"
        ) from error
    if conversion.refusals:
        lines = [
            f"A recipe would train something else than {imported_file} does:",
            *map(redact_secrets, conversion.refusals),
        ]
        raise InputError("\n  ".join(lines))
    conversion.account_for_the_rest()
    conversion.notes, conversion.left_out = (
        [*map(redact_secrets, conversion.notes)],
        [*map(redact_secrets, conversion.left_out)],
    )
    _set_data_sources(conversion)
    if conversion.held_out_rows:
        _hold_out_a_share(conversion, *conversion.held_out_rows)
    for key in conversion.settings.keys() & set(_PATH_KEYS):
        if Path(value := conversion.settings[key][0]).is_absolute():
            conversion.settings[key] = location_for_recipe(path, value), conversion.settings[key][1]
    for source in conversion.sources:
        source["path"] = (
            location_for_recipe(path, source["path"]) if Path(source["path"]).is_absolute() else source["path"]
        )
    text = conversion.to_yaml(f"From {imported_file.name}, for {tool}. Beside each key is the one that it was.")
    parse_recipe(text, f"the recipe made of {imported_file}", path.resolve().parent)
    return Imported(
        tool,
        write_recipe(path, text, conversion.extra_files),
        list(dict.fromkeys(conversion.notes)),
        conversion.left_out,
    )


def _set_data_sources(conversion: Conversion) -> None:
    """Sets the recipe's data: the keys of `data` for one data set, or `data.mix` for several."""
    if len(conversion.sources) == 1:
        limit = conversion.settings.get("data.max_rows", (None,))[0]
        for key, value in conversion.sources[0].items():
            if key != "weight":
                conversion.set(
                    f"data.{key}", min(value, limit) if key == "max_rows" and limit else value, "its data set"
                )
    elif conversion.sources:
        weighed = all("weight" in source for source in conversion.sources)
        # The other tools concatenate data sets. A mixture does the same if each is weighted by its size.
        for source in () if weighed else conversion.sources:
            source["weight"] = _measure_source(conversion, source, "joins several data sets").sequences
        conversion.set(
            "data.mix", conversion.sources, "its data sets" if weighed else "weighed by their sizes, as if joined"
        )


def _hold_out_a_share(conversion: Conversion, wanted: int, key: str) -> None:
    """Converts a number of held-out rows to `data.eval_fraction`."""
    rows = sum(_measure_source(conversion, source, "holds out a number of rows").rows for source in conversion.sources)
    conversion.set("data.eval_fraction", float(f"{wanted / rows:.3g}"), f"{key}: {wanted:,} of {rows:,} rows")


def _measure_source(conversion: Conversion, source: dict[str, Any], why: str) -> DataInfo:
    """Measures one data set under the recipe's settings. `why` says in an error why its size is needed."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in conversion.extra_files.items():
            Path(folder, name).write_bytes(content)
        alone = Conversion({}, conversion.file, settings=dict(conversion.settings), sources=[source])
        alone.settings.pop("data.mix", None)
        _set_data_sources(alone)
        for key in ("data.eval_path", "data.eval_split", "train.early_stop"):
            alone.settings.pop(key, None)
        recipe: Recipe = parse_recipe(alone.to_yaml(""), f"the recipe made of {conversion.file}", Path(folder))
        amount = find_data_amount(recipe)
    if amount.info is None:
        raise InputError(f"{conversion.file} {why}, so orch must measure {source['path']}. {amount.note}")
    return amount.info
