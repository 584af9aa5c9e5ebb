"""The defaults of version 0.2 and earlier, with which the runs and sweeps that those stored go on."""

from typing import Any

from orchestrator.recipe.schema import Recipe

_RATES = {"lora": 2e-4, "qlora": 2e-4, "full": 2e-5, "pretrain": 3e-4}


def with_former_defaults(recipe: Recipe) -> Recipe:
    """An unset warm-up stays unset, since it depends on the steps. The schedule knows the former one."""
    for key, value in former_defaults(recipe).items():
        section, name = key.split(".")
        if getattr(getattr(recipe, section), name) is None:
            recipe = recipe.changed(section, **{name: value})
    return recipe


def former_defaults(recipe: Recipe) -> dict[str, Any]:
    if recipe.command or recipe.data is None:
        return {}
    training = recipe.training
    rate = _RATES[training.name.split()[0]] * (1 / 40 if training.objective.has_reference else 1)
    defaults = {"data.seq_len": 2048, "data.pack": True, "train.batch_size": 8, "train.learning_rate": rate}
    adapter = {"lora.alpha": 2.0 * recipe.lora.rank, "lora.experts": False} if training.adapter else {}
    return defaults | adapter | ({} if recipe.train.steps else {"train.epochs": 1.0})
