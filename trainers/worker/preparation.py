"""Everything between a worker's start and its job's: the host check, downloads and set-up."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.runs.billing.stages import OWN_SETUP
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import AttemptSpec, Outcome
from orchestrator.runs.records.offers import Capabilities
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import folder_bytes, get_folder
from orchestrator.storage.retrying import RetryingStore
from trainers.runtime.store_cache import filled_once
from trainers.session.link import Assignment, FileLink
from trainers.worker import commands, host
from trainers.worker.commands import Command
from trainers.worker.gpus import Gpus
from trainers.worker.nodes import Nodes, node_root
from trainers.worker.overlay import make_overlay, own_python
from trainers.worker.progress import Progress
from trainers.worker.scratch import Scratch


class Ended(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class Context:
    """What every part of a worker knows."""

    store: Store
    spec: RunSpec
    attempt: AttemptSpec
    nodes: Nodes
    scratch: Scratch

    @property
    def keys(self) -> AttemptKeys:
        return AttemptKeys(self.spec.name, self.attempt.id)

    @property
    def capabilities(self) -> Capabilities:
        return self.attempt.candidate.offer.capabilities

    @property
    def retry_timeout_s(self) -> float:
        return self.spec.recipe.checkpoint.max_unsaved_minutes * 60

    def retrying_store(self, progress: Progress) -> Store:
        return RetryingStore(self.store, self.retry_timeout_s, progress.waits_for_store)


def prepare(context: Context, progress: Progress, gpus: Gpus | None, run: Callable[[str, Command], None]) -> Command:
    """Returns the job's command. `run` runs a named set-up command to its end."""
    spec, attempt, nodes, scratch = context.spec, context.attempt, context.nodes, context.scratch
    if context.capabilities.remote and (problem := _host_problem(context, progress, gpus)):
        raise Ended(Outcome(kind="bad_host", message=problem))
    uploads = {kind: _fetch(context, progress, kind) for kind in spec.uploads}
    progress.set(phase="starting")
    assignment = Assignment(
        store_url=context.store.url, spec=spec, attempt=attempt, scratch=scratch.root, uploads=uploads
    )
    FileLink(scratch.link).assign(assignment)
    if not spec.job.runs_command:
        return commands.trainer(spec, attempt, nodes, scratch)
    progress.enter_stage(OWN_SETUP)
    return _set_up_script(context, uploads.get("workdir"), run)


def _host_problem(context: Context, progress: Progress, gpus: Gpus | None) -> str | None:
    recipe = context.spec.recipe
    torch_cuda = None if recipe.requirements or recipe.setup else host.torch_cuda_version()  # It may bring its own.
    offer = context.attempt.candidate.offer
    problem = host.gpu_problem(offer, gpus, torch_cuda) or host.cuda_problem(offer, gpus)
    if problem or context.capabilities.owned:  # A slow disk or link is no reason to pay for another machine.
        return problem
    return host.disk_problem(context.scratch.root) or host.network_problem(
        context.store,
        node_root(context.keys, context.nodes.rank),
        lambda up, down: progress.add(uploaded_bytes=up, downloaded_bytes=down),
    )


def _fetch(context: Context, progress: Progress, kind: str) -> Path:
    progress.set(phase="downloading")
    folder = fetch_upload(context.retrying_store(progress), context, kind)
    progress.add(downloaded_bytes=folder_bytes(folder))
    return folder


def fetch_upload(store: Store, context: Context, kind: str) -> Path:
    prefix = context.spec.uploads[kind]

    def fill(folder: Path) -> None:
        if kind != "workdir" or store.list(prefix):  # It may be empty.
            get_folder(store, prefix, folder)

    return filled_once(context.scratch / "uploads" / kind, fill)


def _set_up_script(context: Context, uploaded: Path | None, run: Callable[[str, Command], None]) -> Command:
    spec, recipe, scratch = context.spec, context.spec.recipe, context.scratch
    workdir = uploaded or (
        Path(recipe.workdir) if recipe.workdir and not context.capabilities.remote else scratch / "workdir"
    )
    for folder in (workdir, scratch.checkpoints, scratch.output):
        folder.mkdir(parents=True, exist_ok=True)
    scratch.metrics_file.touch()
    if uploaded:
        _make_programs_executable(uploaded)
    installs = recipe.requirements or (recipe.setup and ("pip" in recipe.setup or context.capabilities.remote))
    needs_overlay = installs or _sets_python_path(recipe.command or "", workdir)
    python = make_overlay(scratch / "venv") if needs_overlay else own_python(scratch / "bin")
    env = commands.script_environment(spec, context.attempt, context.nodes, scratch, python)
    if needs_overlay:
        env["VIRTUAL_ENV"] = str(scratch / "venv")
    if recipe.requirements:
        install = [str(python), "-m", "pip", "install", "--disable-pip-version-check", "-r", recipe.requirements]
        run("requirements", commands.shell(shlex.join(install), env, workdir))
    if recipe.setup:
        run("setup", commands.shell(recipe.setup, env, workdir))
    return commands.shell(recipe.command or "", commands.with_lasting_filters(env, scratch / "filters"), workdir)


def _sets_python_path(command: str, workdir: Path) -> bool:
    """Such a command may drop the folder of orch's start-up file, which only an overlay can put back."""
    scripts = [workdir / word for word in re.findall(r"[\w./-]+\.(?:ba)?sh\b", command)]
    readable = (each for each in scripts if each.is_file() and os.access(each, os.R_OK))
    return "PYTHONPATH" in command or any(b"PYTHONPATH" in each.read_bytes() for each in readable)


def _make_programs_executable(folder: Path) -> None:
    """A store keeps no file modes."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            if file.read(4).startswith((b"#!", b"\x7fELF")):
                path.chmod(0o755)
