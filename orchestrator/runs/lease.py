"""The lease that allows only one supervisor for each run.

A claimant writes a key of its own and then lists the folder. Of two that race, at least one sees the other and backs
off, so no conditional write is needed. Each new holder takes a higher epoch, which is how a holder that slept learns
that it has been replaced. Deleting a run deletes its epochs too, so a holder that slept also checks the run UID.
"""

import math
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated

import psutil

from orchestrator.messages.errors import OrchError
from orchestrator.runs.clock import Clock
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import stored_as
from orchestrator.runs.records.identity import RunDeleted, check_run_uid, find_run_uid, may_be_same_run
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import WRITE_GAP_S, Entry, Store, StoreError, StoreFull
from orchestrator.system.processes import find_process, process_start_time

TTL_S = 30.0
_RENEWALS_PER_TTL = 3
_MAX_RACES = 8
_CLAIM_NAME = re.compile(r"([0-9]{6,})-[0-9a-f]+\.json")


class Holder(codec.Record):
    """A stored claim to a lease, which names the process that made it."""

    host: str
    pid: int
    process_started_at: float
    renewed_at: float
    ttl_s: float
    released: bool = False
    run_uid: Annotated[str | None, stored_as("life")] = None
    deleting: bool = False  # The holder is deleting the run, so no other run may begin to need it.

    def alive(self, now: float) -> bool:
        return not self.released and now < self.renewed_at + self.ttl_s and not self._process_ended()

    def _process_ended(self) -> bool:
        with suppress(psutil.AccessDenied):  # Another user's process cannot be inspected, and counts as alive.
            return self.host == socket.gethostname() and not find_process(self.pid, self.process_started_at)
        return False


class AlreadySupervised(OrchError):
    """Another supervisor has the run."""

    def __init__(self, run: str, claim: Holder | None = None) -> None:
        who = f" (process {claim.pid} on {claim.host})" if claim and claim.pid else ""
        super().__init__(
            f"{run} has another supervisor{who}, so this one yields. "
            f"Follow the run with `orch logs {run} -f`, or stop it with `orch cancel {run}`."
        )


def _list_claims(store: Store, run: str) -> dict[Entry, int]:
    """Returns the store's entry for each claim to a run's lease, with the claim's epoch."""
    folder = RunKeys(run).leases
    names = ((entry, _CLAIM_NAME.fullmatch(entry.key.removeprefix(folder))) for entry in store.list(folder))
    return {entry: int(name[1]) for entry, name in names if name}


def _read_claim(store: Store, entry: Entry) -> Holder | None:
    """Reads a claim. Its renewal time is the store's time stamp, and a damaged claim counts as held."""
    try:
        claim = codec.read_optional(store, entry.key, Holder)
    except codec.DamagedRecord:
        claim = Holder(host="", pid=0, process_started_at=0, renewed_at=0, ttl_s=TTL_S)
    return claim and claim.replace(renewed_at=entry.modified_at)


def _held_claim(store: Store, claims: dict[Entry, int], now: float) -> Holder | None:
    """Returns a claim of the highest epoch that is still held, if there is one."""
    latest = (_read_claim(store, entry) for entry, epoch in claims.items() if epoch == max(claims.values()))
    return next((claim for claim in latest if claim and claim.alive(now)), None)


def holder(store: Store, run: str, now: float) -> Holder | None:
    """Returns the present holder of a run's lease, if there is one. `now` must be on the store's clock."""
    return _held_claim(store, _list_claims(store, run), now)


class Lease:
    """A context manager that holds a run's lease. Entering it raises AlreadySupervised if another process holds it."""

    def __init__(
        self, store: Store, run: str, clock: Clock | None = None, ttl_s: float = TTL_S, *, deleting: bool = False
    ) -> None:
        self.store, self.run, self.clock = store, run, clock or Clock(store)
        self.epoch = 0
        # This counts how often the lease expired unrenewed. Each time, a successor may have come and gone without a
        # trace.
        self.lapses = 0
        self.run_uid: str | None = None  # This stays None if the run does not exist yet.
        self._ttl_s, self._deleting = ttl_s, deleting
        self._key = ""
        self._renewed_at = 0.0
        self._started_at = process_start_time(psutil.Process())

    def __enter__(self) -> "Lease":
        self.run_uid = find_run_uid(self.store, self.run)
        for _ in range(_MAX_RACES):
            self.epoch = self._await_vacancy() + 1
            token, self._renewed_at = self.clock.token(), self.clock.now()
            self._key = f"{RunKeys(self.run).leases}{self.epoch:06d}-{token}.json"
            self._write()
            claims = _list_claims(self.store, self.run)
            self._check_run_uid()
            if [entry.key for entry, epoch in claims.items() if epoch >= self.epoch] == [self._key]:
                self.store.delete(entry.key for entry in claims if entry.key != self._key)
                return self
            self.store.delete([self._key])
            self.clock.sleep(int(token, 16) % 1000 / 1000)
        raise AlreadySupervised(self.run)

    def __exit__(self, *_: object) -> None:
        with suppress(StoreError, RunDeleted):  # A claim that cannot be released expires by itself.
            if not self._is_fresh(self._ttl_s):
                self._check_run_uid()
            if self._key:
                self._write(released=True)

    def renew_if_due(self) -> None:
        """Calls `recheck` if a renewal is due. It is cheap enough to call before every write."""
        if not self._is_fresh(self._ttl_s / _RENEWALS_PER_TTL):
            self.recheck()

    def recheck(self) -> None:
        """Verifies the lease against the store, and renews it.

        Raises AlreadySupervised if another process has taken over, and RunDeleted if the run is gone.
        """
        for _ in range(_MAX_RACES):  # The check is repeated if this computer slept in the middle of it.
            now, claims = self.clock.now(), _list_claims(self.store, self.run)
            lapsed, missing = not self._is_fresh(self._ttl_s), all(entry.key != self._key for entry in claims)
            self.lapses += lapsed
            if lapsed or missing:
                self._check_run_uid()
            for entry, epoch in claims.items():
                # If our claim was lost, a successor found none and began the epochs anew, so its epoch need not be
                # higher.
                if entry.key != self._key and (epoch > self.epoch or missing or lapsed):
                    self._check_rival(entry, is_later=epoch > self.epoch or missing)
            if lapsed and missing:
                raise AlreadySupervised(self.run)
            if not missing and self._is_fresh(min(WRITE_GAP_S, self._ttl_s / 10)):
                return
            self._write()
            self._renewed_at = now
            if self._is_fresh(self._ttl_s):
                return

    def _check_rival(self, entry: Entry, *, is_later: bool) -> None:
        rival = _read_claim(self.store, entry)
        alive = rival is not None and rival.alive(self.clock.now())
        if (is_later or alive) and may_be_same_run(self.run_uid, rival.run_uid if rival else None):
            raise AlreadySupervised(self.run, rival if alive else None)

    def _is_fresh(self, within_s: float) -> bool:
        return abs(self.clock.now() - self._renewed_at) < within_s

    def _check_run_uid(self) -> None:
        try:
            if not self._key:
                raise RunDeleted(self.run)
            check_run_uid(self.store, self.run, self.run_uid)
        except RunDeleted:
            key, self._key, self._renewed_at = self._key, "", 0.0
            with suppress(StoreError):  # A renewal may have been on its way when this computer fell asleep.
                self.store.delete([key] if key else [])
            raise

    def _await_vacancy(self) -> int:
        """Waits until nobody holds the lease, and returns the highest epoch so far.

        A fresh claim may be a dead supervisor's last, so only a renewal proves that the holder is alive. That raises
        AlreadySupervised.
        """
        seen_claim, first_seen_at = None, math.inf
        while True:
            claims = _list_claims(self.store, self.run)
            claim = _held_claim(self.store, claims, self.clock.now())
            if claim and seen_claim and claim != seen_claim:
                raise AlreadySupervised(self.run, claim)
            # The wait is timed from the first sight of the claim, since this computer may have slept before that.
            if claim is None or self.clock.now() - first_seen_at > claim.ttl_s:
                return max(claims.values(), default=0)
            seen_claim, first_seen_at = claim, min(first_seen_at, self.clock.now())
            self.clock.sleep(self._ttl_s / 60)

    def _write(self, released: bool = False) -> None:
        claim = Holder(
            host=socket.gethostname(),
            pid=os.getpid(),
            process_started_at=self._started_at,
            renewed_at=self.clock.now(),
            ttl_s=self._ttl_s,
            released=released,
            run_uid=self.run_uid,
            deleting=self._deleting,
        )
        codec.write(self.store, self._key, claim)


@contextmanager
def held_for_deleting(store: Store, run: str) -> Iterator[Callable[[], None]]:
    """Holds a lease for a command that frees space, and yields the function to call before each deletion.

    While the store is too full for a claim, nobody else can make one either. So the command goes on without the lease,
    and claims it as soon as there is room.
    """
    leases: list[Lease] = []
    with ExitStack() as stack:

        def renew_or_claim() -> None:
            with suppress(StoreFull):
                if leases:
                    leases[0].recheck()
                else:
                    leases.append(stack.enter_context(Lease(store, run, deleting=True)))

        renew_or_claim()
        yield renew_or_claim
