"""Group relative policy optimisation (GRPO), which makes the better of a prompt's sampled answers likelier."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch

from orchestrator.checkpoints.ranking import Ranking
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.evaluation.prompts import attached_prompt, thought_marks
from orchestrator.evaluation.rewards import RewardError, Rewards
from orchestrator.evaluation.samples import Sample
from orchestrator.recipe.schema import Recipe
from trainers.session.session import Session
from trainers.train.batches import Example, MicroBatch, MicroBatcher
from trainers.train.feed import BatchFeed
from trainers.train.hardware import Hardware, on_device
from trainers.train.modeling.base import Base
from trainers.train.objectives.base import Batch, Learner, SamplingFailed
from trainers.train.objectives.on_policy import PROMPTS_SHOWN, OnPolicyObjective, Rollout
from trainers.train.objectives.reference import log_probs, target_counts
from trainers.worker.scratch import Scratch

PROMPTS_JUDGED = 64  # After this many prompts, a run that has nothing to learn is stopped.
_DEVIATION_FLOOR = 1e-4
# An answer is left out if the trained model finds it over this many times as likely as vLLM's copy did.
_MAX_IMPORTANCE = 3.0
_MOSTLY = 0.8


@dataclass
class _FirstPrompts:
    """Counts over the run's first prompts, from which it is judged whether there is anything to learn."""

    prompts: int = 0
    varied: int = 0  # The answers to this many had different rewards.
    cut_off_shares: float = 0.0  # This and the next are sums, over the prompts, of a mean over the answers.
    rewards: float = 0.0


class Grpo(OnPolicyObjective):
    """The loss is DAPO's, with no KL term: each token counts alike, weighted by its answer's advantage.

    The answers are sampled by the very weights that learn from them, so PPO's ratio is 1 and is never clipped.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._settings, self._first_prompts = recipe.grpo, _FirstPrompts()
        self._rewards: Rewards | None = None
        self._varied_share: float | None = None
        self._importances: list[torch.Tensor] = []

    def prepare(self, session: Session, feed: BatchFeed, learner: Learner, base: Base) -> None:
        super().prepare(session, feed, learner, base)
        python = str(Scratch(session.scratch).overlay / "bin/python") if self.recipe.requirements else sys.executable
        with session.reporter.alive_while(lambda: True):  # Loading the functions has a time limit of its own.
            self._rewards = Rewards(
                self.recipe, thought_marks(self.tokenizer), session.uploaded_folder("workdir"), python
            )

    def rewards_of(self, prompt: PackedSequence, tokens: list[int], *, cut_off: bool) -> list[float]:
        assert self._rewards
        answer = self.text_of(tokens, cut_off=cut_off)
        try:
            return self._rewards.score(attached_prompt(prompt, self.tokenizer), answer, cut_off=cut_off)
        except RewardError as error:
            advice = (
                f"The steps so far are saved. Correct the function, and `orch resume {self.recipe.name}` uploads it."
            )
            raise RewardError(f"{error}\n{advice}") from None

    def answered(self, batch: Batch, step: int) -> Batch:
        rollouts = self.roll_out(batch, step, samples=self._settings.samples, temperature=self._settings.temperature)
        weights = advantages(self._grouped_rewards(rollouts))
        self._varied_share = float(weights.any(1).mean())
        self._check_for_signal(rollouts, int(weights.any(1).sum()), is_last=step == self._last_step)
        return [
            rollout.as_sequence(advantage=advantage, sampler_log_prob=rollout.log_prob)
            for rollout, advantage in zip(rollouts, weights.ravel().tolist(), strict=True)
        ]

    def begin_batch(self, batch: Batch, learner: Learner) -> Batch:
        """Leaves out the answers with no advantage, whose gradient is zero. An engine needs one pass, though."""
        return [sequence for sequence in batch if sequence.attachment["advantage"]] or batch[:1]

    def with_loss(self, micro_batch: MicroBatch, batcher: MicroBatcher) -> MicroBatch:
        loss_function = partial(self._loss, micro_batch.examples)
        return replace(micro_batch, loss_function=loss_function, temperature=self._settings.temperature)

    def held_out_loss(self, batch: Batch, learner: Learner) -> tuple[float, int]:
        """Returns minus the summed reward of each prompt's likeliest answer, as `orch eval` would give it."""
        rollouts = self.roll_out(batch, 0, samples=1, temperature=0.0)
        return -sum(map(self._reward, rollouts)) * (learner.hardware.rank == 0), len(rollouts)

    def take_metrics(self, hardware: Hardware) -> dict[str, float]:
        """Adds, under vLLM, the answers' mean importance. It falls below 1 as the two models' probabilities part."""
        importances = torch.cat([torch.zeros(0, device=hardware.device), *self._importances])
        total, answers = hardware.sum(torch.stack([importances, torch.ones_like(importances)]).sum(1).double()).tolist()
        self._importances = []
        return super().take_metrics(hardware) | ({"importance": total / answers} if answers else {})

    def metrics_of(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        metrics = {"reward": fmean(map(self._reward, rollouts)), **super().metrics_of(rollouts)}
        varied_share, self._varied_share = self._varied_share, None
        names = [reward.name for reward in self._settings.reward]
        for index, name in enumerate(names if len(names) > 1 else ()):
            key = f"reward/{name}" + f"_{index + 1}" * (names.count(name) > 1)
            metrics[key] = fmean(rollout.rewards[index] for rollout in rollouts)
        return metrics if varied_share is None else metrics | {"varied_share": varied_share}

    def samples_to_show(self, rollouts: Sequence[Rollout]) -> list[Sample]:
        """Returns the best and the worst answer to some prompts. Those whose rewards differ come first."""
        size, samples = self._settings.samples, list[Sample]()
        groups = [sorted(rollouts[at : at + size], key=self._reward) for at in range(0, len(rollouts), size)]
        groups.sort(key=lambda group: self._reward(group[0]) == self._reward(group[-1]))
        for worst, *_, best in groups[:PROMPTS_SHOWN]:
            samples.append(self.as_sample(best, is_learnt=True, reward=self._reward(best)))
            if self._reward(worst) < self._reward(best):
                samples.append(self.as_sample(worst, is_learnt=False, reward=self._reward(worst)))
        return samples

    def state(self) -> dict[str, Any]:
        return {"first_prompts": asdict(self._first_prompts), "reward": self._reward_digest()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._first_prompts = _FirstPrompts(**state["first_prompts"])
        if state["reward"] != self._reward_digest():  # A step that was best under another reward must not stay so.
            self._session.checkpoints.ranking = Ranking()

    def close(self) -> None:
        super().close()
        if self._rewards:
            self._rewards.close()

    def _loss(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        device, answers = token_losses.device, log_probs(examples, token_losses)
        weights = on_device(np.array([example.attachment["advantage"] for example in examples], np.float64), device)
        sampled = [example.attachment["sampler_log_prob"] for example in examples]
        if examples and None not in sampled:  # vLLM rounds otherwise, so its answers are weighted by their importance.
            importance = (answers.detach() - on_device(np.array(sampled), device)).exp()
            self._importances.append(torch.where(importance > _MAX_IMPORTANCE, 0.0, importance))
            weights = weights * self._importances[-1]
        # Each token's ratio to its own probability has the value 1, and the gradient of its log-probability.
        ratios = on_device(target_counts(examples), device) + (answers - answers.detach())
        return -(weights * ratios).sum().float()

    def _reward(self, rollout: Rollout) -> float:
        assert self._rewards
        return self._rewards.total(rollout.rewards)

    def _reward_digest(self) -> str:
        """Covers the rewards, their weights and the functions' files, whose upload is named by its content."""
        rewards = [(reward.name, reward.weight) for reward in self._settings.reward]
        return shards.digest(json.dumps([rewards, self._session.spec.uploads.get("workdir")]).encode())

    def _grouped_rewards(self, rollouts: Sequence[Rollout]) -> np.ndarray:
        return np.array(list(map(self._reward, rollouts))).reshape(-1, self._settings.samples)

    def _check_for_signal(self, rollouts: Sequence[Rollout], varied: int, *, is_last: bool) -> None:
        """Raises SamplingFailed if nearly all of the run's first prompts gave each of their answers the same reward."""
        seen, size = self._first_prompts, self._settings.samples
        if seen.prompts >= PROMPTS_JUDGED:
            return
        seen.prompts += len(rollouts) // size
        seen.varied += varied
        seen.cut_off_shares += sum(rollout.cut_off for rollout in rollouts) / size
        seen.rewards += sum(map(self._reward, rollouts)) / size
        if (seen.prompts >= PROMPTS_JUDGED or is_last) and seen.varied < self._settings.min_varied_share * seen.prompts:
            self._first_prompts = _FirstPrompts()  # A resume with other settings is judged afresh.
            raise SamplingFailed(
                f"There is nothing to learn: for {seen.prompts - seen.varied:,} of the first {seen.prompts:,} prompts, "
                f"all {size} answers got the same reward. {self._likely_cause(seen)} `orch report {self.recipe.name}` "
                "shows the answers. To train all the same, set grpo.min_varied_share: 0."
            )

    def _likely_cause(self, seen: _FirstPrompts) -> str:
        settings, cut_off, mean = self._settings, seen.cut_off_shares / seen.prompts, seen.rewards / seen.prompts
        if cut_off > _MOSTLY:
            return f"{cut_off:.0%} were cut off at {settings.max_new_tokens:,} tokens. Raise grpo.max_new_tokens."
        if settings.functions:
            return f"The mean was {mean:.3g}. Check the reward, and let it tell a better answer from a worse one."
        if mean > _MOSTLY * sum(reward.weight for reward in settings.reward):
            return "Nearly all were right, so the model needs harder prompts."
        return (
            "Nearly all were wrong. Check that the reward suits the answers' form. Otherwise use easier prompts, a "
            "stronger model, or one that has first learnt from examples."
        )


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Returns how many standard deviations each reward lies above the mean of its row, which is one prompt's."""
    rewards = rewards - rewards[:, :1]  # Equal rewards then give exactly zero, however their mean is rounded.
    centred = rewards - rewards.mean(1, keepdims=True)
    return np.asarray(centred / (rewards.std(1, ddof=1, keepdims=True) + _DEVIATION_FLOOR))
