"""Folds the job's reports into the heartbeat and the metrics."""

import json
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from orchestrator.runs.billing.stages import FIRST_STEP, INSTALLING
from orchestrator.runs.records.messages import WARM_UP_STEPS, Heartbeat
from orchestrator.storage.base import StoreError
from trainers.session.failures import json_safe, store_wait_warning
from trainers.session.link import Report


class StageClock:
    """Times each stage of an attempt's start, up to its first step."""

    def __init__(self, now: float, set_up_began_at: float | None) -> None:
        self.seconds: dict[str, float] = {}
        self.stage: str | None = INSTALLING if set_up_began_at else "starting"
        self._since = set_up_began_at or now
        if set_up_began_at:
            self.enter("starting", now)

    def enter(self, stage: str | None, now: float) -> None:
        """Begins a stage, which may be entered more than once. None ends the start, after which nothing is timed."""
        if self.stage:
            spent_s = round(self.seconds.get(self.stage, 0.0) + max(0.0, now - self._since), 2)
            self.seconds = self.seconds | {self.stage: spent_s}
            self.stage, self._since = FIRST_STEP if stage == "training" else stage, now


_WARNINGS_KEPT = 8
# Speed is averaged over at least this many steps and seconds, once training has run that long.
_WINDOW_STEPS, _WINDOW_S = 20, 10.0
# The job gets a warning if it spends more than this share of its time waiting for data.
_STARVED_SHARE, _STARVED_AFTER_S = 0.5, 60.0
_READ_LAG_S = 1.0  # A report is read a moment after it was written.
_MAX_STEP = 2**53
_LOGGED_METRICS = (
    *("reward", "loss", "eval_loss", "margin", "accuracy", "answer_tokens", "cut_off_share"),
    *("learning_rate", "tokens_per_second"),
)
# The log shows every step at first, and then one at this interval, and the last. The metrics keep every step.
_LOG_FIRST_STEPS, _LOG_EVERY_S = 200, 10.0


class _StepRecord(NamedTuple):
    step: int
    at: float
    total_tokens: float
    total_data_wait_s: float


class Progress:
    """Holds the worker's current heartbeat, and can be used from any thread.

    `heartbeat_due` is set when the supervisor should get the heartbeat without delay.
    """

    def __init__(
        self, on_row: Callable[[int, float, Mapping[str, float]], None], log_message: Callable[[str], None]
    ) -> None:
        self._on_row, self._log_message = on_row, log_message
        self._lock = threading.RLock()
        self._recent_steps: deque[_StepRecord] = deque()
        self.steps_seen = 0
        self.eval_losses: dict[int, float] = {}  # The keys are steps.
        # Each entry holds a held-out loss, when it was reported, and when the next step was reported.
        self._evaluations: deque[list[float]] = deque(maxlen=_WINDOW_STEPS)
        self._logged_at = 0.0
        self._warned_topics: set[str] = set()
        self._stage_clock = StageClock(time.time(), float(os.environ.get("ORCH_BEGAN_AT") or 0))
        self.heartbeat = Heartbeat(count=0, at=time.time(), started_at=time.time(), stages=self._stage_clock.seconds)
        self.heartbeat_due = threading.Event()
        self.saving = False
        self.progress_count = 0  # Each sign of real progress adds to this count.

    def set(self, **fields: Any) -> None:
        """Sets fields of the heartbeat. The keywords must be names of Heartbeat's fields, which nothing checks."""
        with self._lock:
            before, self.heartbeat = self.heartbeat, self.heartbeat.model_copy(update=fields)
            if self.heartbeat.phase != before.phase:
                self.enter_stage(self.heartbeat.phase)
            if any(getattr(before, name) != getattr(self.heartbeat, name) for name in ("checkpoint_step", "notice_at")):
                self.heartbeat_due.set()
            self.progress_count += (before.phase, before.checkpoint_step) != (
                self.heartbeat.phase,
                self.heartbeat.checkpoint_step,
            )
            if self.heartbeat.checkpoint_step not in (None, before.checkpoint_step):
                self._log_message(f"The latest checkpoint is of step {self.heartbeat.checkpoint_step}.")

    def enter_stage(self, stage: str | None) -> None:
        with self._lock:
            self._stage_clock.enter(stage, time.time())
            self.heartbeat = self.heartbeat.replace(stages=self._stage_clock.seconds)

    def add(self, **amounts: int) -> None:
        """Adds to counters of the heartbeat, which the keywords name."""
        with self._lock:
            self.set(**{name: getattr(self.heartbeat, name) + amount for name, amount in amounts.items()})

    def warn(self, text: str, topic: str | None = None) -> None:
        """Adds a warning once for each topic. A warning without a topic is dropped if it repeats a recent one."""
        text = json_safe(text)
        with self._lock:
            if topic in self._warned_topics or text in self.heartbeat.warnings:
                return
            self._warned_topics |= {topic} if topic else set()
            self.set(warnings=(*self.heartbeat.warnings, text)[-_WARNINGS_KEPT:])
        self._log_message(f"Warning: {text}")

    def on_store_wait(self, error: StoreError) -> None:
        """Counts a retry of a store request as progress. Retries end at their own timeout, so they are not a hang."""
        with self._lock:
            self.progress_count += 1
        self.warn(store_wait_warning(error), f"waiting {type(error).__name__}")

    def apply_report(self, report: Report) -> None:
        with self._lock:
            self.progress_count += report.warning is None and report.saving is None
            self.saving = self.saving if report.saving is None else report.saving
            if report.status:
                checked = Heartbeat.model_validate({"count": 0, "at": 0, "started_at": 0} | report.status)
                self.set(**{name: getattr(checked, name) for name in report.status})
            if report.uploaded_bytes or report.downloaded_bytes:
                self.add(uploaded_bytes=report.uploaded_bytes, downloaded_bytes=report.downloaded_bytes)
            if self._evaluations and report.step is not None and report.step > self.heartbeat.step:
                self._evaluations[-1][2] = min(self._evaluations[-1][2], time.time())
            if "eval_loss" in report.values:
                self._evaluations.append([report.values["eval_loss"], time.time(), math.inf])
                evaluated_step = self.heartbeat.step if report.step is None else report.step
                self.eval_losses[evaluated_step] = report.values["eval_loss"]
            if report.step is not None:
                measured = {} if report.late else self._record_step(report.step, report.at, report.values)
                self._on_row(report.step, report.at, measured | report.values)
                self._log_step(report.step, report.at, measured | report.values)
            shown = ("loss", "reward", "answer_tokens", "cut_off_share", "eval_loss", "tokens_per_second")
            self.set(
                **{name: report.values[name] for name in shown if math.isfinite(report.values.get(name, math.nan))}
            )
        if report.warning:
            self.warn(report.warning)

    def eval_loss_at(self, at: float) -> float | None:
        """Returns the held-out loss of the step that the job had last reported at that time, if it has one."""
        with self._lock:
            near = [entry for entry in self._evaluations if entry[1] - _READ_LAG_S <= at <= entry[2]]
        return min(near, key=lambda entry: abs(entry[1] - at))[0] if near else None

    def apply_metrics_line(self, line: bytes) -> None:
        """Applies one line that a command wrote to its metrics file."""
        if not line.strip():
            return
        values = _parse_numbers(line)
        step, total_steps = values.pop("step", None), values.pop("total_steps", None)
        counts = [count for count in (step, total_steps) if count is not None]
        if not (values or counts) or not all(0 <= count < _MAX_STEP and count.is_integer() for count in counts):
            example = '{"step": 7, "loss": 2.5}'
            self.warn(f"A line in $ORCH_METRICS_FILE was skipped: it is not a JSON object like {example}.", "line")
            return
        status: dict[str, Any] = {} if total_steps is None else {"total_steps": int(total_steps)}
        if step is None:
            self.apply_report(Report(status=status, values=values))
        else:
            late = self.steps_seen > 0 and step <= self._recent_steps[-1].step
            self.apply_report(Report(status=status, step=int(step), at=time.time(), values=values, late=late))

    def _log_step(self, step: int, at: float, values: Mapping[str, float]) -> None:
        names = [name for name in _LOGGED_METRICS if name in values]
        names += [name for name in values if name.startswith("eval_") and name not in names]
        is_notable = self.steps_seen <= _LOG_FIRST_STEPS or step == self.heartbeat.total_steps or "eval_loss" in names
        if names and (is_notable or at - self._logged_at >= _LOG_EVERY_S):
            self._logged_at = at
            self._log_message("  ".join([f"step {step}", *(f"{name} {values[name]:.5g}" for name in names)]))

    def _record_step(self, step: int, at: float, values: Mapping[str, float]) -> dict[str, float]:
        """Advances the heartbeat to this step, and returns the speed of this step alone."""
        last = self._recent_steps[-1] if self._recent_steps else None
        tokens, wait_s = (_finite_or_zero(values.get(name, 0.0)) for name in ("tokens", "data_wait_s"))
        record = _StepRecord(
            step, at, tokens + (last.total_tokens if last else 0), wait_s + (last.total_data_wait_s if last else 0)
        )
        self._recent_steps.append(record)
        self.steps_seen += 1
        if self.steps_seen == 1:
            self.enter_stage(None)
        if 2 < self.steps_seen <= WARM_UP_STEPS + 1:
            self._recent_steps.popleft()
        while len(self._recent_steps) > _WINDOW_STEPS and at - self._recent_steps[1].at > _WINDOW_S:
            self._recent_steps.popleft()
        self.set(step=step, stepped_at=at, tokens=int(record.total_tokens), **_speed(self._recent_steps[0], record))
        span_s = at - self._recent_steps[0].at
        if at - (self.heartbeat.training_since or at) > _STARVED_AFTER_S and span_s > _WINDOW_S:
            share = (record.total_data_wait_s - self._recent_steps[0].total_data_wait_s) / span_s
            if share > _STARVED_SHARE:
                self.warn(
                    f"Training waits for data {share:.0%} of the time. Keep the store near the machine.", "starved"
                )
        return _speed(last, record) if last else {}


def _speed(earlier: _StepRecord, later: _StepRecord) -> dict[str, float]:
    span_s, tokens = later.at - earlier.at, later.total_tokens - earlier.total_tokens
    if span_s < 1e-4 or later.step <= earlier.step:
        return {}
    return {"step_s": span_s / (later.step - earlier.step)} | ({"tokens_per_second": tokens / span_s} if tokens else {})


def _finite_or_zero(number: float) -> float:
    return number if 0 <= number < _MAX_STEP else 0.0


def _parse_numbers(line: bytes) -> dict[str, float]:
    try:
        fields = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return {}
    return (
        {name: value for name, value in fields.items() if isinstance(value, float)} if isinstance(fields, dict) else {}
    )
