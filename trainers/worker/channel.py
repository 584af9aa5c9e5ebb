"""Carries all traffic between a worker and the store, on threads that the job never waits for."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import RunDeleted, find_run_uid, may_be_same_run
from orchestrator.runs.records.layout import AttemptKeys, attempt_ids, attempt_number
from orchestrator.runs.records.messages import AttemptSpec, Heartbeat, WorkerControl, find_heartbeat
from orchestrator.runs.streams.chunks import StreamWriter, read_stream
from orchestrator.runs.streams.metrics import MetricsWriter
from orchestrator.storage.base import WRITE_GAP_S, Store
from orchestrator.system.threads import start_thread
from trainers.worker.allowance import accept_control
from trainers.worker.nodes import Nodes, Peer, heartbeat_key, logs_prefix

# These periods are counted in heartbeats. They are long because the store charges for each request.
_CONTROL_EVERY, _METRICS_EVERY, _SUCCESSOR_EVERY = 2, 4, 10
_FAST_POLL_S = 1.0


class StoreChannel:
    """Uploads heartbeats, logs and metrics, and polls for the control record, the other nodes and a successor."""

    def __init__(self, store: Store, keys: AttemptKeys, nodes: Nodes, every_s: float) -> None:
        self._store, self._keys, self._nodes, self._every_s = store, keys, nodes, every_s
        self.logs = StreamWriter(store, logs_prefix(keys, nodes.rank))
        self.metrics = MetricsWriter(store, keys, nodes.rank)
        self.peers = [Peer(node) for node in nodes.watched]
        self.control = WorkerControl()
        self.allocated_at = time.time()  # At a cluster, the allowance has stood still until this time.
        # The store's clock is this far ahead of this machine's. The control record and stored heartbeats use the
        # store's clock.
        self.store_ahead_s = 0.0
        self.superseded = False  # A later attempt has taken over, or the run was deleted.
        self.polls_fast = False  # A handover may be near, so the control record is read every second.
        self.leaves_time_to_save: Callable[[WorkerControl], bool] = lambda control: True
        # A standby holds its logs back, or they would interleave with those of the running attempt.
        self.holds_logs = False
        self.closed = threading.Event()
        self._down_since: float | None = None
        self._heartbeat_count, self._written_at = 0, -math.inf
        self._write_gap_s = WRITE_GAP_S if store.url.startswith("s3://") else min(WRITE_GAP_S, every_s / 4)
        self._writing, self._reading_peers = threading.Lock(), threading.Lock()

    @property
    def outage_s(self) -> float:
        """Returns for how long heartbeats have failed to reach the store."""
        return 0.0 if self._down_since is None else time.monotonic() - self._down_since

    def start(
        self, get_heartbeat: Callable[[], Heartbeat], heartbeat_due: threading.Event, log_message: Callable[[str], None]
    ) -> None:
        """Starts a thread for each task, so that a large upload or a slow listing never delays a heartbeat."""
        start_thread(self._send_heartbeats, get_heartbeat, heartbeat_due, log_message)
        start_thread(self._repeat, self._flush_logs, 1)
        start_thread(self._repeat, self._read_peers, 1)
        start_thread(self._poll_control)
        start_thread(self._repeat, self.metrics.flush, _METRICS_EVERY)
        start_thread(self._repeat, self._check_for_successor, _SUCCESSOR_EVERY)

    def flush(self) -> None:
        self.metrics.flush()
        self._flush_logs()

    def _flush_logs(self) -> None:
        if not self.holds_logs:
            self.logs.flush()

    def poll_once(self) -> None:
        for task in (self._read_control, self._check_for_successor, self._read_peers):
            task()

    def _read_control(self) -> None:
        control = codec.read_if_intact(self._store, self._keys.control, WorkerControl)
        self._compare_clocks()
        if control:
            control = control.allocated_at(self.allocated_at + self.store_ahead_s)
            self.control = accept_control(self.control, control, self.leaves_time_to_save(control))

    def _poll_control(self) -> None:
        read_at = time.monotonic()
        while not self.closed.wait(min(_FAST_POLL_S, self._every_s)):
            if self.polls_fast or time.monotonic() - read_at >= _CONTROL_EVERY * self._every_s:
                read_at = time.monotonic()
                with suppress(OrchError):
                    self._read_control()

    def _compare_clocks(self) -> None:
        self.store_ahead_s = round(self._store.now() - time.time(), 2)

    def _check_for_successor(self) -> None:
        if not self.superseded and has_successor(self._store, self._keys):
            self.superseded = True

    def _read_peers(self) -> None:
        with self._reading_peers:
            try:
                for peer in self.peers:
                    self._read_peer(peer)
            except OrchError:
                for peer in self.peers:
                    peer.record_failed_read()
                raise

    def write_final_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Stores the final heartbeat, which no periodic one can overwrite. Raises StoreError, and can be retried."""
        self.closed.set()
        with self._writing:
            self._write(heartbeat)

    def _send_heartbeats(
        self, get_heartbeat: Callable[[], Heartbeat], heartbeat_due: threading.Event, log_message: Callable[[str], None]
    ) -> None:
        while True:
            heartbeat_due.clear()
            try:
                with self._writing:
                    if self.closed.is_set():
                        return
                    self._write(get_heartbeat())
                if self._down_since is not None:
                    log_message(f"The store answers again, after {self.outage_s:.0f} s.")
                self._down_since = None
            except RunDeleted:
                self.superseded = True
                return
            except OrchError as error:
                if self._down_since is None:
                    self._down_since = time.monotonic()
                    log_message(f"The job goes on, but its heartbeat cannot be stored. {error}")
            time.sleep(self._write_gap_s)
            heartbeat_due.wait(max(0.0, self._every_s - self._write_gap_s))

    def _write(self, heartbeat: Heartbeat) -> None:
        time.sleep(max(0.0, self._written_at + self._write_gap_s - time.monotonic()))
        self._heartbeat_count += 1
        self._compare_clocks()
        stamped = heartbeat.replace(count=self._heartbeat_count, at=time.time()).shifted(self.store_ahead_s)
        codec.write(self._store, heartbeat_key(self._keys, self._nodes.rank), stamped)
        self._written_at = time.monotonic()

    def _repeat(self, task: Callable[[], None], heartbeats: int) -> None:
        while not self.closed.wait(heartbeats * self._every_s):
            with suppress(OrchError):  # The heartbeat's thread reports any outage.
                task()

    def _read_peer(self, peer: Peer) -> None:
        """Reads another node's heartbeat. Node 0 also copies that node's new log lines into the attempt's log."""
        heartbeat = codec.read_if_intact(self._store, heartbeat_key(self._keys, peer.node), Heartbeat)
        if peer.node:
            label = f"[node {peer.node}] ".encode()
            for end, data in read_stream(self._store, logs_prefix(self._keys, peer.node), peer.log_offset):
                self.logs.append(b"".join(label + line for line in data.splitlines(keepends=True)))
                peer.log_offset = end
        peer.record_read(heartbeat and heartbeat.shifted(-self.store_ahead_s))


def has_successor(store: Store, keys: AttemptKeys) -> bool:
    """Returns whether a later attempt has taken the run over from this attempt."""

    def is_successor(later_id: str) -> bool:
        # An attempt with the same number may be a refused launch or a standby. It counts only if its worker has
        # reported and is not, or is no longer, a standby.
        if attempt_number(later_id) == attempt_number(keys.attempt):
            heartbeat = find_heartbeat(store, keys.run, later_id)
            return heartbeat is not None and not heartbeat.standby
        later_spec = codec.read_if_intact(store, AttemptKeys(keys.run, later_id).spec, AttemptSpec)
        return later_spec is not None and may_be_same_run(later_spec.run_uid, find_run_uid(store, keys.run))

    return any(is_successor(attempt_id) for attempt_id in attempt_ids(store, keys.run) if attempt_id > keys.attempt)
