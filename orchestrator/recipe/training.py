"""What a `method` trains, and towards what `objective`. Everything else asks these traits, and never their names."""

from dataclasses import dataclass, replace
from typing import Literal

Method = Literal["lora", "qlora", "full", "pretrain"]
ObjectiveName = Literal["sft", "dpo"]


@dataclass(frozen=True)
class Objective:
    """Its loss is in trainers/train/objectives.py."""

    name: ObjectiveName
    sides: int = 1  # The examples of a row that are scored together, and so share a sequence.
    has_reference: bool = False  # The starting weights score each row once, before the first step.
    rate_factor: float = 1.0  # On the method's default rate.

    @property
    def compares(self) -> bool:
        return self.sides > 1


SFT, DPO = Objective("sft"), Objective("dpo", sides=2, has_reference=True, rate_factor=1 / 40)
OBJECTIVES: dict[ObjectiveName, Objective] = {"sft": SFT, "dpo": DPO}


@dataclass(frozen=True)
class Training:
    name: str  # For people.
    learning_rate: float = 0.0  # For a model of width 4,096, where the recipe sets none.
    adapter: bool = False  # Only adapters learn, on frozen weights.
    quantised: bool = False  # The frozen weights have 4 bits.
    from_scratch: bool = False  # The weights start random, so the model's own are never read.
    lighter: tuple[Method, ...] = ()  # Methods for the same purpose that need less memory, heaviest first.
    objective: Objective = SFT

    def towards(self, objective: Objective) -> "Training":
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
