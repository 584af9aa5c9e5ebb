"""The stored records of an evaluation: the request that a machine gets, and the answers that it returns."""

import hashlib
import math
from contextlib import suppress
from typing import Any

from orchestrator.recipe.values import Metric
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import Record, Value
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.training_inputs import ImageProcessor
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.base import Store

REQUEST_FILE = "order.json"


class ThoughtMarks(Value):
    """The texts that a model writes before and after its reasoning, like `<think>` and `</think>`."""

    start: str
    end: str


class Prompt(Value):
    text: str  # This is the text of the prompt's last message.
    tokens: tuple[int, ...]
    reference: str | None = None  # This is the expected answer, if the row has one.
    reference_tokens: tuple[int, ...] = ()
    options: tuple[str, ...] | None = None  # Only a multiple-choice prompt has options.
    right_option: int | None = None
    begins_thought: bool | None = None  # The prompt has opened the reasoning, and the answer must close it.
    columns: dict[str, Any] | None = None  # These are the row's own, if a reward function is to get them.
    images: tuple[str, ...] | None = None  # These name files beside the request.


class EvalRequest(Record):
    """What a machine is asked to evaluate: prompts, lm-eval tasks, or both."""

    source: str = ""  # This is the name of the file or data set that the prompts are from.
    prompts: tuple[Prompt, ...] = ()
    metric: Metric = "exact"
    max_new_tokens: int
    tasks: tuple[str, ...] = ()
    max_rows: int
    notes: tuple[str, ...] = ()
    # The prompts' file lacks these permission bits, so its copies must lack them too.
    closed_bits: int | None = None
    thought_marks: ThoughtMarks | None = None  # These are the marks that the model's chat template writes.
    image_processor: ImageProcessor | None = None  # This is set if any prompt has images.

    @property
    def digest(self) -> str:
        """A hash of what decides the answers. The metric is left out, since the same answers can be scored by any."""
        essentials = self.replace(metric="exact", source="", notes=(), closed_bits=None, thought_marks=None)
        return hashlib.sha256(codec.encode(essentials)).hexdigest()[:16]


class Answers(Value):
    """The results of one model."""

    texts: tuple[str, ...] = ()
    cut_off: int = 0  # This many answers reached `max_new_tokens`.
    # These are the indices of those answers. Versions before 0.3 did not store them.
    cut_off_at: tuple[int, ...] = ()
    loss: float | None = None  # This is the loss over the references' tokens.
    # These are keyed by task and then by metric, as lm-eval names them.
    tasks: dict[str, dict[str, float]] = {}


class Evaluation(Record):
    """The answers of the base model and of the tuned model, for the checkpoint of one step."""

    order: EvalRequest  # This is the request that was answered, without its prompts' tokens.
    step: int
    at: float  # The evaluation ended at this time, by the store's clock.
    base: Answers | None = None  # This is None if the run began from random weights.
    tuned: Answers
    in_4_bits: bool = False  # The base was read as QLoRA trained it, since the machine had no room for 16 bits.


def evaluation_key(run: str, step: int, request: EvalRequest) -> str:
    return f"{RunKeys(run).evaluations}{step}-{request.digest}.json"


def held_out_loss(store: Store, run: str, step: int) -> float | None:
    """Returns the held-out loss that training measured at this step, or None if it measured none."""
    metrics = read_metrics(store, run)
    return next((loss for loss in metrics.eval_loss[metrics.step == step].tolist() if math.isfinite(loss)), None)


def latest_evaluation(store: Store, run: str, step: int) -> Evaluation | None:
    """Returns the newest readable evaluation of this step, or None."""
    entries = store.list(RunKeys(run).evaluations)
    for entry in sorted(entries, key=lambda entry: -entry.modified_at):
        if entry.key.startswith(f"{RunKeys(run).evaluations}{step}-"):
            with suppress(codec.NewerFormat):
                if evaluation := codec.read_if_intact(store, entry.key, Evaluation):
                    return evaluation
    return None
