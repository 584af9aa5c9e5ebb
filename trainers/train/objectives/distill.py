"""On-policy distillation, in which a teacher corrects each token of the model's own answers."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.evaluation.samples import Sample
from trainers.session.session import Session
from trainers.train.batches import MicroBatch, MicroBatcher
from trainers.train.feed import BatchFeed
from trainers.train.hardware import used_memory_mib
from trainers.train.modeling.base import Base
from trainers.train.modeling.loss import NextTokenLoss
from trainers.train.modeling.teacher import fetch_teacher, load_teacher
from trainers.train.objectives.base import Batch, Learner
from trainers.train.objectives.on_policy import PROMPTS_SHOWN, OnPolicyObjective, Rollout


class Distill(OnPolicyObjective):
    """The loss is the mean, over the answers' tokens, of the KL divergence of the model from the teacher.

    That is the reverse KL, over the whole vocabulary. It makes the model drop what the teacher would not say.
    """

    teacher: NextTokenLoss | None = None

    def prepare(self, session: Session, feed: BatchFeed, learner: Learner, base: Base) -> None:
        teacher = fetch_teacher(session, feed.data.tokenizer_files())
        with session.reporter.alive_while_changing(used_memory_mib):
            self.teacher = load_teacher(teacher, learner.engine.model, learner.hardware.device)
        super().prepare(session, feed, learner, base)

    def answered(self, batch: Batch, step: int) -> Batch:
        return [rollout.as_sequence() for rollout in self.roll_out(batch, step, samples=1, temperature=1.0)]

    def with_loss(self, micro_batch: MicroBatch, batcher: MicroBatcher) -> MicroBatch:
        assert self.teacher
        if not micro_batch.examples:
            return micro_batch
        # The teacher may be of an architecture that lays its examples out in another way.
        own_layout = replace(batcher, packed=self.teacher.packed).collate(micro_batch.examples, micro_batch.index)
        return replace(micro_batch, teacher=self.teacher.predictions(own_layout))

    def samples_to_show(self, rollouts: Sequence[Rollout]) -> list[Sample]:
        return [self.as_sample(rollout, is_learnt=True) for rollout in rollouts[:PROMPTS_SHOWN]]

    def close(self) -> None:
        super().close()
        self.teacher = None
