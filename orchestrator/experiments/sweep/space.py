"""Turn a recipe's `sweep` section into each trial's settings. Pure."""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping
from functools import cache

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.recipe.choices import Range
from orchestrator.recipe.keys import SETTINGS, affects, setting_of
from orchestrator.recipe.schema import Compute, Recipe, SweepSettings
from orchestrator.recipe.tags import SHARED

MAX_TRIALS = 200
EVAL_FRACTION = 0.05
EVALUATIONS = 4
_DRAWS_PER_TRIAL = 20  # Draws that repeat an earlier one are thrown away.

Values = dict[str, str]


def section_of(recipe: Recipe) -> SweepSettings:
    """The recipe's `sweep` section, checked."""
    if recipe.sweep is None:
        raise InputError(
            "The recipe has no sweep section. Add one, like:\n"
            "sweep:\n  parameters:\n    train.learning_rate: [1e-4, 3e-4, 1e-3]"
        )
    for key, choices in recipe.sweep.parameters.items():
        if not setting_of(key) or key == "env":
            leaves = [leaf for leaf in SETTINGS if leaf != "env"]
            by_leaf = next((f" Did you mean {leaf}?" for leaf in leaves if leaf.endswith(f".{key}")), "")
            hint = by_leaf or did_you_mean(key, leaves) or " Write it whole, like train.learning_rate."
            raise InputError(f"sweep.parameters: {key:.80} is not a setting.{hint}")
        if SHARED in affects(key):
            raise InputError(f"sweep.parameters: {key} is the same for all trials, and cannot be swept.")
        if isinstance(choices, Range) and not recipe.sweep.trials:
            raise InputError(f"sweep.parameters: {key} is a range, so set sweep.trials to the number of draws.")
    return recipe.sweep


def count(section: SweepSettings) -> int:
    """How many trials are asked for, without making them."""
    return int(min(_grid_size(section), section.trials or math.inf))


def draw(section: SweepSettings, seed: int) -> Iterator[Values]:
    """The whole grid, or `trials` different random points of a bigger one."""
    if _grid_size(section) <= count(section):
        lists = (_texts(choices) for choices in section.parameters.values() if not isinstance(choices, Range))
        yield from (dict(zip(section.parameters, point, strict=True)) for point in itertools.product(*lists))
        return
    chance, seen = random.Random(seed), set()
    for _ in range(count(section) * _DRAWS_PER_TRIAL):
        values = {
            key: _from_range(key, choices, chance) if isinstance(choices, Range) else chance.choice(_texts(choices))
            for key, choices in section.parameters.items()
        }
        if (point := tuple(values.values())) not in seen:
            seen.add(point)
            yield values
            if len(seen) == count(section):
                return


def as_sets(values: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def shortening(recipe: Recipe, section: SweepSettings, whole_steps: int | None = None) -> list[str]:
    """The `--set` options that make a trial of a recipe, whose run has `whole_steps`. A swept key keeps its value."""
    train = recipe.train
    settings: dict[str, object] = {
        "sweep": "null",
        "eval": "null",
        "compute.market": "spot" if recipe.compute.market == "spot" else "auto",
        "compute.spot_max_hours": Compute().spot_max_hours,
        "notify.webhook": "null",
        "train.early_stop": "null",
        "checkpoint.keep": 1,
        "checkpoint.keep_every_steps": "null",
    }
    if recipe.data and not recipe.command:
        steps = train.steps if "train.steps" in section.parameters else None
        steps = steps or min(section.steps, train.steps or whole_steps or section.steps)
        has_own_evaluation = recipe.data.eval_path or any(each.eval_path for each in recipe.data.mix)
        settings |= {
            "data.sample_rows": min(section.rows, recipe.data.sample_rows or section.rows),
            "data.eval_fraction": recipe.data.eval_fraction or (0.0 if has_own_evaluation else EVAL_FRACTION),
            "train.eval_every_steps": math.ceil(steps / EVALUATIONS),
        }
        if "train.epochs" not in section.parameters:
            settings["train.steps"] = steps
        if train.warmup_steps:  # The same share of the run, or the default share where that is unknown.
            settings["train.warmup_steps"] = round(train.warmup_steps * steps / train.steps) if train.steps else "null"
    return [f"{key}={value}" for key, value in settings.items() if key not in section.parameters]


def _grid_size(section: SweepSettings) -> float:
    if any(isinstance(choices, Range) for choices in section.parameters.values()):
        return math.inf
    return math.prod(len(_texts(choices)) for choices in section.parameters.values() if not isinstance(choices, Range))


def _texts(choices: tuple[str | tuple[str, ...], ...]) -> list[str]:
    return list(dict.fromkeys(choice if isinstance(choice, str) else json.dumps(choice) for choice in choices))


def _from_range(key: str, span: Range, chance: random.Random) -> str:
    # Whole numbers are drawn from half a unit beyond each end, which gives the ends their fair share.
    whole = _takes_whole_numbers(key, span)
    low, high = (span.min - 0.499, span.max + 0.499) if whole else (span.min, span.max)
    value = math.exp(chance.uniform(math.log(low), math.log(high))) if span.log else chance.uniform(low, high)
    if whole:
        return str(round(value))
    digits = 3 + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return f"{min(max(float(f'{value:.{digits}g}'), low), high):.12g}"


@cache
def _takes_whole_numbers(key: str, span: Range) -> bool:
    """By the key's type. An environment variable has none, so it goes by its bounds, 0 to 1 excepted."""
    if not (span.min.is_integer() and span.max.is_integer()):
        return False
    if key.startswith("env."):
        return span.max - span.min > 1
    schema = Recipe.model_json_schema()
    section, _, leaf = key.rpartition(".")
    fields = schema["$defs"][section.capitalize()]["properties"] if section else schema["properties"]
    return any(kind.get("type") == "integer" for kind in fields[leaf].get("anyOf", [fields[leaf]]))
