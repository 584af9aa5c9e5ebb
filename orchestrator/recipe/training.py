"""The traits of each `method` and each `objective` of a recipe. Other code asks these traits, and never the names."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

Method = Literal["lora", "qlora", "full", "pretrain"]


@dataclass(frozen=True)
class Objective:
    """What the recipe, the data and the planner know about a loss. They cannot import the loss, which needs torch."""

    name: str
    implementation: str  # This names the trainer's subclass of `TrainingObjective`, as `module:Class`.
    summary: str  # This completes a sentence in the manual that begins with the name.
    recipe_keys: tuple[str, ...] = ()  # A recipe may set these keys only with an objective that lists them.
    rows: Literal["answers", "pairs", "labelled", "prompts"] = "answers"  # This is what the data's rows hold.
    has_reference: bool = False  # The starting weights score each row before the first step, and dropout is off.
    rate_factor: float = 1.0  # The method's default learning rate is multiplied by this.
    least_batch: int = 1  # A derived batch has at least this many rows.
    has_reward: bool = False  # Sampled answers get rewards, and the held-out loss is minus their mean.
    keeps_columns: bool = False  # Prepared data keeps each row's columns, for the user's reward functions.

    @property
    def sides(self) -> int:
        """The number of examples that a row gives, which are scored together and so share a sequence."""
        return 2 if self.rows == "pairs" else 1

    @property
    def samples_answers(self) -> bool:
        """Whether the model writes the answers that it is trained on, anew in each step."""
        return self.rows == "prompts"

    @property
    def imitates(self) -> bool:
        """Whether the loss is the likelihood of the data's own answers."""
        return self.rows == "answers"

    @property
    def packs(self) -> bool:
        """Whether rows may share a stored sequence. Those with an attachment, such as a label, may not."""
        return self.rows in ("answers", "pairs")

    @property
    def held_out_name(self) -> str:
        return "reward" if self.has_reward else "loss"

    def held_out_value(self, eval_loss: float) -> float:
        """Returns a held-out loss as the figure that `held_out_name` names."""
        return 0.0 - eval_loss if self.has_reward else eval_loss

    @property
    def compares(self) -> bool:
        """Whether the loss compares several answers to one prompt."""
        return self.sides > 1


# A new loss needs a module in trainers/train/objectives/ and a row here. The recipe's schema follows from this table.
OBJECTIVES = {
    objective.name: objective
    for objective in (
        Objective("sft", "trainers.train.objectives.sft:Sft", "learns the answers"),
        Objective(
            "dpo",
            "trainers.train.objectives.dpo:Dpo",
            "learns to prefer a chosen answer to a rejected one",
            recipe_keys=("dpo.loss", "dpo.beta", "dpo.simpo_gamma", "data.rejected"),
            rows="pairs",
            has_reference=True,
            rate_factor=1 / 40,
        ),
        Objective(
            "kto",
            "trainers.train.objectives.kto:Kto",
            "learns from single answers that are labelled good or bad",
            recipe_keys=("kto",),
            rows="labelled",
            has_reference=True,
            rate_factor=1 / 20,
            least_batch=8,
        ),
        Objective(
            "grpo",
            "trainers.train.objectives.grpo:Grpo",
            "learns from the rewards of its own answers",
            recipe_keys=("grpo", "train.sampler"),
            rows="prompts",
            rate_factor=1 / 15,
            least_batch=4,
            has_reward=True,
        ),
        Objective(
            "distill",
            "trainers.train.objectives.distill:Distill",
            "learns to answer as a teacher would",
            recipe_keys=("distill", "train.sampler"),
            rows="prompts",
            rate_factor=1 / 3,
            least_batch=8,
        ),
    )
}
SFT, DPO = OBJECTIVES["sft"], OBJECTIVES["dpo"]
DPO_LOSSES = {
    "sigmoid": DPO,
    "ipo": DPO,
    "simpo": replace(DPO, has_reference=False),
    "orpo": replace(DPO, implementation="trainers.train.objectives.dpo:Orpo", has_reference=False, rate_factor=1 / 3),
}

if TYPE_CHECKING:  # A type checker cannot follow a computed `Literal`.
    ObjectiveName = str
else:
    ObjectiveName = Literal[*OBJECTIVES]


@dataclass(frozen=True)
class Training:
    """The traits of a method, together with the objective that it trains on."""

    name: str  # This is shown to users.
    learning_rate: float = 0.0  # This is the default for a model of width 4,096.
    adapter: bool = False  # Only adapters learn, on frozen weights.
    quantised: bool = False  # The frozen weights have 4 bits.
    from_scratch: bool = False  # The weights start random, so the model's saved weights are never read.
    lighter: tuple[Method, ...] = ()  # These methods serve the same purpose in less memory. The heaviest comes first.
    objective: Objective = SFT

    def with_objective(self, objective: Objective) -> "Training":
        if objective == self.objective:
            return self
        rate = self.learning_rate * objective.rate_factor
        return replace(self, name=f"{self.name} {objective.name}", learning_rate=rate, objective=objective)


OWN_SCRIPT = Training("own script")
METHODS: dict[Method, Training] = {
    "lora": Training("lora", 3e-4, adapter=True, lighter=("qlora",)),
    "qlora": Training("qlora", 3e-4, adapter=True, quantised=True),
    "full": Training("full", 2e-5, lighter=("lora", "qlora")),
    "pretrain": Training("pretrain", 3e-4, from_scratch=True),
}
