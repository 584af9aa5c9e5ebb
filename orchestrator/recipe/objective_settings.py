"""The recipe's sections that belong to one objective each: `dpo`, `kto`, `grpo` and `distill`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from orchestrator.recipe.tags import IF_SET, SCALE, SPEED, TUNING, WEIGHTS, WORK
from orchestrator.recipe.values import Count, Lowercased, Metric, Positive, Section, Share, Text

NewTokens = Annotated[Count, Field(le=131_072)]


class Dpo(Section):
    loss: Annotated[Literal["sigmoid", "ipo", "simpo", "orpo"], Lowercased, WEIGHTS | SCALE | IF_SET] = "sigmoid"
    """`simpo` and `orpo` need no scores of the starting weights, and `orpo` also learns the chosen text."""
    beta: Annotated[Positive | None, WEIGHTS | IF_SET] = None
    """The scale of the margin. Default: 0.1, or 2 for `simpo`. Under `sigmoid` and `ipo`, higher means less change."""
    simpo_gamma: Annotated[float, Field(ge=0), WEIGHTS | SCALE | IF_SET] = 0.5
    """The margin by which `simpo` wants a chosen answer to lead."""

    @property
    def beta_or_default(self) -> float:
        """SimPO's margin is a mean over tokens and not a sum, so it needs a larger scale."""
        return self.beta or (2.0 if self.loss == "simpo" else 0.1)


class Kto(Section):
    beta: Annotated[Positive, WEIGHTS | IF_SET] = 0.1
    """How firmly the model is held to its start. Higher means less change."""
    desirable_weight: Annotated[Positive | None, WEIGHTS | SCALE | IF_SET] = None
    """The weight of a row that is labelled true. Derived unless set, so that both labels count alike."""
    undesirable_weight: Annotated[Positive | None, WEIGHTS | SCALE | IF_SET] = None
    """The same for a row that is labelled false."""


def _checked_reward(text: str) -> str:
    file, _, function = (part.strip() for part in text.rpartition(":"))
    if text.strip().lower() in get_args(Metric):
        return text.strip().lower()
    if not (file.endswith(".py") and function.isidentifier()):
        raise ValueError("must be exact, contains, number, or a function like rewards.py:score")
    return f"{file}:{function}"


class Reward(Section):
    """An entry of `grpo.reward`."""

    reward: Annotated[Text, AfterValidator(_checked_reward)]
    weight: Annotated[float, Field(ge=-1e9, le=1e9)] = 1.0

    @property
    def file(self) -> str:
        """The Python file of a function. It is empty for a metric."""
        return self.reward.rpartition(":")[0]

    @property
    def name(self) -> str:
        """The name of the metric or of the function."""
        return self.reward.rpartition(":")[2]


def spell_out_rewards(value: Any) -> Any:
    """Rewrites one reward, a list of them, or a mapping from rewards to weights, as a list of `Reward`'s fields."""
    if isinstance(value, str):
        return [{"reward": part} for part in value.split(",")]
    if isinstance(value, dict) and not value.keys() & Reward.model_fields.keys():
        return [{"reward": reward, "weight": weight} for reward, weight in value.items()]
    if isinstance(value, list | tuple):
        return [entry for item in value for entry in spell_out_rewards(item)]
    return [value]


class Grpo(Section):
    reward: Annotated[tuple[Reward, ...], BeforeValidator(spell_out_rewards), Field(max_length=16), TUNING | SCALE] = ()
    """`exact`, `contains`, `number`, a function like `rewards.py:score`, or a list like `[number, {a.py:f: 0.1}]`."""
    samples: Annotated[Count, Field(ge=2, le=1024), WEIGHTS | SPEED | IF_SET] = 8
    """Answers to each prompt. `train.batch_size` counts prompts."""
    max_new_tokens: Annotated[NewTokens, WORK | SPEED | IF_SET] = 256
    """Where an answer is cut off."""
    temperature: Annotated[float, Field(ge=0.05, le=10), TUNING] = 1.0
    """Higher gives more varied answers."""
    reward_timeout_seconds: Annotated[float, Field(gt=0, le=86_400), TUNING] = 60.0
    """How long a function may take for one answer."""
    min_varied_share: Annotated[Share, TUNING] = 0.05
    """The run stops early if fewer of its first prompts get answers whose rewards differ. 0 turns that off."""

    @property
    def functions(self) -> tuple[Reward, ...]:
        return tuple(reward for reward in self.reward if reward.file)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The metrics among the rewards."""
        return tuple(metric for reward in self.reward for metric in get_args(Metric) if metric == reward.reward)


class Distill(Section):
    teacher: Annotated[Text | None, WEIGHTS | SPEED | SCALE | IF_SET] = None
    """Anything that `model` can be. It must have the same tokenizer."""
    max_new_tokens: Annotated[NewTokens, WORK | SPEED | IF_SET] = 256
    """Where an answer is cut off."""
    revision: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """The teacher's revision on the hub. Pinned at launch."""
    adapter: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """A PEFT folder on top of `teacher`. Filled in where that names an adapter, or a run that trained one."""
    weights: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """A checkpoint that replaces the weights of `teacher`. Filled in for `run:NAME@STEP`."""
    tokenizer: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """The tokenizer that the teacher was trained with. Default: its own. Filled in for a run."""
    extend_context: Annotated[Count | None, WEIGHTS | IF_SET] = None
    """The context that the teacher's adapter was trained with. Filled in for a run."""
