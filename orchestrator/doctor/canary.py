"""Runs the canary of `orch doctor --rent`: a tiny run on a rented GPU that tests every stage, and is then deleted."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.cleanup.delete import delete_run
from orchestrator.doctor import canary_job
from orchestrator.doctor.canary_job import KILL_AFTER_STEP, STEPS
from orchestrator.launch.checks import Finding
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan, prepare_launch
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd
from orchestrator.providers.registry import capabilities_of, with_provider, without_hosts
from orchestrator.recipe.schema import Recipe
from orchestrator.results.export import export_run
from orchestrator.runs import checkup
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, read_status
from orchestrator.runs.streams.logs import read_logs
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.base import Store
from orchestrator.supervisor import control
from orchestrator.supervisor.loop import Observer
from orchestrator.text.cleaning import REDACTED, Redactor, strip_control_codes


def _report_rent(state: RunState) -> str | None:
    machine = next(
        (machine for machine in state.machines if "ssh" in machine.handle and machine.role == "worker"), None
    )
    if machine is None:
        return None
    price = usd(machine.offer.total_usd_per_hour)
    return f"{machine.offer}, {price}/h. It is what was ordered, and its watchdog finds it at the provider."


def _report_training(state: RunState) -> str | None:
    saved = state.checkpoint_step >= KILL_AFTER_STEP
    return f"Trained {KILL_AFTER_STEP} steps, and saved them to the bucket." if saved else None


def _report_resume(state: RunState) -> str | None:
    has_resumed = any(
        attempt.heartbeat and attempt.heartbeat.training_since and attempt.from_step >= KILL_AFTER_STEP
        for attempt in state.attempts
    )
    return f"Killed after step {KILL_AFTER_STEP}, and went on from the bucket." if has_resumed else None


def _report_finish(state: RunState) -> str | None:
    return f"Reached step {STEPS}, and stored the model." if state.verdict == "succeeded" else None


# Each function returns a report once the run has passed its stage, and None before that.
_STAGES: dict[str, Callable[[RunState], str | None]] = {
    "rent": _report_rent,
    "train": _report_training,
    "resume": _report_resume,
    "finish": _report_finish,
}


class Stages:
    """Collects a finding for each stage of the canary, with the time and the money spent since the previous stage."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._waiting = list(_STAGES)
        self._last_stage_at, self._spent_usd = time.monotonic(), 0.0

    def update(self, status: Status) -> None:
        """Adds a finding for each stage that the run has passed, and a failure if it has ended before the next."""
        while self._waiting and (text := _STAGES[self._waiting[0]](status.state)):
            self.add(Finding(self._waiting.pop(0), "ok", text), status)
        if self._waiting and status.state.verdict:
            self.add(Finding(self._waiting[0], "failed", status.state.message), status)
            self._waiting.clear()

    def add(self, finding: Finding, status: Status) -> None:
        now, spent_usd = time.monotonic(), max(status.spent_usd, self._spent_usd)
        self.findings.append(
            finding.with_time_and_cost(round(now - self._last_stage_at, 1), round(spent_usd - self._spent_usd, 6))
        )
        self._last_stage_at, self._spent_usd = now, spent_usd


_IDENTIFYING_TEXT = re.compile(r"\b\d{12}\b|\bA[KS]IA[A-Z0-9]{16}\b|(?<=:user/)\S+|[\w.+-]+@[\w-]+\.[\w.]+")


def prepare_canary(
    folder: Path,
    user_recipe: Recipe | None,
    store: str | None,
    provider: str | None,
    progress: Callable[[str], None],
    *,
    detach: bool = False,
) -> LaunchPlan:
    """Plans the canary, with its files in `folder`.

    It tries the store, providers, regions and image of `user_recipe`.
    """
    recipe = canary_job.write_sample(folder)
    if user_recipe:
        placement = {name: getattr(user_recipe.compute, name) for name in ("providers", "regions", "image")}
        recipe = recipe.changed("compute", **placement).changed("checkpoint", store=user_recipe.checkpoint.store)
    recipe = without_hosts(with_provider(recipe, provider), "--rent")
    if not all(capabilities.billed for capabilities in capabilities_of(recipe)):
        raise InputError("--rent tries a cloud. To try this computer, run `orch launch RECIPE --smoke`.")
    launch_plan = prepare_launch(recipe, LaunchOptions(store=store, detach=detach), progress=progress)
    return replace(launch_plan, spec=launch_plan.spec.replace(preempt_at=(canary_job.KILL_AFTER_STEP,), max_faults=1))


def run_canary(launch_plan: LaunchPlan, observer: Observer, *, detach: bool = False) -> list[Finding]:
    """Runs the canary and returns its findings. Its machine is deleted whatever happens, Ctrl-C included."""
    store, run, stages = launch_plan.store, create_run(launch_plan).name, Stages()

    def show(status: Status, notices: Sequence[Notice]) -> None:
        observer(status, [notice.with_text(redact_identity(notice.text)) for notice in notices])

    def watch(status: Status, notices: Sequence[Notice]) -> None:
        show(status, notices)
        stages.update(status)

    try:
        control.supervise_or_detach(store, run, detach=detach, observer=watch)
        if detach:
            control.follow(store, run, watch)
    finally:
        control.cancel(store, run, save=False, observer=show)
    status = read_status(store, run)
    if status.state.verdict == "cancelled":  # A detached supervisor was lost before the run's end.
        stages.update(status)
    if billed := [machine for machine in status.state.machines if machine.billed_from]:
        gone = f"{billed[-1].offer.provider} confirms that {billed[-1].name} is gone."
        stages.add(Finding("delete", "ok", gone), status)
    if status.state.verdict == "succeeded":
        stages.add(_check_export(store, run), status)
    findings = [*stages.findings, *checkup_findings(text for _, _, text in read_logs(store, run))]
    reported = " ".join(finding.message for finding in findings)
    refusals = (
        str(refusal)
        for refusal in status.state.refusals
        if refusal.kind != "capacity" and refusal.message not in reported
    )
    findings = [*(Finding("rent", "warning", text) for text in dict.fromkeys(refusals)), *findings]
    if any(finding.status == "failed" for finding in findings) and any(
        attempt.heartbeat for attempt in status.state.attempts
    ):
        return [*findings, Finding("logs", "warning", f"`orch logs {run}` has more. `orch delete {run}` removes it.")]
    delete_run(store, run)
    return findings


def checkup_findings(log: Iterable[str]) -> list[Finding]:
    """Returns the findings of the trainer's checkup of each method, or none if the log holds no checkup."""
    checks = checkup.from_log("".join(log).splitlines())
    findings = [Finding("methods", "failed", f"{check.name}: {check.problem}") for check in checks if check.problem]
    notes = dict.fromkeys(note for check in checks for note in check.notes)
    if checks and not findings:
        names = ", ".join(check.name for check in checks if not check.skipped)
        findings = [
            Finding("methods", "ok", f"These follow the CPU's results, and resume with the same bits: {names}.")
        ]
    return [*findings, *(Finding("methods", "warning", note) for note in notes)]


def _check_export(store: Store, run: str) -> Finding:
    """Exports the canary's model, and checks its weights and that its loss fell. Any warning counts as a failure."""

    def refuse(warning: str) -> None:
        raise OrchError(warning)

    try:
        with tempfile.TemporaryDirectory(prefix="orch-") as folder:
            export_run(store, run, Path(folder), warn=refuse)
            weights = canary_job.count_weights(Path(folder))
        losses = read_metrics(store, run).loss
        if not (len(losses) == canary_job.STEPS and losses[-1] < losses[0]):
            raise OrchError(
                f"The loss should fall over {canary_job.STEPS} steps, but it was {losses.round(2).tolist()}."
            )
    except (OrchError, OSError) as error:
        return Finding("export", "failed", str(error))
    fall = f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}."
    return Finding("export", "ok", f"Downloaded {weights:,} weights, all finite and with their checksums. {fall}")


def redact_identity(text: str) -> str:
    """Returns the text without secrets, account numbers, users' names or the home folder."""
    text = _IDENTIFYING_TEXT.sub(REDACTED, Redactor(os.environ, ())(strip_control_codes(text)))
    return text.replace(f"{Path.home()}/", "~/")
