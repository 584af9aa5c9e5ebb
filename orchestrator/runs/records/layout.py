"""The keys under which everything is kept in a store.

Folders that runs share start with '_', which no run's name does.
"""

import re

from orchestrator.storage.base import Store

SUMMARIES = "_summaries/"
INDEX = "_index.json"
DATA = "_data/"
UPLOADS = "_uploads/"
MEASUREMENTS = "_measurements/"
RECEIPTS = "_receipts/"  # This keeps the costs of deleted runs.
SWEEPS = "_sweeps/"
IN_USE_MARKS = "_wanted/"  # This holds a mark for each shared folder that a launch is about to use.
IDENTITY = "_identity/"  # See store_identity.py.
GC_LEASE = "_gc"  # `orch gc` takes its lease under this name, as if it were a run.
ATTEMPT = re.compile(r"[0-9]{6,}-[0-9a-z]+")


def attempt_id(number: int, token: str) -> str:
    """Returns an id that sorts in the order of the attempts. The random token breaks a tie between equal numbers."""
    return f"{number:06d}-{token}"


def attempt_number(attempt: str) -> int:
    return int(attempt.partition("-")[0])


def attempt_token(attempt: str) -> str:
    return attempt.partition("-")[2]


def attempt_ids(store: Store, run: str) -> list[str]:
    """Returns the ids of a run's attempts in order, ignoring folders that file managers and sync tools leave."""
    return [name for name in store.folders(RunKeys(run).attempts) if ATTEMPT.fullmatch(name)]


class RunKeys:
    """The keys of one run's records and folders."""

    def __init__(self, run: str) -> None:
        self.run, self.root = run, f"{run}/"
        self.spec = f"{run}/run.json"
        self.backup_spec = f"{run}/run.spare.json"
        self.summary = f"{SUMMARIES}{run}.json"
        self.events = f"{run}/events/"
        self.leases = f"{run}/leases/"
        self.cancel = f"{run}/cancel.json"
        self.attempts = f"{run}/attempts/"
        self.cooldowns = f"{run}/cooldowns/"
        self.checkpoints = f"{run}/checkpoints/"
        # This holds an empty file for each run that continues from this one.
        self.dependants = f"{run}/dependants/"
        self.evaluations = f"{run}/evaluations/"
        self.answers = f"{run}/answers/"  # Only a run of `orch generate` has these.
        self.samples = f"{run}/samples/"  # Only a run that samples its own answers has these.
        # This holds the reference scores of DPO and KTO. Its files are named by content, so any attempt may add to it.
        self.reference = f"{run}/reference/"

    def attempt(self, attempt: str) -> "AttemptKeys":
        return AttemptKeys(self.run, attempt)


class SweepKeys:
    """The keys of one sweep's records and folders."""

    def __init__(self, sweep: str) -> None:
        self.lease = f"{SWEEPS}{sweep}"  # The sweep takes its lease under this name, as if it were a run.
        self.record = f"{self.lease}/sweep.json"
        self.cancel = f"{self.lease}/cancel.json"
        self.planned_folder = f"{self.lease}/trials/"
        self.charges = f"{self.lease}/charged/"

    def planned(self, run: str) -> str:
        """Returns the key of a trial's RunSpec, which is complete except for its share of the budget."""
        return f"{self.planned_folder}{run}.json"

    def charged(self, run: str) -> str:
        """Returns the key of a finished trial's cost, which stays on the sweep's bill when the run is deleted."""
        return f"{self.charges}{run}.json"


class AttemptKeys:
    """The keys of one attempt's records and folders.

    The supervisor writes `spec`, `standby` and `control`. The worker writes the rest, and also the run's
    `reference` and `samples`.
    """

    def __init__(self, run: str, attempt: str) -> None:
        self.run, self.attempt, self.root = run, attempt, f"{run}/attempts/{attempt}/"
        self.spec = self.root + "spec.json"
        # A standby's AttemptSpec is stored here. Writing `spec` promotes the standby.
        self.standby = self.root + "standby.json"
        self.control = self.root + "orders.json"
        self.heartbeat = self.root + "heartbeat.json"
        self.allocation = self.root + "allocation.json"  # At a cluster, this lists the nodes that have joined.
        self.logs = self.root + "logs/"
        self.metrics = self.root + "metrics/"
        # This holds the checked final model, or what a `command` left in its output folder.
        self.output = self.root + "output/"
        self.checkpoints = f"{run}/checkpoints/{attempt}/"
        self.cooldown = f"{run}/cooldowns/{attempt}.json"
