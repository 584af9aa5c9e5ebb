"""What GRPO and distillation share: in each step the model answers the prompts, and then learns from those answers.

A step's prompts and random numbers follow from its number alone, and its answers are used in that step only. So a
checkpoint needs no answers and no position in the data, and a resumed run neither skips nor repeats a prompt.
"""

import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.evaluation.generation import Sampling
from orchestrator.evaluation.samples import Sample, Samples, keeps_samples, shortened, write_samples
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import read_settings, text_part, token_ids
from orchestrator.recipe.schema import Recipe
from orchestrator.storage.base import StoreError
from trainers.inference.engine import Question
from trainers.runtime.ranks import Ranks
from trainers.session.session import Session
from trainers.train.batches import trained_tokens
from trainers.train.feed import BatchFeed
from trainers.train.hardware import Hardware
from trainers.train.modeling.base import Base
from trainers.train.objectives.base import Batch, Interrupted, Learner, SamplingFailed, TrainingObjective
from trainers.train.sampling import samplers

PROMPTS_SHOWN = 8  # A step's stored samples answer at most this many prompts.


@dataclass(frozen=True)
class Rollout:
    """One sampled answer to a prompt."""

    prompt: PackedSequence
    tokens: list[int]  # These end with the stop token, unless the answer was cut off.
    cut_off: bool
    log_prob: float | None  # A sampler with its own copy of the model gave the answer this log-probability.
    rewards: list[float]  # These are unweighted, in the order of `grpo.reward`.

    def as_sequence(self, **attachment: object) -> PackedSequence:
        return PackedSequence.of(self.prompt.tokens.tolist(), self.tokens, attachment)


class OnPolicyObjective(TrainingObjective):
    """Shares a step's answers out among the ranks, and gives every rank all of them."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._rollouts: list[Rollout] = []  # These were sampled since the metrics were last taken.
        self._sampler: samplers.Sampler | None = None
        self._latest_step = 0  # This is the latest step for which this attempt has sampled.

    def prepare(self, session: Session, feed: BatchFeed, learner: Learner, base: Base) -> None:
        self._session, self._last_step, self._ranks = session, feed.total_steps, Ranks()
        self.tokenizer = ModelTokenizer("the model", feed.data.tokenizer_files())
        generation = read_settings(base.weights, base.revision, "generation_config.json") if base.weights else None
        own_stops = (settings.get("eos_token_id") for settings in (generation or {}, text_part(base.settings)))
        self._stops = tuple(token_ids(feed.data.info.stop_tokens, *own_stops))
        rows = samplers.rows_at_once(self.recipe, learner.batcher)
        self._sampler = self._start_vllm(learner, base, rows) or samplers.TransformersSampler(
            learner.engine.model, rows
        )

    def count(self, batch: Batch) -> int:
        return trained_tokens(batch)

    def roll_out(self, prompts: Batch, step: int, *, samples: int, temperature: float) -> list[Rollout]:
        """Returns `samples` answers to each prompt in turn. This is collective, and may raise Interrupted."""
        self._latest_step = step or self._latest_step
        asked = [prompt for prompt in prompts for _ in range(samples)]
        rank, ranks = self._ranks.rank, self._ranks.count
        own = range(len(asked) * rank // ranks, len(asked) * (rank + 1) // ranks)
        questions = [Question(step << 32 | index, asked[index].tokens.tolist()) for index in own]
        sampling = Sampling(
            max_new_tokens=self.recipe.new_tokens,
            temperature=temperature,
            seed=self.recipe.train.seed,
            stops=self._stops,
        )

        def go_on(done: int = 0) -> None:
            self._session.reporter.keep_alive()
            # Sampling may outlast a notice, and the steps since the last save would then be lost.
            if self._latest_step < self._last_step and self._session.stop_request():
                raise Interrupted

        def answer_own_share() -> bytes | None:
            assert self._sampler
            answers = []
            try:
                for index, (tokens, log_prob) in zip(
                    own, self._sampler.sample(questions, sampling, go_on), strict=True
                ):
                    go_on()
                    cut_off = tokens[-1] not in self._stops
                    answers.append([tokens, cut_off, log_prob, self.rewards_of(asked[index], tokens, cut_off=cut_off)])
            except Interrupted:
                return None
            return json.dumps(answers).encode()

        try:
            shares = self._ranks.run_on_all(answer_own_share)
        except OrchError as error:
            raise SamplingFailed(str(error)) from error
        if not all(shares):
            raise Interrupted
        answers = (answer for share in shares for answer in json.loads(share))
        rollouts = [Rollout(prompt, *answer) for prompt, answer in zip(asked, answers, strict=True)]
        self._rollouts += rollouts
        if step and rank == 0 and (keeps_samples(step) or step == self._last_step):
            shown = Samples(step=step, samples=tuple(self.samples_to_show(rollouts)))
            with suppress(StoreError):  # Training does not wait for a store that is down.
                write_samples(self._session.store, self._session.spec, shown)
        return rollouts

    def rewards_of(self, prompt: PackedSequence, tokens: list[int], *, cut_off: bool) -> list[float]:
        """Returns an answer's rewards. Only the rank that sampled it calls this."""
        return []

    @abstractmethod
    def samples_to_show(self, rollouts: Sequence[Rollout]) -> list[Sample]: ...

    def as_sample(self, rollout: Rollout, *, is_learnt: bool, reward: float | None = None) -> Sample:
        prompt, answer = rollout.prompt.attachment["text"], self.text_of(rollout.tokens, cut_off=rollout.cut_off)
        sample = Sample(prompt=shortened(prompt), answer=shortened(answer), cut_off=rollout.cut_off, reward=reward)
        tokens = {"prompt_tokens": tuple(rollout.prompt.tokens.tolist()), "answer_tokens": tuple(rollout.tokens)}
        return sample.replace(**tokens) if is_learnt else sample

    def text_of(self, tokens: list[int], *, cut_off: bool) -> str:
        """Returns an answer as `orch eval` would show it: with any marks of reasoning, and without its stop token."""
        return str(self.tokenizer.backend.decode(tokens if cut_off else tokens[:-1], skip_special_tokens=False)).strip()

    def take_metrics(self, hardware: Hardware) -> dict[str, float]:
        rollouts, self._rollouts = self._rollouts, []
        return self.metrics_of(rollouts) if rollouts else {}

    def metrics_of(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        return {
            "answer_tokens": fmean(len(rollout.tokens) for rollout in rollouts),
            "cut_off_share": fmean(rollout.cut_off for rollout in rollouts),
        }

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()

    def _start_vllm(self, learner: Learner, base: Base, rows: int) -> samplers.Sampler | None:
        """Returns vLLM if the recipe asks for it and it starts on every rank."""
        session, model, hardware, sampler = self._session, learner.engine.model, learner.hardware, None
        if self.recipe.train.sampler != "vllm":
            return None
        # Installing and compiling take minutes, and each of their steps ends by itself if it fails.
        with session.reporter.alive_while(lambda: True):
            samplers.write_weights(model, hardware, samplers.weights_folder(session.scratch))
            try:
                sampler = samplers.VllmSampler(session.spec, base, model, hardware, rows, session.scratch)
            except OrchError as error:
                session.reporter.warn(f"Sampling with transformers, which is slower. {str(error).partition('. ')[0]}")
        if hardware.any(sampler is None) and sampler:
            sampler.close()
            return None
        return sampler
