"""Which run a name stands for now. Nothing could rebuild a run's spec, so it is stored twice."""

from contextlib import suppress
from typing import TypeVar

from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord, Record
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.locations import relocated
from orchestrator.runs.records.spec import RunSpec, run_uid_at
from orchestrator.storage.base import Store

R = TypeVar("R", bound=Record)


class RunDeleted(OrchError):
    """Whoever was working for it writes and launches nothing more."""

    def __init__(self, run: str) -> None:
        super().__init__(
            f"{run} has been deleted meanwhile. A run that now has its name is another, and is left alone."
        )


class _RunIdentity(Record):
    created_at: float

    @property
    def run_uid(self) -> str:
        return run_uid_at(self.created_at)


def write_spec(store: Store, spec: RunSpec) -> None:
    for key in (RunKeys(spec.name).spec, RunKeys(spec.name).backup_spec):
        codec.write(store, key, spec)


def find_spec(store: Store, run: str) -> RunSpec | None:
    spec = _either_copy(store, run, RunSpec)
    return spec and relocated(spec, store.url)


def find_run_uid(store: Store, run: str) -> str | None:
    """None if no spec says."""
    with suppress(DamagedRecord):
        if found := _either_copy(store, run, _RunIdentity):
            return found.run_uid
    return None


def may_be_same(run_uid: str | None, other: str | None) -> bool:
    """A record of the first release names no life."""
    return run_uid is None or other is None or run_uid == other


def check_run_uid(store: Store, run: str, run_uid: str | None) -> None:
    """Raises RunDeleted unless the name still stands for the run that had this life. Damage is no deletion."""
    with suppress(DamagedRecord):
        if run_uid and ((found := _either_copy(store, run, _RunIdentity)) is None or found.run_uid != run_uid):
            raise RunDeleted(run)


def _either_copy(store: Store, run: str, kind: type[R]) -> R | None:
    keys = RunKeys(run)
    try:
        found = codec.read_optional(store, keys.spec, kind)
    except DamagedRecord:
        if standby := codec.read_if_whole(store, keys.backup_spec, kind):
            return standby
        raise
    return found or codec.read_optional(store, keys.backup_spec, kind)
