"""The cooldown of a `wsd` schedule as it was decided, and the time limits that decide it under `steps: auto`."""

from typing import Annotated, Literal

from orchestrator.runs.records.codec import Record, Value, or_fallback

Cause = Literal["budget", "deadline", "data", "early_stop", "steps"]
# Each span holds the step after which the rate falls, and the step at which it is to reach its floor.
Spans = tuple[tuple[int, int], ...]

_REASONS: dict[Cause, str] = {
    "budget": "to end within the budget",
    "deadline": "to end by the deadline",
    "data": "since the data has been seen often enough",
    "early_stop": "since the held-out loss has stopped improving",
    "steps": "as scheduled",
}


class Descent(Value):
    """One decision: after `after_step` the rate falls from where it is, to reach its floor at `last_step`."""

    after_step: int
    last_step: int
    cause: Annotated[Cause, or_fallback("steps")]

    @property
    def reason(self) -> str:
        return _REASONS[self.cause]


class Cooldown(Record):
    """A run's cooldown. The first descent begins it, and each further one shortens it. With none, the rate is held."""

    descents: tuple[Descent, ...] = ()
    extensions: int = 0  # This is the spec's count when the cooldown was decided. A higher count makes it void.

    @property
    def spans(self) -> Spans:
        return tuple((descent.after_step, descent.last_step) for descent in self.descents)

    @property
    def after_step(self) -> int | None:
        """The last step at the full rate, whose checkpoint is kept."""
        return self.descents[0].after_step if self.descents else None

    @property
    def last_step(self) -> int | None:
        return self.descents[-1].last_step if self.descents else None

    def with_descent(self, descent: Descent, step: int) -> "Cooldown":
        """Returns the cooldown with a decision taken after `step`, in place of any that is not yet in effect."""
        return self.replace(descents=(*(earlier for earlier in self.descents if earlier.after_step < step), descent))

    def describe(self) -> str:
        """Returns a sentence for the user, which is empty while the rate is held."""
        if not self.descents:
            return ""
        first, last = self.descents[0], self.descents[-1]
        text = f"The rate cools down from step {first.after_step:,} to {last.last_step:,}, {first.reason}."
        why = "" if last.cause == first.cause else f", {last.reason}"
        return text if last is first else f"{text} Its end was brought forward from step {first.last_step:,}{why}."


def spans_before(spans: Spans | None, step: int) -> Spans:
    """Returns the spans that have had an effect on the weights of a step."""
    return tuple(span for span in spans or () if span[0] < step)


class TimeLimit(Value):
    """The time by which a job must have ended on its present machine, in order to keep to one of the run's limits."""

    cause: Literal["budget", "deadline"]
    ends_at: float
    # A cooldown is planned to end this much sooner, so that lost machines need not change it.
    margin_s: float = 0.0
    # A cooldown is shortened once less than this is left of its margin.
    reserve_s: float = 0.0
    # A limit beyond the machine's allowance needs a supervisor to extend that, so it is relied on only until this time.
    valid_until: float | None = None
