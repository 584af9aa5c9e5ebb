"""Choose the checkpoint to resume from, and the one before it when that turns out to be damaged."""

from collections.abc import Callable

from orchestrator.checkpoints.catalog import CLAIM, Catalog, Claim
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys, attempt_ids
from orchestrator.runs.records.messages import find_heartbeat
from orchestrator.storage.base import Store


class NoUsableCheckpoint(OrchError):
    pass


class Recovery:
    """Call `choose`; if what it gives is damaged, call `reject` and choose again."""

    def __init__(self, store: Store, run: str, attempt: str | None, on_warning: Callable[[str], None]) -> None:
        """Without an attempt it only reads, and nothing keeps a running worker from deleting its choice."""
        self._store, self._run, self._attempt, self._on_warning = store, run, attempt, on_warning
        self._rejected: dict[str, str] = {}

    def choose(self) -> Manifest | None:
        """None only for a run that never committed a checkpoint."""
        # The claim comes before the listing. A predecessor that has not seen it will see it before its next
        # round of deletions, and the round that it is in spares the checkpoints that we will list as newest.
        if self._attempt is not None:
            key = RunKeys(self._run).attempt(self._attempt).checkpoints + CLAIM
            codec.write(self._store, key, Claim(damaged=self._rejected))
        catalog = Catalog(self._store, self._run)
        problems = []
        for place in reversed(catalog.committed):
            if (found := catalog.inspect(place)) is None:
                continue
            if problem := found.problem or self._rejected.get(place.path):
                problems.append(f"the checkpoint of step {place.step} is damaged: {problem}")
                continue
            if problems:
                self._on_warning(f"Falling back to step {place.step}, since {'; '.join(problems[:5])}.")
            return found.manifest
        if not problems and (step := self._reported_step()):
            problems.append(f"the checkpoint of step {step} was committed, but its manifest is gone")
        if problems or self._rejected or catalog.committed:
            raise NoUsableCheckpoint(
                f"Run {self._run} has no usable checkpoint: {'; '.join(problems[:5]) or 'they were just deleted'}. "
                f"It will not start again from step 0 unasked. Put good copies back under "
                f"{self._store.url}/{RunKeys(self._run).checkpoints} and run `orch resume {self._run}`, "
                "or launch it under a new name to start over."
            )
        return None

    def reject(self, manifest: Manifest, problem: str) -> None:
        """The next `choose` records it, so that retention does not count this one among those that it keeps."""
        self._rejected[manifest.path] = problem

    def _reported_step(self) -> int | None:
        """A second witness, for when the manifests themselves are lost."""
        for attempt in reversed(attempt_ids(self._store, self._run)):
            heartbeat = find_heartbeat(self._store, self._run, attempt)
            if heartbeat and heartbeat.checkpoint_step:
                return heartbeat.checkpoint_step
        return None
