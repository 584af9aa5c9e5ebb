"""What an evaluation is asked, and what it answers."""

import hashlib
import math
from contextlib import suppress

from orchestrator.recipe.schema import Metric
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import Record, Value
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.base import Store

ORDER_FILE = "order.json"


class ThoughtMarks(Value):
    """What a model writes before and after its reasoning."""

    start: str
    end: str


class Prompt(Value):
    text: str  # Its last message.
    tokens: tuple[int, ...]
    reference: str | None = None
    reference_tokens: tuple[int, ...] = ()
    options: tuple[str, ...] | None = None  # Of multiple choice.
    right_option: int | None = None
    begins_thought: bool | None = None  # It ends inside a thought, which the answer has to end.


class EvalOrder(Record):
    source: str = ""  # Where the prompts are from.
    prompts: tuple[Prompt, ...] = ()
    metric: Metric = "exact"
    max_new_tokens: int
    tasks: tuple[str, ...] = ()
    max_rows: int
    notes: tuple[str, ...] = ()
    closed_bits: int | None = None  # The permissions that the prompts' file lacks, and so must their copies.
    thought_marks: ThoughtMarks | None = None  # The template's.

    @property
    def digest(self) -> str:
        """The metric only reads the answers, so they serve any."""
        asked = self.replace(metric="exact", source="", notes=(), closed_bits=None, thought_marks=None)
        return hashlib.sha256(codec.encode(asked)).hexdigest()[:16]


class Answers(Value):
    """One model's."""

    texts: tuple[str, ...] = ()
    cut_off: int = 0  # Those that reached `max_new_tokens`.
    cut_off_at: tuple[int, ...] = ()  # Their places, which versions before 0.3 did not note.
    loss: float | None = None  # Over the references' tokens.
    tasks: dict[str, dict[str, float]] = {}  # By task and metric, as lm-eval names them.


class Evaluation(Record):
    order: EvalOrder  # Without its tokens.
    step: int
    at: float
    base: Answers | None = None  # None where the run began from random weights.
    tuned: Answers
    in_4_bits: bool = False  # The base was read as QLoRA trained it, since the machine had no room for 16 bits.


def evaluation_key(run: str, step: int, order: EvalOrder) -> str:
    return f"{RunKeys(run).evaluations}{step}-{order.digest}.json"


def held_out_loss(store: Store, run: str, step: int) -> float | None:
    """If training measured it at that step."""
    metrics = read_metrics(store, run)
    return next((loss for loss in metrics.eval_loss[metrics.step == step].tolist() if math.isfinite(loss)), None)


def latest_evaluation(store: Store, run: str, step: int) -> Evaluation | None:
    entries = store.list(RunKeys(run).evaluations)
    for entry in sorted(entries, key=lambda entry: -entry.modified_at):
        if entry.key.startswith(f"{RunKeys(run).evaluations}{step}-"):
            with suppress(codec.NewerFormat):
                if found := codec.read_if_whole(store, entry.key, Evaluation):
                    return found
    return None
