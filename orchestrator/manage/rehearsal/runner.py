"""Plan the rehearsal, see it through, and leave nothing behind."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import InputError, OrchError
from orchestrator.launch.checks import Finding
from orchestrator.launch.create import create_run
from orchestrator.launch.draft import Draft, prepare_launch
from orchestrator.manage.cleanup import delete_run
from orchestrator.manage.export import export_run
from orchestrator.manage.rehearsal import sample
from orchestrator.manage.rehearsal.stages import Stages
from orchestrator.providers.registry import traits_of, with_provider, without_hosts
from orchestrator.recipe.schema import Recipe
from orchestrator.runs import checkup
from orchestrator.runs.books.status import Status, read_status
from orchestrator.runs.store.base import Store
from orchestrator.runs.streams.logs import read_logs
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.supervisor import control
from orchestrator.supervisor.loop import Observer
from orchestrator.text.cleaning import REDACTED, Redactor, plain

_IDENTIFYING = re.compile(r"\b\d{12}\b|\bA[KS]IA[A-Z0-9]{16}\b|(?<=:user/)\S+|[\w.+-]+@[\w-]+\.[\w.]+")


def draft_rehearsal(
    folder: Path,
    like: Recipe | None,
    store: str | None,
    provider: str | None,
    progress: Callable[[str], None],
    *,
    detach: bool = False,
) -> Draft:
    """With `like`, that recipe's bucket, providers, regions and image are the ones tried."""
    recipe = sample.write_sample(folder)
    if like:
        where = {name: getattr(like.compute, name) for name in ("providers", "regions", "image")}
        recipe = recipe.changed("compute", **where).changed("checkpoint", store=like.checkpoint.store)
    recipe = without_hosts(with_provider(recipe, provider), "--rent")
    if not all(traits.billed for traits in traits_of(recipe)):
        raise InputError("--rent tries a cloud. To try this computer, run `orch launch RECIPE --smoke`.")
    draft = prepare_launch(recipe, store=store, detach=detach, progress=progress)
    return replace(draft, spec=draft.spec.but(preempt_at=(sample.KILL_AFTER_STEP,), max_faults=1))


def rehearse(draft: Draft, observer: Observer, *, detach: bool = False) -> list[Finding]:
    """Whatever happens, Ctrl-C included, the machine is deleted before this ends."""
    store, run, stages = draft.store, create_run(draft).name, Stages()

    def show(status: Status, news: Sequence[str]) -> None:
        observer(status, list(map(shareable, news)))

    def watch(status: Status, news: Sequence[str]) -> None:
        show(status, news)
        stages.see(status)

    try:
        control.attend(store, run, detach=detach, observer=watch)
        if detach:
            control.follow(store, run, watch)
    finally:
        control.cancel(store, run, save=False, observer=show)
    status = read_status(store, run)
    if status.state.verdict == "cancelled":  # A detached supervisor was lost before the run's end.
        stages.see(status)
    if paid := [machine for machine in status.state.machines if machine.billed_from]:
        gone = f"{paid[-1].offer.provider} confirms that {paid[-1].name} is gone."
        stages.add(Finding("delete", "ok", gone), status)
    if status.state.verdict == "succeeded":
        stages.add(_check_export(store, run), status)
    findings = [*stages.findings, *checkup_findings(text for _, _, text in read_logs(store, run))]
    said = " ".join(finding.message for finding in findings)
    refusals = (str(each) for each in status.state.refusals if each.kind != "capacity" and each.message not in said)
    findings = [*(Finding("rent", "warning", text) for text in dict.fromkeys(refusals)), *findings]
    if any(finding.status == "failed" for finding in findings) and any(a.beat for a in status.state.attempts):
        return [*findings, Finding("logs", "warning", f"`orch logs {run}` has more. `orch delete {run}` removes it.")]
    delete_run(store, run)
    return findings


def checkup_findings(log: Iterable[str]) -> list[Finding]:
    """None where the trainer never got that far."""
    checks = checkup.in_log("".join(log).splitlines())
    findings = [Finding("methods", "failed", f"{each.name}: {each.problem}") for each in checks if each.problem]
    notes = dict.fromkeys(note for each in checks for note in each.notes)
    if checks and not findings:
        names = ", ".join(each.name for each in checks if not each.skipped)
        findings = [
            Finding("methods", "ok", f"These follow the CPU's results, and resume with the same bits: {names}.")
        ]
    return [*findings, *(Finding("methods", "warning", note) for note in notes)]


def _check_export(store: Store, run: str) -> Finding:
    def refuse(warning: str) -> None:
        raise OrchError(warning)

    try:
        with tempfile.TemporaryDirectory(prefix="orch-") as folder:
            export_run(store, run, Path(folder), warn=refuse)
            weights = sample.count_weights(Path(folder))
        losses = read_metrics(store, run).loss
        if not (len(losses) == sample.STEPS and losses[-1] < losses[0]):
            raise OrchError(f"The loss should fall over {sample.STEPS} steps, but it was {losses.round(2).tolist()}.")
    except (OrchError, OSError) as error:
        return Finding("export", "failed", str(error))
    fall = f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}."
    return Finding("export", "ok", f"Downloaded {weights:,} weights, all finite and with their checksums. {fall}")


def shareable(text: str) -> str:
    """Without secrets, account numbers, users' names or the home folder."""
    text = _IDENTIFYING.sub(REDACTED, Redactor(os.environ, ())(plain(text)))
    return text.replace(f"{Path.home()}/", "~/")
