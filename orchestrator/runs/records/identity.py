"""Reads and writes a run's spec, and tells a run from a deleted one of the same name by its run UID.

Nothing could rebuild a lost spec, so it is stored twice.
"""

from contextlib import suppress
from typing import TypeVar

from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord, Record
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.locations import relocate_spec
from orchestrator.runs.records.spec import RunSpec, run_uid_at
from orchestrator.storage.base import Store

R = TypeVar("R", bound=Record)


class RunDeleted(OrchError):
    """The run has been deleted, so the process that was working for it must write and launch nothing more."""

    def __init__(self, run: str) -> None:
        super().__init__(
            f"{run} has been deleted meanwhile. A run that now has its name is another, and is left alone."
        )


class _RunIdentity(Record):
    """The one field of a stored spec from which the run UID is derived."""

    created_at: float

    @property
    def run_uid(self) -> str:
        return run_uid_at(self.created_at)


def write_spec(store: Store, spec: RunSpec) -> None:
    for key in (RunKeys(spec.name).spec, RunKeys(spec.name).backup_spec):
        codec.write(store, key, spec)


def find_spec(store: Store, run: str) -> RunSpec | None:
    """Returns the run's spec, with its paths adjusted to the store's present address, or None if there is none."""
    spec = _read_spec_or_backup(store, run, RunSpec)
    return spec and relocate_spec(spec, store.url)


def find_run_uid(store: Store, run: str) -> str | None:
    """Returns the UID of the run that has this name, or None if both copies of its spec are missing or damaged."""
    with suppress(DamagedRecord):
        if identity := _read_spec_or_backup(store, run, _RunIdentity):
            return identity.run_uid
    return None


def may_be_same_run(run_uid: str | None, other: str | None) -> bool:
    """Returns whether two UIDs may be of the same run. None matches any, since the first release stored no UID."""
    return run_uid is None or other is None or run_uid == other


def check_run_uid(store: Store, run: str, run_uid: str | None) -> None:
    """Raises RunDeleted unless the run of this name still has this UID. A damaged spec does not count as deleted."""
    with suppress(DamagedRecord):
        if run_uid and (
            (identity := _read_spec_or_backup(store, run, _RunIdentity)) is None or identity.run_uid != run_uid
        ):
            raise RunDeleted(run)


def _read_spec_or_backup(store: Store, run: str, record_type: type[R]) -> R | None:
    keys = RunKeys(run)
    try:
        primary = codec.read_optional(store, keys.spec, record_type)
    except DamagedRecord:
        if backup := codec.read_if_intact(store, keys.backup_spec, record_type):
            return backup
        raise
    return primary or codec.read_optional(store, keys.backup_spec, record_type)
