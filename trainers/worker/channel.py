"""All that a worker says to the store and hears from it, on threads that the job never waits for."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import RunDeleted, find_run_uid, may_be_same
from orchestrator.runs.records.layout import AttemptKeys, attempt_ids, attempt_number
from orchestrator.runs.records.messages import AttemptSpec, Heartbeat, WorkerControl, find_heartbeat
from orchestrator.runs.streams.chunks import StreamWriter, read_stream
from orchestrator.runs.streams.metrics import MetricsWriter
from orchestrator.storage.base import WRITE_GAP_S, Store
from orchestrator.system.threads import start_thread
from trainers.worker.allowance import taken
from trainers.worker.nodes import Nodes, Peer, heartbeat_key, logs_prefix

# In heartbeats. The store charges for each request.
_ORDERS_EVERY, _METRICS_EVERY, _SUCCESSOR_EVERY = 2, 4, 10
_HURRIED_S = 1.0


class Channel:
    def __init__(self, store: Store, keys: AttemptKeys, nodes: Nodes, every_s: float) -> None:
        self._store, self._keys, self._nodes, self._every_s = store, keys, nodes, every_s
        self.logs = StreamWriter(store, logs_prefix(keys, nodes.rank))
        self.metrics = MetricsWriter(store, keys, nodes.rank)
        self.peers = [Peer(node) for node in nodes.watched]
        self.control = WorkerControl()
        self.ahead_s = 0.0  # The store's clock, of this machine's. Orders and stored heartbeats are on the store's.
        self.superseded = False
        self.hurried = False  # A handover may be near, so orders are read at once.
        self.leaves_time: Callable[[WorkerControl], bool] = lambda control: True
        self.holds_logs = False  # A spare's would come between those of the attempt that is running.
        self.closed = threading.Event()
        self._down_since: float | None = None
        self._beats, self._written_at = 0, -math.inf
        self._gap_s = WRITE_GAP_S if store.url.startswith("s3://") else min(WRITE_GAP_S, every_s / 4)
        self._writing, self._listening = threading.Lock(), threading.Lock()

    @property
    def down_s(self) -> float:
        """For how long heartbeats have failed."""
        return 0.0 if self._down_since is None else time.monotonic() - self._down_since

    def start(self, current: Callable[[], Heartbeat], news: threading.Event, say: Callable[[str], None]) -> None:
        """A thread each, so that a large chunk or a slow listing never delays a heartbeat."""
        start_thread(self._keep_beating, current, news, say)
        start_thread(self._repeat, self._flush_logs, 1)
        start_thread(self._repeat, self._hear_peers, 1)
        start_thread(self._keep_reading_orders)
        start_thread(self._repeat, self.metrics.flush, _METRICS_EVERY)
        start_thread(self._repeat, self._look_for_successor, _SUCCESSOR_EVERY)

    def flush(self) -> None:
        self.metrics.flush()
        self._flush_logs()

    def _flush_logs(self) -> None:
        if not self.holds_logs:
            self.logs.flush()

    def listen(self) -> None:
        for task in (self._read_control, self._look_for_successor, self._hear_peers):
            task()

    def _read_control(self) -> None:
        control = codec.read_if_whole(self._store, self._keys.control, WorkerControl)
        self._compare_clocks()
        if control:
            self.control = taken(self.control, control, self.leaves_time(control))

    def _keep_reading_orders(self) -> None:
        read_at = time.monotonic()
        while not self.closed.wait(min(_HURRIED_S, self._every_s)):
            if self.hurried or time.monotonic() - read_at >= _ORDERS_EVERY * self._every_s:
                read_at = time.monotonic()
                with suppress(OrchError):
                    self._read_control()

    def _compare_clocks(self) -> None:
        self.ahead_s = round(self._store.now() - time.time(), 2)

    def _look_for_successor(self) -> None:
        if not self.superseded and has_successor(self._store, self._keys):
            self.superseded = True

    def _hear_peers(self) -> None:
        with self._listening:
            try:
                for peer in self.peers:
                    self._hear(peer)
            except OrchError:
                for peer in self.peers:
                    peer.could_not_look()
                raise

    def write_last(self, heartbeat: Heartbeat) -> None:
        """No later heartbeat can overwrite it. Raises StoreError, and can be called again."""
        self.closed.set()
        with self._writing:
            self._write(heartbeat)

    def _keep_beating(
        self, current: Callable[[], Heartbeat], news: threading.Event, say: Callable[[str], None]
    ) -> None:
        while True:
            news.clear()
            try:
                with self._writing:
                    if self.closed.is_set():
                        return
                    self._write(current())
                if self._down_since is not None:
                    say(f"The store answers again, after {self.down_s:.0f} s.")
                self._down_since = None
            except RunDeleted:
                self.superseded = True
                return
            except OrchError as error:
                if self._down_since is None:
                    self._down_since = time.monotonic()
                    say(f"The job goes on, but its heartbeat cannot be stored. {error}")
            time.sleep(self._gap_s)
            news.wait(max(0.0, self._every_s - self._gap_s))

    def _write(self, heartbeat: Heartbeat) -> None:
        time.sleep(max(0.0, self._written_at + self._gap_s - time.monotonic()))
        self._beats += 1
        self._compare_clocks()
        stamped = heartbeat.replace(count=self._beats, at=time.time()).shifted(self.ahead_s)
        codec.write(self._store, heartbeat_key(self._keys, self._nodes.rank), stamped)
        self._written_at = time.monotonic()

    def _repeat(self, task: Callable[[], None], heartbeats: int) -> None:
        while not self.closed.wait(heartbeats * self._every_s):
            with suppress(OrchError):  # The heartbeat's thread tells of an outage.
                task()

    def _hear(self, peer: Peer) -> None:
        heartbeat = codec.read_if_whole(self._store, heartbeat_key(self._keys, peer.node), Heartbeat)
        if peer.node:
            label = f"[node {peer.node}] ".encode()
            for end, data in read_stream(self._store, logs_prefix(self._keys, peer.node), peer.log_offset):
                self.logs.append(b"".join(label + line for line in data.splitlines(keepends=True)))
                peer.log_offset = end
        peer.saw(heartbeat and heartbeat.shifted(-self.ahead_s))


def has_successor(store: Store, keys: AttemptKeys) -> bool:
    def succeeds(later: str) -> bool:
        # One with our own number may be a refused launch or a spare, and counts only if its worker had its turn.
        if attempt_number(later) == attempt_number(keys.attempt):
            heartbeat = find_heartbeat(store, keys.run, later)
            return heartbeat is not None and not heartbeat.standby
        theirs = codec.read_if_whole(store, AttemptKeys(keys.run, later).spec, AttemptSpec)
        return theirs is not None and may_be_same(theirs.run_uid, find_run_uid(store, keys.run))

    return any(succeeds(name) for name in attempt_ids(store, keys.run) if name > keys.attempt)
