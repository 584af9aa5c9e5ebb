"""Which run a name stands for now. Nothing could rebuild a run's spec, so it is stored twice."""

from contextlib import suppress
from typing import TypeVar

from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import DamagedRecord, Record
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.locations import relocated
from orchestrator.runs.records.spec import RunSpec, life_at
from orchestrator.storage.base import Store

R = TypeVar("R", bound=Record)


class RunDeleted(OrchError):
    """Whoever was working for it writes and launches nothing more."""

    def __init__(self, run: str) -> None:
        super().__init__(
            f"{run} has been deleted meanwhile. A run that now has its name is another, and is left alone."
        )


class _Life(Record):
    created_at: float

    @property
    def life(self) -> str:
        return life_at(self.created_at)


def write_spec(store: Store, spec: RunSpec) -> None:
    for key in (RunKeys(spec.name).spec, RunKeys(spec.name).spare_spec):
        codec.write(store, key, spec)


def find_spec(store: Store, run: str) -> RunSpec | None:
    spec = _either_copy(store, run, RunSpec)
    return spec and relocated(spec, store.url)


def find_life(store: Store, run: str) -> str | None:
    """None if no spec says."""
    with suppress(DamagedRecord):
        if found := _either_copy(store, run, _Life):
            return found.life
    return None


def may_be_same(life: str | None, other: str | None) -> bool:
    """A record of the first release names no life."""
    return life is None or other is None or life == other


def check_life(store: Store, run: str, life: str | None) -> None:
    """Raises RunDeleted unless the name still stands for the run that had this life. Damage is no deletion."""
    with suppress(DamagedRecord):
        if life and ((found := _either_copy(store, run, _Life)) is None or found.life != life):
            raise RunDeleted(run)


def _either_copy(store: Store, run: str, kind: type[R]) -> R | None:
    keys = RunKeys(run)
    try:
        found = codec.read_optional(store, keys.spec, kind)
    except DamagedRecord:
        if spare := codec.read_if_whole(store, keys.spare_spec, kind):
            return spare
        raise
    return found or codec.read_optional(store, keys.spare_spec, kind)
