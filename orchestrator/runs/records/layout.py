"""Where everything lies in a store. Shared folders start with '_', which no run's name does."""

import re

from orchestrator.storage.base import Store

SUMMARIES = "_summaries/"
INDEX = "_index.json"
DATA = "_data/"
UPLOADS = "_uploads/"
MEASUREMENTS = "_measurements/"
RECEIPTS = "_receipts/"
SWEEPS = "_sweeps/"
WANTED = "_wanted/"
IDENTITY = "_identity/"
COLLECTOR = "_gc"
ATTEMPT = re.compile(r"[0-9]{6,}-[0-9a-z]+")


def attempt_id(number: int, token: str) -> str:
    """Ids sort as the attempts rank: by number, and the token breaks a tie."""
    return f"{number:06d}-{token}"


def attempt_number(attempt: str) -> int:
    return int(attempt.partition("-")[0])


def attempt_token(attempt: str) -> str:
    return attempt.partition("-")[2]


def attempt_ids(store: Store, run: str) -> list[str]:
    """In order, without the folders that file managers and sync tools leave beside them."""
    return [name for name in store.folders(RunKeys(run).attempts) if ATTEMPT.fullmatch(name)]


class RunKeys:
    def __init__(self, run: str) -> None:
        self.run, self.root = run, f"{run}/"
        self.spec = f"{run}/run.json"
        self.backup_spec = f"{run}/run.spare.json"
        self.summary = f"{SUMMARIES}{run}.json"
        self.events = f"{run}/events/"
        self.leases = f"{run}/leases/"
        self.cancel = f"{run}/cancel.json"
        self.attempts = f"{run}/attempts/"
        self.checkpoints = f"{run}/checkpoints/"
        self.dependants = f"{run}/dependants/"  # An empty file for each run that has gone on from this one.
        self.evaluations = f"{run}/evaluations/"
        self.reference = f"{run}/reference/"  # Named by content, so any attempt may add to it.

    def attempt(self, attempt: str) -> "AttemptKeys":
        return AttemptKeys(self.run, attempt)


class SweepKeys:
    def __init__(self, sweep: str) -> None:
        self.lease = f"{SWEEPS}{sweep}"  # In the place of a run's name.
        self.record = f"{self.lease}/sweep.json"
        self.cancel = f"{self.lease}/cancel.json"
        self.planned_folder = f"{self.lease}/trials/"
        self.charges = f"{self.lease}/charged/"

    def planned(self, run: str) -> str:
        """A trial's RunSpec, which lacks only its share of the budget."""
        return f"{self.planned_folder}{run}.json"

    def charged(self, run: str) -> str:
        """What a finished trial cost. It stays on the sweep's bill when the run is deleted."""
        return f"{self.charges}{run}.json"


class AttemptKeys:
    """The supervisor writes `spec`, `standby` and `orders`; the worker writes the rest, and the run's `reference`."""

    def __init__(self, run: str, attempt: str) -> None:
        self.run, self.attempt, self.root = run, attempt, f"{run}/attempts/{attempt}/"
        self.spec = self.root + "spec.json"
        self.standby = self.root + "standby.json"  # A spare's. It gets its `spec` when its turn comes.
        self.control = self.root + "orders.json"
        self.heartbeat = self.root + "heartbeat.json"
        self.logs = self.root + "logs/"
        self.metrics = self.root + "metrics/"
        self.output = self.root + "output/"  # The checked final model, or what a `command` left in its output folder.
        self.checkpoints = f"{run}/checkpoints/{attempt}/"
