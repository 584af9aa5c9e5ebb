"""Does everything between a worker's start and its job's: the host check, downloads, set-up, and a standby's wait."""

import os
import re
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.files import hub
from orchestrator.recipe.secrets import job_env
from orchestrator.runs.billing.stages import USER_SETUP
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import STANDBY_TIMEOUT_S, AttemptSpec, Outcome
from orchestrator.runs.records.offers import Capabilities
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import folder_bytes, get_folder
from orchestrator.storage.retrying import RetryingStore
from orchestrator.system.threads import start_thread
from trainers.runtime.fence import Fence
from trainers.runtime.store_cache import fill_once
from trainers.session.link import Assignment, FileLink
from trainers.worker import commands, host
from trainers.worker.commands import Command, make_overlay, worker_python
from trainers.worker.gpus import Gpus
from trainers.worker.nodes import Nodes, node_root
from trainers.worker.progress import Progress
from trainers.worker.scratch import Scratch

_PROMOTION_POLL_S = 0.25


class EndedBeforeStart(Exception):
    """Ends the attempt with this outcome before its job has started."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class WorkerContext:
    """Holds what every part of a worker needs to know about its attempt."""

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
        return RetryingStore(self.store, self.retry_timeout_s, progress.on_store_wait)


def prepare(
    context: WorkerContext, progress: Progress, gpus: Gpus | None, run_set_up: Callable[[str, Command], None]
) -> Command:
    """Checks the host, downloads the uploaded folders, runs any set-up, and returns the job's command.

    `run_set_up` runs a named set-up command to its end.
    """
    spec, attempt, nodes, scratch = context.spec, context.attempt, context.nodes, context.scratch
    if context.capabilities.remote and (problem := _host_problem(context, progress, gpus)):
        raise EndedBeforeStart(Outcome(kind="bad_host", message=problem))
    if context.capabilities.queued and _must_work_offline(context):
        os.environ["HF_HUB_OFFLINE"] = "1"  # Otherwise transformers fails as it looks for files that the model lacks.
    uploads = {kind: _download_upload(context, progress, kind) for kind in spec.uploads}
    progress.set(phase="starting")
    assignment = Assignment(
        store_url=context.store.url, spec=spec, attempt=attempt, scratch=scratch.root, uploads=uploads
    )
    FileLink(scratch.link).write_assignment(assignment)
    if not spec.job.runs_command:
        if requirements := spec.recipe.requirements:  # Only the process of the reward functions uses the overlay.
            progress.enter_stage(USER_SETUP)
            python = make_overlay(scratch.overlay)
            env = commands.script_environment(spec, attempt, nodes, scratch, python)
            run_set_up("requirements", _install_command(python, requirements, env, uploads["workdir"]))
        return commands.trainer_command(spec, attempt, nodes, scratch)
    progress.enter_stage(USER_SETUP)
    return _set_up_script(context, uploads.get("workdir"), run_set_up)


def _host_problem(context: WorkerContext, progress: Progress, gpus: Gpus | None) -> str | None:
    recipe = context.spec.recipe
    # A recipe with requirements or a set-up may install another torch.
    torch_cuda = None if recipe.requirements or recipe.setup else host.torch_cuda_version()
    offer = context.attempt.candidate.offer
    problem = host.gpu_problem(offer, gpus, torch_cuda) or host.cuda_problem(offer, gpus)
    # On an own host, a slow disk or link is no reason to pay for another machine.
    if problem or context.capabilities.owned:
        return problem
    return host.disk_problem(context.scratch.root) or host.network_problem(
        context.store,
        node_root(context.keys, context.nodes.rank),
        lambda up, down: progress.add(uploaded_bytes=up, downloaded_bytes=down),
    )


def _must_work_offline(context: WorkerContext) -> bool:
    """Returns whether this node cannot reach the hub, and has models on its disk that were downloaded ahead."""
    from huggingface_hub import constants

    if not any(Path(constants.HF_HUB_CACHE).glob("models--*")):
        return False
    return not hub.is_reachable(job_env(context.spec.recipe).get("HF_ENDPOINT") or hub.endpoint())


def _download_upload(context: WorkerContext, progress: Progress, kind: str) -> Path:
    progress.set(phase="downloading")
    folder = fetch_upload(context.retrying_store(progress), context, kind)
    progress.add(downloaded_bytes=folder_bytes(folder))
    return folder


def fetch_upload(store: Store, context: WorkerContext, kind: str) -> Path:
    """Returns the local copy of a folder that the launch uploaded. It is downloaded only once on each node."""
    prefix = context.spec.uploads[kind]

    def fill(folder: Path) -> None:
        if kind != "workdir" or store.list(prefix):  # A working folder may be empty.
            get_folder(store, prefix, folder)

    return fill_once(context.scratch / "uploads" / kind, fill)


def _set_up_script(
    context: WorkerContext, uploaded: Path | None, run_set_up: Callable[[str, Command], None]
) -> Command:
    """Builds the environment of a recipe's `command`, runs its requirements and set-up, and returns the command."""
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
    python = make_overlay(scratch.overlay) if needs_overlay else worker_python(scratch / "bin")
    env = commands.script_environment(spec, context.attempt, context.nodes, scratch, python)
    if needs_overlay:
        env["VIRTUAL_ENV"] = str(scratch.overlay)
    if recipe.requirements:
        run_set_up("requirements", _install_command(python, recipe.requirements, env, workdir))
    if recipe.setup:
        run_set_up("setup", commands.shell_command(recipe.setup, env, workdir))
    return commands.shell_command(
        recipe.command or "", commands.with_sigterm_proof_filters(env, scratch / "filters"), workdir
    )


def pip_install(python: Path, requirements: str) -> list[str]:
    return [str(python), "-m", "pip", "install", "--disable-pip-version-check", "-r", requirements]


def _install_command(python: Path, requirements: str, env: dict[str, str], workdir: Path) -> Command:
    return commands.shell_command(shlex.join(pip_install(python, requirements)), env, workdir)


def _sets_python_path(command: str, workdir: Path) -> bool:
    """Returns whether the command, or a shell script that it names, mentions PYTHONPATH.

    Such a command may drop the folder of orch's sitecustomize, which only an overlay environment can put back.
    """
    scripts = [workdir / word for word in re.findall(r"[\w./-]+\.(?:ba)?sh\b", command)]
    readable = (script for script in scripts if script.is_file() and os.access(script, os.R_OK))
    return "PYTHONPATH" in command or any(b"PYTHONPATH" in script.read_bytes() for script in readable)


def _make_programs_executable(folder: Path) -> None:
    """Marks scripts and binaries as executable, since a store keeps no file modes."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            if file.read(4).startswith((b"#!", b"\x7fELF")):
                path.chmod(0o755)


class Standby:
    """Lets a standby worker prepare its job while another machine trains, and wait to be promoted.

    A worker that is not a standby counts as promoted from the start.
    """

    def __init__(self, context: WorkerContext, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self.promoted = threading.Event()
        if context.attempt.standby:
            progress.set(standby=True)
            start_thread(self._await_promotion)
        else:
            self.promoted.set()

    @property
    def is_waiting(self) -> bool:
        return self._progress.heartbeat.ready_at is not None and not self.promoted.is_set()

    def poll(self) -> Outcome | None:
        """Reports the standby as ready once its job is about to restore.

        Returns an outcome if it has waited too long.
        """
        heartbeat = self._progress.heartbeat
        if self.promoted.is_set():
            return None
        if heartbeat.ready_at is None and heartbeat.phase == "restoring":
            self._progress.set(ready_at=time.time())
            self._progress.heartbeat_due.set()
        elif heartbeat.ready_at and time.time() - heartbeat.ready_at > STANDBY_TIMEOUT_S:
            return Outcome(kind="stopped", stop_reason="move", message="No supervisor handed the job over to it.")
        return None

    def _await_promotion(self) -> None:
        context = self._context
        fence = Fence(context.spec, context.attempt)
        while not fence.is_promoted(context.store):
            time.sleep(_PROMOTION_POLL_S if self.is_waiting else min(1.0, context.attempt.heartbeat_s))
        self._progress.set(standby=False)
        self.promoted.set()
