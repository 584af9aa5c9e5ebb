"""Chooses the checkpoint to resume from, and an earlier one when that checkpoint turns out to be damaged."""

from collections.abc import Callable

from orchestrator.checkpoints.catalog import CLAIM, Catalog, Claim
from orchestrator.checkpoints.cooldowns import can_go_on_from
from orchestrator.checkpoints.manifest import Manifest
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.cooldown import Cooldown
from orchestrator.runs.records.layout import RunKeys, attempt_ids
from orchestrator.runs.records.messages import find_heartbeat
from orchestrator.storage.base import Store

FindCooldown = Callable[[], Cooldown | None]


class NoUsableCheckpoint(OrchError):
    pass


class Recovery:
    """Call `choose`. If the checkpoint that it returns is damaged, call `reject` and choose again."""

    def __init__(
        self,
        store: Store,
        run: str,
        attempt: str | None,
        on_warning: Callable[[str], None],
        find_cooldown: FindCooldown = lambda: None,
    ) -> None:
        """Without an `attempt` it writes no claim, so a running worker may delete the chosen checkpoint.

        `find_cooldown` is called after the claim. Checkpoints of another cooldown than its result are passed over.
        """
        self._find_cooldown = find_cooldown
        self._store, self._run, self._attempt, self._on_warning = store, run, attempt, on_warning
        self._rejected: dict[str, str] = {}

    def choose(self) -> Manifest | None:
        """Returns the latest usable checkpoint. Returns None only for a run that never committed one."""
        # The claim comes before the listing. An earlier attempt that has not seen the claim will see it before its next
        # round of deletions, and the round that it is in keeps the checkpoints that this listing shows as newest.
        if self._attempt is not None:
            key = RunKeys(self._run).attempt(self._attempt).checkpoints + CLAIM
            codec.write(self._store, key, Claim(damaged=self._rejected))
        catalog, cooldown = Catalog(self._store, self._run), self._find_cooldown()
        problems = []
        for location in reversed(catalog.committed):
            if (checkpoint := catalog.inspect(location)) is None:
                continue
            if problem := checkpoint.problem or self._rejected.get(location.path):
                problems.append(f"the checkpoint of step {location.step} is damaged: {problem}")
                continue
            if checkpoint.manifest and not can_go_on_from(checkpoint.manifest, cooldown):
                continue
            if problems:
                self._on_warning(f"Falling back to step {location.step}, since {'; '.join(problems[:5])}.")
            return checkpoint.manifest
        if not problems and cooldown and catalog.committed:
            problems.append("the checkpoint from before its cooldown is gone")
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
        """Marks a checkpoint as damaged.

        The next `choose` records that, so that retention does not count it as kept.
        """
        self._rejected[manifest.path] = problem

    def _reported_step(self) -> int | None:
        """Returns the last checkpoint's step according to the heartbeats, in case the manifests are lost."""
        for attempt in reversed(attempt_ids(self._store, self._run)):
            heartbeat = find_heartbeat(self._store, self._run, attempt)
            if heartbeat and heartbeat.checkpoint_step:
                return heartbeat.checkpoint_step
        return None
