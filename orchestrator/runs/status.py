"""A run's present status, which any computer that can read its store can compute."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.messages.errors import InputError
from orchestrator.runs import lease, requeue
from orchestrator.runs.billing import ledger
from orchestrator.runs.journal import is_run, load_any_spec, load_state, lost_spec_advice, run_names
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.cooldown import Cooldown
from orchestrator.runs.records.layout import RunKeys, attempt_number
from orchestrator.runs.records.machines import MachinePhase
from orchestrator.runs.records.messages import Heartbeat, find_heartbeat
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState, UserAction
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import in_parallel

_SILENT_ALLOCATION_S = 300.0  # A job at a cluster that has been silent for this long is taken to be back in the queue.


@dataclass(frozen=True)
class Status:
    """A run's spec and state at the time `at`, with the latest heartbeats applied."""

    spec: RunSpec
    state: RunState
    at: float
    supervised: bool = True
    damage: tuple[str, ...] = ()  # Each line says which of the run's records are lost, and what to do.

    @property
    def heartbeat(self) -> Heartbeat | None:
        """The latest heartbeat of an attempt that has made a step, or else the latest of any attempt."""
        heartbeats = [attempt.heartbeat for attempt in reversed(self.state.attempts) if attempt.heartbeat]
        return next((heartbeat for heartbeat in heartbeats if heartbeat.stepped_at), next(iter(heartbeats), None))

    @property
    def eval_loss(self) -> float | None:
        return self._latest("eval_loss")

    @property
    def eval_loss_before(self) -> float | None:
        """The evaluation loss of the starting weights."""
        return self._latest("eval_loss_before")

    @property
    def held_out(self) -> float | None:
        """The latest held-out figure as the objective names it, which is a reward or a loss."""
        return None if self.eval_loss is None else self.spec.recipe.training.objective.held_out_value(self.eval_loss)

    @property
    def held_out_before(self) -> float | None:
        loss = self.eval_loss_before
        return None if loss is None else self.spec.recipe.training.objective.held_out_value(loss)

    def figures(self) -> list[tuple[str, str]]:
        """Returns the name and the value of each figure of the latest step. Beside a reward, a loss says nothing."""
        if not (heartbeat := self.heartbeat):
            return []
        main = ("loss", heartbeat.loss) if heartbeat.reward is None else ("reward", heartbeat.reward)
        figures = (
            (*main, "{:.4f}"),
            ("answers", heartbeat.answer_tokens, "{:,.0f} tokens"),
            ("cut off", heartbeat.cut_off_share, "{:.0%}"),
        )
        return [(name, form.format(value)) for name, value, form in figures if value is not None]

    def _latest(self, name: str) -> float | None:
        values = (getattr(attempt.heartbeat, name, None) for attempt in reversed(self.state.attempts))
        return next((value for value in values if value is not None), None)

    @property
    def silent_s(self) -> float:
        """The time since the running worker's last heartbeat. It is infinite if no worker is running."""
        heartbeat = self.state.active.heartbeat if self.state.active else None
        return self.at - heartbeat.at if heartbeat and not heartbeat.outcome else math.inf

    @property
    def shown_state(self) -> str:
        """The state as the user sees it, which is `queued` while the run waits for an allocation at a cluster."""
        state = self.state
        if state.verdict or not (state.active and state.active.candidate.offer.capabilities.queued):
            return state.state
        heartbeat = state.active.heartbeat
        return "queued" if not heartbeat else "running" if heartbeat.training_since else state.state

    @property
    def queue_reason(self) -> str | None:
        """The reason that the cluster last gave for the wait of the run's attempt, or of its standby."""
        waiting = (attempt for attempt in self.state.under_way if attempt.is_queued)
        return next((self.state.machine(attempt.machine).queue_reason or None for attempt in waiting), None)

    @property
    def total_steps(self) -> int | None:
        return self.state.total_steps(self.spec)

    @property
    def cooldown(self) -> Cooldown:
        return self.state.cooldown(self.spec)

    @property
    def checkpoint_step(self) -> int:
        active = self.state.active
        return (active.heartbeat.checkpoint_step if active and active.heartbeat else None) or self.state.checkpoint_step

    @property
    def spent_usd(self) -> float:
        return ledger.spent_usd(self.spec, self.state, self.at)

    @property
    def eta_s(self) -> float | None:
        """The time until the job ends, from the measured speed, or from the plan until a speed has been measured."""
        active = self.state.active
        if not active or active.is_queued or self.state.verdict:
            return None
        if self.heartbeat and self.heartbeat.step_s and self.total_steps:
            return max(0, self.total_steps - active.step) * self.heartbeat.step_s
        total = self.total_steps
        remaining = (total - active.from_step) / (self.spec.total_steps or total) if total else 1.0
        return (
            max(0.0, active.candidate.hours(remaining) * 3600 - (self.at - active.started_at - active.queued_s)) or None
        )

    @property
    def may_still_be_billing(self) -> list[str]:
        """The paid machines that are not confirmed gone, although they are no longer needed or not supervised."""
        return [
            machine.name
            for machine in self.state.live_machines
            if machine.offer.capabilities.billed
            and machine.phase is not MachinePhase.QUEUED
            and (machine.phase is MachinePhase.RELEASING or self.state.verdict or not self.supervised)
        ]

    @property
    def supervisor(self) -> str | None:
        return None if self.state.finished else "alive" if self.supervised else "dead"

    @property
    def acts(self) -> list[UserAction]:
        """What people have done to the run, starting with its launch. The first release did not record who launched."""
        by = self.spec.launched_by
        return [*([UserAction(what="launched", by=by, at=self.spec.created_at)] if by else []), *self.state.acts]

    def to_json(self, notes: Sequence[str] = ()) -> dict[str, Any]:
        """Returns what `orch status --json` prints. `notes` are the messages of the launch or resume that preceded."""
        heartbeat, offers = self.heartbeat, self.state.offers
        return {
            "run": self.state.run,
            "job": self.spec.job.kind,
            "source_run": self.spec.job.source.run if self.spec.job.source else None,
            "state": self.shown_state,
            "queue_reason": self.queue_reason,
            "message": self.state.message,
            "step": self.state.step,
            "total_steps": self.total_steps,
            "cooldown": [descent.model_dump() for descent in self.cooldown.descents],
            "result_step": self.state.result_step,
            "checkpoint_step": self.checkpoint_step,
            **{name: getattr(heartbeat, name, None) for name in ("loss", "reward", "answer_tokens", "cut_off_share")},
            "eval_loss": self.eval_loss,
            "eval_loss_before": self.eval_loss_before,
            "tokens_per_second": heartbeat.tokens_per_second if heartbeat else None,
            "eta_s": self.eta_s,
            "spent_usd": self.spent_usd,
            "budget_usd": self.spec.budget_usd,
            "created_at": self.spec.created_at,
            "launched_by": self.spec.launched_by,
            "history": [act.model_dump() for act in self.acts],
            "kept_until": self.state.kept_until(self.at),
            "supervisor": self.supervisor,
            "may_still_be_billing": self.may_still_be_billing,
            "attempts": [
                _attempt_json(attempt, offers.get(attempt.machine, attempt.candidate.offer))
                for attempt in self.state.attempts
            ],
            "spares": [
                _standby_json(standby, offers.get(standby.machine, standby.candidate.offer))
                for standby in self.state.standbys
            ],
        } | {key: list(lines) for key, lines in (("notes", notes), ("damage", self.damage)) if lines}


def _attempt_json(attempt: Attempt, offer: Offer) -> dict[str, Any]:
    return {
        "attempt": attempt_number(attempt.id),
        "provider": offer.provider,
        "region": offer.region,
        "gpu": offer.gpu,
        "gpu_count": offer.gpu_count * offer.nodes,
        "spot": offer.spot,
        "usd_per_hour": offer.usd_per_hour,
        "machine": attempt.machine,
        "ranks": attempt.ranks * offer.nodes,
        "from_step": attempt.from_step,
        "to_step": attempt.step,
        "ended": attempt.ended,
    }


def _standby_json(standby: Attempt, offer: Offer) -> dict[str, Any]:
    fields = {key: value for key, value in _attempt_json(standby, offer).items() if not key.endswith("_step")}
    return fields | {"ready": bool(standby.heartbeat and standby.heartbeat.ready_at), "message": standby.message}


def read_status(store: Store, run: str) -> Status:
    spec = load_any_spec(store, run)
    state, now = load_state(store, run, None if spec.lost else spec.run_uid), store.now()
    damage = [lost_spec_advice(store, run)] if spec.lost else []
    if state.lost_events:
        damage.append(
            f"{state.lost_events:,} of the events in {store.url}/{RunKeys(run).events} cannot be read, so the bill "
            "may be off. `orch resume` and `orch cancel` find its machines without them."
        )
    for attempt in state.under_way:
        if heartbeat := find_heartbeat(store, run, attempt.id):
            state = state.with_heartbeat(attempt.id, heartbeat)
    for machine in requeue.changed_waits(state, heard_since=now - _SILENT_ALLOCATION_S):
        state = state.with_machine(machine)
    return Status(spec, state, now, not state.finished and lease.holder(store, run, now) is not None, tuple(damage))


class _Index(codec.Record):
    """A cache of the statuses of finished runs, so that listing a thousand runs takes a few requests."""

    # This maps a run's name to the version of its summary in the store, and to its status as JSON.
    runs: dict[str, tuple[str, dict[str, Any]]] = {}


def list_statuses(store: Store) -> list[dict[str, Any]]:
    """Returns every run's status as JSON, oldest first. A run that cannot be read has only `run` and `error`."""
    summaries, names = {entry.key: entry.version for entry in store.list(layout.SUMMARIES)}, run_names(store)
    versions = {run: version for run in names if (version := summaries.get(RunKeys(run).summary))}
    cached = _Index()
    with suppress(codec.DamagedRecord, codec.NewerFormat):
        cached = codec.read_optional(store, layout.INDEX, _Index) or cached

    def status_json(run: str) -> dict[str, Any]:
        try:
            return read_status(store, run).to_json()
        except (codec.DamagedRecord, codec.NewerFormat, InputError) as error:
            return {"run": run, "error": str(error)}

    # A cached row is stale if the run's summary has changed, or if an earlier version of orch wrote it without a
    # newer key.
    rows = {
        run: row
        for run, (version, row) in cached.runs.items()
        if versions.get(run) == version and "queue_reason" in row
    }
    # A run has no summary if that was lost, or if only the run's own folder was copied here.
    without_summary = [run for run in names if run not in versions and is_run(store, run)]
    to_read = [run for run in (*versions, *without_summary) if run not in rows]
    rows |= zip(to_read, in_parallel(status_json, to_read), strict=True)
    finished = {
        run: (versions[run], row)
        for run, row in rows.items()
        if run in versions
        and not row.keys() & {"error", "damage"}
        and row["supervisor"] is None
        and not row["may_still_be_billing"]
    }
    if finished.keys() != cached.runs.keys() or any(run in finished for run in to_read):
        with suppress(StoreError):  # A reader may have no right to write.
            codec.write(store, layout.INDEX, _Index(runs=finished))
    return sorted(rows.values(), key=lambda row: (row.get("created_at", 0), row["run"]))
