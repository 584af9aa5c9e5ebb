"""Turns a recipe's `sweep` section into each trial's settings. Nothing here reads a file or the store."""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping
from functools import cache

from orchestrator.messages.errors import InputError, did_you_mean
from orchestrator.recipe.keys import SETTINGS, affects, setting_of
from orchestrator.recipe.schema import Compute, Recipe, SweepSettings
from orchestrator.recipe.tags import SCALE, SHARED
from orchestrator.recipe.values import Range

MAX_TRIALS = 200
EVAL_FRACTION = 0.05
_EVALUATIONS_PER_TRIAL = 4
_DRAWS_PER_TRIAL = 20  # Draws that repeat an earlier one are thrown away.
_SCALED_BY_BETA = ("ipo", "orpo")

Values = dict[str, str]


def section_of(recipe: Recipe) -> SweepSettings:
    """Returns the recipe's `sweep` section. Raises InputError if it is missing, or names keys that cannot be swept."""
    if recipe.sweep is None:
        raise InputError(
            "The recipe has no sweep section. Add one, like:\n"
            "sweep:\n  parameters:\n    train.learning_rate: [1e-4, 3e-4, 1e-3]"
        )
    for key, choices in recipe.sweep.parameters.items():
        if not setting_of(key) or key == "env":
            settings = [setting for setting in SETTINGS if setting != "env"]
            suffix_hint = next((f" Did you mean {setting}?" for setting in settings if setting.endswith(f".{key}")), "")
            hint = suffix_hint or did_you_mean(key, settings) or " Write it whole, like train.learning_rate."
            raise InputError(f"sweep.parameters: {key:.80} is not a setting.{hint}")
        if SHARED in affects(key):
            raise InputError(f"sweep.parameters: {key} is the same for all trials, and cannot be swept.")
        if SCALE in affects(key) or (key == "dpo.beta" and recipe.dpo.loss in _SCALED_BY_BETA):
            raise InputError(
                f"sweep.parameters: {key} changes what the held-out loss measures, so its trials could not be ranked. "
                "Launch a run for each value, and compare them with `orch eval`."
            )
        if isinstance(choices, Range) and not recipe.sweep.trials:
            raise InputError(f"sweep.parameters: {key} is a range, so set sweep.trials to the number of draws.")
    return recipe.sweep


def count(section: SweepSettings) -> int:
    """Returns the number of trials, without drawing them."""
    return int(min(_grid_size(section), section.trials or math.inf))


def draw(section: SweepSettings, seed: int) -> Iterator[Values]:
    """Yields each trial's values: the whole grid, or `sweep.trials` distinct random points of a larger space."""
    if _grid_size(section) <= count(section):
        lists = (_texts(choices) for choices in section.parameters.values() if not isinstance(choices, Range))
        yield from (dict(zip(section.parameters, point, strict=True)) for point in itertools.product(*lists))
        return
    rng, seen = random.Random(seed), set()
    for _ in range(count(section) * _DRAWS_PER_TRIAL):
        values = {
            key: _from_range(key, choices, rng) if isinstance(choices, Range) else rng.choice(_texts(choices))
            for key, choices in section.parameters.items()
        }
        if (point := tuple(values.values())) not in seen:
            seen.add(point)
            yield values
            if len(seen) == count(section):
                return


def as_sets(values: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def trial_sets(recipe: Recipe, section: SweepSettings, full_steps: int | None = None) -> list[str]:
    """Returns the `--set` values that turn a recipe into a short trial. A swept key keeps its value.

    `full_steps` is the length of the full run, if that is known.
    """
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
        steps = train.fixed_steps if "train.steps" in section.parameters else None
        steps = steps or min(section.steps, train.fixed_steps or full_steps or section.steps)
        has_own_evaluation = recipe.data.eval_path or any(source.eval_path for source in recipe.data.mix)
        settings |= {
            "data.sample_rows": min(section.rows, recipe.data.sample_rows or section.rows),
            "data.eval_fraction": recipe.data.eval_fraction or (0.0 if has_own_evaluation else EVAL_FRACTION),
            "train.eval_every_steps": math.ceil(steps / _EVALUATIONS_PER_TRIAL),
        }
        has_swept_length = section.parameters.keys() & {"train.epochs", "train.tokens"}
        settings |= {"train.steps": "null" if has_swept_length else steps}
        settings |= {"train.tokens": "null", "train.cooldown": "null"}
        # The warm-up keeps its share of the run, or gets the default share if the run's length is unknown.
        if train.warmup_steps:
            known = train.fixed_steps
            settings["train.warmup_steps"] = round(train.warmup_steps * steps / known) if known else "null"
    return [f"{key}={value}" for key, value in settings.items() if key not in section.parameters]


def _grid_size(section: SweepSettings) -> float:
    if any(isinstance(choices, Range) for choices in section.parameters.values()):
        return math.inf
    return math.prod(len(_texts(choices)) for choices in section.parameters.values() if not isinstance(choices, Range))


def _texts(choices: tuple[str | tuple[str, ...], ...]) -> list[str]:
    """Returns the distinct choices, as `--set` takes them."""
    return list(dict.fromkeys(choice if isinstance(choice, str) else json.dumps(choice) for choice in choices))


def _from_range(key: str, span: Range, rng: random.Random) -> str:
    """Draws a value from a range, as text with only a few significant digits."""
    # Whole numbers are drawn from half a unit beyond each end, which gives the ends their fair share.
    is_integer = _takes_whole_numbers(key, span)
    low, high = (span.min - 0.499, span.max + 0.499) if is_integer else (span.min, span.max)
    value = math.exp(rng.uniform(math.log(low), math.log(high))) if span.log else rng.uniform(low, high)
    if is_integer:
        return str(round(value))
    digits = 3 + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return f"{min(max(float(f'{value:.{digits}g}'), low), high):.12g}"


@cache
def _takes_whole_numbers(key: str, span: Range) -> bool:
    """Returns whether a range yields integers, which follows from the key's type.

    An environment variable has no type, so it counts as an integer if its bounds are integers more than 1 apart.
    """
    if not (span.min.is_integer() and span.max.is_integer()):
        return False
    if key.startswith("env."):
        return span.max - span.min > 1
    schema = Recipe.model_json_schema()
    section, _, leaf = key.rpartition(".")
    fields = schema["$defs"][section.capitalize()]["properties"] if section else schema["properties"]
    return any(kind.get("type") == "integer" for kind in fields[leaf].get("anyOf", [fields[leaf]]))
