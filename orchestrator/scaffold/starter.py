"""Write a commented recipe for the user's own model and data."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import yaml

from orchestrator.data.preparation import prepare
from orchestrator.files import hub
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.config import model_config
from orchestrator.recipe.load import name_for, override
from orchestrator.recipe.schema import Recipe
from orchestrator.scaffold.files import check_does_not_exist, write_recipe

_TEMPLATE = Path(__file__).with_name("starter.txt")
_SAMPLE_ROWS = 200
_LORA = """
lora:
  rank: 16                      # higher learns more, and takes more memory
"""
_OBJECTIVES = {
    "dpo": """objective: dpo

dpo:
  loss: sigmoid                 # sigmoid | ipo | simpo | orpo
""",
    "kto": "objective: kto                  # each row needs a column called label, which is true or false\n",
    "grpo": """objective: grpo

grpo:
  reward: $reward
  samples: 8                    # answers to each prompt
  max_new_tokens: 256           # a longer answer is cut off, and a metric counts it as wrong
""",
    "distill": """objective: distill

distill:
  teacher: $teacher
  max_new_tokens: 256           # a longer answer is cut off
""",
}


@dataclass(frozen=True)
class Starter:
    files: list[Path]
    # This says how the first rows were read. It is None if they were not tried, or could not be read.
    read_as: str | None
    warnings: list[str]


def write_starter(path: Path, model: str, data: str, method: str, sets: Sequence[str] = ()) -> Starter:
    """Writes the recipe. `sets` choose its objective, as `--set` would.

    A model or data that cannot be read only gives a warning, since the fix belongs in the recipe.
    """
    check_does_not_exist(path)
    model, data = (os.path.abspath(place) if os.path.exists(place) else place for place in (model, data))
    recipe = override(Recipe(name=name_for(path)), [f"model={model}", f"data.path={data}", f"method={method}", *sets])
    if not recipe.model or not recipe.data or not recipe.data.path:
        raise InputError("Give both --model and --data.")
    for flag, location in (("--model", recipe.model), ("--data", recipe.data.path)):
        if os.path.isabs(location) and not os.path.exists(location):
            raise InputError(f"{flag}: there is no file or folder {location}.")
    read_as, warnings = None, []
    try:
        model_config(recipe)  # This raises if the model cannot be read.
        if os.path.isabs(recipe.data.path):
            sample = override(recipe, [f"data.max_rows={_SAMPLE_ROWS}"])
            read_as = "; ".join(prepare(sample).summary.shapes)
    except OrchError as error:
        warnings.append(str(error))
    text = Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        file=shlex.quote(path.name) if path.name.isprintable() else "RECIPE",
        run=recipe.name,
        name=_scalar(recipe.name),
        model=_scalar(location_for_recipe(path, recipe.model)),
        method=f"{recipe.training.name.split()[0]:<22}",
        data=_scalar(location_for_recipe(path, recipe.data.path)),
        objective=_objective_settings(path, recipe),
        lora=_LORA if recipe.training.adapter else "",
    )
    return Starter(write_recipe(path, text, {}), read_as, warnings)


def _objective_settings(path: Path, recipe: Recipe) -> str:
    """Returns the recipe's lines for any objective but the default."""
    rewards = [
        f"{location_for_recipe(path, reward.file)}:{reward.name}" if reward.file else reward.name
        for reward in recipe.grpo.reward
    ]
    teacher = str(recipe.distill.teacher)
    return Template(_OBJECTIVES.get(recipe.objective, "")).substitute(
        reward=_scalar(rewards[0]) if len(rewards) == 1 else f"[{', '.join(map(_scalar, rewards))}]",
        teacher=_scalar(location_for_recipe(path, teacher) if os.path.isabs(teacher) else teacher),
    )


def location_for_recipe(recipe: Path, location: str) -> str:
    """Returns a location as the recipe should name it: relative if it is near, so both can be moved together."""
    if "://" in location or hub.is_hub_id(location):
        return location
    try:
        relative = Path(os.path.relpath(location, recipe.resolve().parent)).as_posix()
    # The location is on another drive.
    except ValueError:
        return location
    return location if relative.startswith("../../") else re.sub("^~", "./~", relative)


def _scalar(text: str) -> str:
    """Returns the text as a YAML scalar, quoted if need be."""
    return yaml.safe_dump([text], default_flow_style=True, allow_unicode=True, width=10**6).strip()[1:-1]
