"""Renews the bucket keys of a run's workers in a thread, for as long as this process supervises the run."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import warning
from orchestrator.providers.registry import Providers
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.journal import Journal
from orchestrator.runs.records import codec
from orchestrator.runs.records.messages import Renewal, WantedData, renewal_key, wanted_data_key
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt
from orchestrator.system.threads import start_thread

_TICK_S, _RETRY_S = 0.5, 5.0
_CLUSTER_RETRY_S = 60.0  # A login node's firewall may ban a client that tries too often.


@contextmanager
def renewing_keys(spec: RunSpec, journal: Journal) -> Iterator[None]:
    stopped = threading.Event()
    if not spec.local and journal.lease.store.url.startswith("s3://"):
        start_thread(_Renewer(spec, journal).run, stopped)
    try:
        yield
    finally:
        stopped.set()


class _Renewer:
    def __init__(self, spec: RunSpec, journal: Journal) -> None:
        self._spec, self._journal, self._store = spec, journal, journal.lease.store
        # This holds each attempt's next check, so that the store is read only when something is due.
        self._next_at: dict[str, float] = {}
        self._sent: dict[str, Renewal] = {}  # Each job at a cluster was last sent this renewal.
        self._warned = False

    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(_TICK_S):
            for attempt in self._journal.state.under_way:
                is_remote = attempt.candidate.offer.capabilities.remote
                if is_remote and self._store.now() >= self._next_at.get(attempt.id, 0.0):
                    self._next_at[attempt.id] = self._check(attempt)

    def _check(self, attempt: Attempt) -> float:
        """Renews an attempt's keys if that is due, warns once if it fails, and returns when to check again."""
        try:
            next_at, self._warned = self._renew_if_due(attempt), False
        except OrchError as error:
            if not self._warned:
                self._journal.pending_notices.append(
                    warning(f"the worker's key to the bucket is not renewed yet. {error}")
                )
            retry_s = _CLUSTER_RETRY_S if attempt.candidate.offer.queue else _RETRY_S
            next_at, self._warned = self._store.now() + retry_s, True
        return next_at

    def _renew_if_due(self, attempt: Attempt) -> float:
        from orchestrator.credentials.worker_keys import renew  # boto3 is slow to import.

        store, run, state = self._store, self._spec.name, self._journal.state
        machine, first = state.machine(attempt.machine), attempt
        if is_queued := machine.offer.capabilities.queued:  # All allocations of a job share the key of its first.
            first = state.first_attempt_on(machine.name) or attempt
        key = renewal_key(run, first.id)
        if (renewal := codec.read_if_intact(store, key, Renewal)) is None:
            # A worker that runs without this record has a key that does not expire. If no worker runs yet, the launch
            # may still write the record.
            return math.inf if attempt.heartbeat or (is_queued and machine.billed_from) else store.now() + _RETRY_S
        wanted = (
            codec.read_if_intact(store, wanted_data_key(run), WantedData)
            if self._spec.job.result is ResultKind.PREPARED_DATA
            else None
        )
        fingerprint = renewal.fingerprint or (wanted.fingerprint if wanted else None)
        if store.now() >= renewal.renew_at or fingerprint != renewal.fingerprint:
            _, renewal = renew(store, self._spec, renewal.public_key, fingerprint, may_wait=is_queued)
            self._journal.lease.recheck()
            codec.write(store, key, renewal)
        if is_queued and machine.billed_from and self._sent.get(machine.name) != renewal:
            Providers().of(machine.offer).send_keys(machine, renewal.encrypted)
            self._sent[machine.name] = renewal
        # A prepare job may still ask for the right to store its result.
        may_ask = self._spec.job.result is ResultKind.PREPARED_DATA and not fingerprint
        return min(renewal.renew_at, store.now() + _RETRY_S) if may_ask else renewal.renew_at
