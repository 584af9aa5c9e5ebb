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
    sides: int = 1  # A row of data gives this many examples, which are scored together and so share a sequence.
    has_reference: bool = False  # The starting weights score each row before the first step, and dropout is off.
    rate_factor: float = 1.0  # The method's default learning rate is multiplied by this.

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
            recipe_keys=("dpo.beta", "data.rejected"),
            sides=2,
            has_reference=True,
            rate_factor=1 / 40,
        ),
    )
}
SFT, DPO = OBJECTIVES["sft"], OBJECTIVES["dpo"]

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
