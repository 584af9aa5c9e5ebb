"""Creates the session for a user's script: under a worker if orch launched the script, or else with only a store."""

import os
import shlex
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from shutil import rmtree

from pydantic import ValidationError

from orchestrator import __version__
from orchestrator.checkpoints.intervals import has_interval
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.recipe.schema import Checkpoint, Recipe
from orchestrator.runs.clock import Clock
from orchestrator.runs.locate import StoreName, remember_store, store_url
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import find_spec, write_spec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys, attempt_id, attempt_number
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.offers import LOCAL, Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.streams.metrics import MetricsWriter
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.open import open_store
from orchestrator.system.threads import start_thread
from trainers.runtime.ranks import Ranks, distributed
from trainers.session.link import LINK_VARIABLE, Assignment, FileLink, Link, Report
from trainers.session.session import Session
from trainers.worker.progress import Progress

STOPPED_EXIT_CODE = 75  # This is EX_TEMPFAIL. With 0, `train && publish` would go on with a half-trained model.
_FLUSH_S = 10.0


def script_session(store: StoreName, name: str | None, **intervals: float | None) -> Session:
    """Returns a script's session. Every rank must call this together.

    Under `orch launch`, the run's own store and name apply, and the recipe's checkpoint settings override the
    arguments.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed():
        raise InputError("The ranks have not met yet. Create the Accelerator, or call init_process_group, before this.")
    try:
        settings = Checkpoint.model_validate({key: value for key, value in intervals.items() if value is not None})
        if LINK_VARIABLE not in os.environ:
            return _standalone_session(store, name, settings)
    except ValidationError as error:
        raise InputError("\n".join(f"{problem['loc'][0]}: {problem['msg']}." for problem in error.errors())) from error
    link = FileLink(Path(os.environ[LINK_VARIABLE]))
    assignment = link.assignment()
    recipe = assignment.spec.recipe
    from_recipe = recipe.checkpoint.model_dump(exclude_defaults=True)
    if has_interval(recipe.checkpoint):
        settings = Checkpoint(keep=settings.keep)
    recipe = recipe.changed("checkpoint", **settings.model_dump(exclude_defaults=True) | from_recipe)
    return Session(assignment.replace(spec=assignment.spec.replace(recipe=recipe)), link)


def _standalone_session(store_name: StoreName, name: str | None, settings: Checkpoint) -> Session:
    url = store_url(store_name)
    if not url:
        raise InputError(
            "Checkpoints need a store. Pass store=, set ORCH_STORE, or run this script with `orch launch`."
        )
    store, ranks = open_store(url), Ranks()
    name = name or os.environ.get("ORCH_RUN") or Path(sys.argv[0]).stem
    recipe = Recipe(name=name, command=shlex.join(["python", *sys.argv]), workdir=os.getcwd(), checkpoint=settings)
    spec = RunSpec(recipe=recipe, created_at=time.time(), orch_version=__version__)
    attempt = AttemptSpec(
        id=ranks.run_on_first(lambda: _register_attempt(store, spec).encode()).decode(),
        machine="",
        candidate=Candidate(offer=Offer(provider=LOCAL)),
        ranks=ranks.count,
        heartbeat_s=_FLUSH_S,
    )
    scratch = Path(tempfile.mkdtemp(prefix="orch-"))
    link = _DirectLink(store, AttemptKeys(name, attempt.id)) if ranks.rank == 0 else Link()
    session = Session(Assignment(store_url=store.url, spec=spec, attempt=attempt, scratch=scratch), link)
    weakref.finalize(session, rmtree, scratch, ignore_errors=True)
    return session


def _register_attempt(store: Store, spec: RunSpec) -> str:
    """Creates the run if it is new, and returns the id of a new attempt, which sorts after all earlier ones."""
    keys = RunKeys(spec.name)
    if store.list(keys.events):
        raise InputError(
            f"Run {spec.name} in {store.url} belongs to `orch launch`. Go on with `orch resume {spec.name}`, "
            "or pass another name=."
        )
    if not find_spec(store, keys.run):
        write_spec(store, spec)
    earlier = [
        name for name in (*store.folders(keys.attempts), *store.folders(keys.checkpoints)) if name[:6].isdecimal()
    ]
    remember_store(store, spec.name)
    return attempt_id(max(map(attempt_number, earlier), default=0) + 1, Clock().token())


class _DirectLink(Link):
    """Stands in for a worker on rank 0: it writes the metrics and the heartbeat to the store itself."""

    def __init__(self, store: Store, keys: AttemptKeys) -> None:
        self._store, self._keys = store, keys
        self._metrics = MetricsWriter(store, keys)
        self._progress = Progress(self._metrics.add, _print_message)
        self._flushing = threading.Lock()
        start_thread(self._keep_flushing)

    def send(self, report: Report) -> None:
        if report.sigterm:
            return
        self._progress.apply_report(report)
        if report.status.get("from_step"):
            _print_message(f"Run {self._keys.run} goes on from step {report.status['from_step']}.")
        if report.outcome:
            heartbeat = self._progress.heartbeat
            if report.outcome.kind == "stopped":
                _print_message(
                    f"Stopped at step {heartbeat.step}, with step {heartbeat.checkpoint_step or 0} saved. "
                    "Run again to go on."
                )
            # The message is dropped, because no worker redacts secrets from it.
            self._progress.set(outcome=report.outcome.replace(message=""))
            try:
                self._flush()
            except OrchError as error:
                _print_message(f"The last metrics were not stored. {error}")

    def _keep_flushing(self) -> None:
        while not self._progress.heartbeat.outcome:
            self._progress.heartbeat_due.clear()
            with suppress(StoreError):
                self._flush()
            time.sleep(1.0)
            self._progress.heartbeat_due.wait(_FLUSH_S)

    def _flush(self) -> None:
        with self._flushing:
            self._metrics.flush()
            self._progress.add(count=1)
            codec.write(self._store, self._keys.heartbeat, self._progress.heartbeat.replace(at=time.time()))


def _print_message(text: str) -> None:
    print(f"orch: {text}", file=sys.stderr)
