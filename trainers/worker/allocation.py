"""Every node of a cluster's allocation runs this entry point, which finds the allocation's attempt and runs its worker.

It takes the worker's arguments, whose attempt is the job's first. The nodes find each other through the store, so they
need no service of the cluster's. The exit status tells the job's script whether to ask for another allocation. See
orchestrator/runs/requeue.py for how one attempt follows another.
"""

import argparse
import os
import secrets
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Checkpoint
from orchestrator.runs import requeue
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import RunDeleted, find_spec, may_be_same_run
from orchestrator.runs.records.layout import AttemptKeys, attempt_ids, attempt_number, attempt_token
from orchestrator.runs.records.messages import AttemptSpec, find_attempt_spec, find_cancel, find_heartbeat
from orchestrator.runs.records.state import ending_of
from orchestrator.storage.base import Missing, Store, StoreUnavailable
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.worker.__main__ import argument_parser, run_attempt
from trainers.worker.nodes import Peer, node_root

# The job ends after this many allocations in a row have left no new checkpoint, or this many have crashed or hung.
_MAX_WITHOUT_PROGRESS, _MAX_FAULTS = 10, 3
_JOIN_POLL_S, _CHECK_EVERY_POLLS = 0.5, 20
_SILENT_HEARTBEATS = 10


class Member(codec.Record):
    """A node that has come to an attempt. The token tells it from an earlier process of the same rank."""

    address: str
    token: str


class Allocation(codec.Record):
    """The nodes of an attempt, in order of rank. Once it is stored, the attempt has begun and takes no other node."""

    members: tuple[Member, ...]
    port: int


class JobIsOver(Exception):
    """The job must take no further allocation, for the reason in the message."""


class ClusterJob:
    """Follows one job from its first attempt to the one that this allocation runs."""

    def __init__(self, store: Store, first: AttemptKeys) -> None:
        self._store, self._first, self.keys = store, first, first
        self._without_progress = self._faults = 0
        try:
            self._spec = find_attempt_spec(store, first)
        except Missing as error:
            raise OrchError(f"This node does not find the run {first.run} in the store {store.url}.") from error
        run = find_spec(store, first.run)
        if run is None or not may_be_same_run(self._spec.run_uid, run.run_uid):
            raise RunDeleted(first.run)
        self._join_timeout_s = run.recipe.limits.stall_minutes * 60

    def join(self, node: int, nodes: int, address: str) -> Allocation:
        """Joins the first attempt that has not begun, and returns its allocation once every node is there."""
        member = Member(address=address, token=secrets.token_hex(8))
        give_up_at, joined, polls = time.monotonic() + self._join_timeout_s, None, 0
        while time.monotonic() < give_up_at:
            if allocation := codec.read_if_intact(self._store, self.keys.allocation, Allocation):
                if member in allocation.members:
                    return allocation
                self.advance()
                continue
            if joined != self.keys.attempt or polls % _CHECK_EVERY_POLLS == 0:
                self._check_is_wanted()
                codec.write(self._store, self._member_key(node), member)
                joined = self.keys.attempt
            if node or not self._begin_if_complete(nodes):
                time.sleep(_JOIN_POLL_S)
            polls += 1
        raise TimeoutError("The other nodes did not come.")

    def advance(self) -> None:
        """Moves on from an attempt that has begun to the next one, and stores that. Raises JobIsOver if none is due."""
        store, keys, following = self._store, self.keys, requeue.next_keys(self.keys)
        heartbeat = find_heartbeat(store, keys.run, keys.attempt)
        if heartbeat and heartbeat.has_succeeded:
            raise JobIsOver("The run has finished.")
        if heartbeat and (heartbeat.checkpoint_step or 0) > (heartbeat.from_step or 0):
            self._without_progress = self._faults = 0
        else:
            self._without_progress += 1
            self._faults += bool(heartbeat and heartbeat.outcome and ending_of(heartbeat.outcome) != "preempted")
        if not codec.read_if_intact(store, following.spec, AttemptSpec):
            spec = codec.read_if_intact(store, keys.spec, AttemptSpec)  # A standby has none before its promotion.
            if not (spec and requeue.goes_on(heartbeat)):
                raise JobIsOver("Its last attempt needs no successor.")
            if self._without_progress >= _MAX_WITHOUT_PROGRESS or self._faults >= _MAX_FAULTS:
                raise JobIsOver(f"{self._without_progress} allocations in a row saved nothing new.")
            self._check_is_wanted()
            requeue.store_next_attempt(store, keys, spec)
        self.keys = following

    def await_outcome(self) -> None:
        """Waits for node 0's outcome, by which every node decides alike whether the job goes on.

        Node 0 may take long to store a result, so the wait ends without an outcome only once it has fallen silent.
        """
        node_0 = Peer(0)
        while node_0.silent_s < _SILENT_HEARTBEATS * self._spec.heartbeat_s:
            node_0.record_read(find_heartbeat(self._store, self.keys.run, self.keys.attempt))
            if node_0.heartbeat and node_0.heartbeat.outcome:
                return
            time.sleep(self._spec.heartbeat_s / 6)

    def _check_is_wanted(self) -> None:
        """Raises JobIsOver if the run has been cancelled, has finished, or has gone on without this job."""
        store, run, number = self._store, self.keys.run, attempt_number(self.keys.attempt)
        if find_cancel(store, run):
            raise JobIsOver("The run has been cancelled.")
        for other in attempt_ids(store, run):
            if attempt_token(other) == attempt_token(self._first.attempt):
                continue
            if attempt_number(other) >= number:
                spec = codec.read_if_intact(store, AttemptKeys(run, other).spec, AttemptSpec)
                if spec and not spec.first_id:
                    raise JobIsOver("The run has gone on elsewhere.")
            elif attempt_number(other) == number - 1 and self._spec.standby:
                heartbeat = find_heartbeat(store, run, other)
                if heartbeat and heartbeat.has_succeeded:
                    raise JobIsOver("The run has finished elsewhere.")

    def _member_key(self, node: int) -> str:
        return f"{node_root(self.keys, node)}member.json"

    def _begin_if_complete(self, nodes: int) -> bool:
        members = [codec.read_if_intact(self._store, self._member_key(node), Member) for node in range(nodes)]
        if not all(members):
            return False
        with socket.create_server(("", 0)) as probe:  # Another job on this node may have torchrun's usual port.
            port = probe.getsockname()[1]
        codec.write(self._store, self.keys.allocation, Allocation(members=tuple(filter(None, members)), port=port))
        return True


def node_addresses(allocation: Allocation, node: int) -> list[str]:
    """Returns the nodes' IP addresses. A node's own name may mean its loopback, so its route to a peer is asked."""
    addresses = [socket.gethostbyname(member.address) for member in allocation.members]
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((addresses[node - 1], allocation.port))  # This sends nothing.
        addresses[node] = probe.getsockname()[0]
    return addresses


def run_allocation(args: argparse.Namespace) -> None:
    """Runs this allocation's attempt, and stores the next one. Raises JobIsOver if there is no next one."""
    store = RetryingStore(open_store(args.store), Checkpoint().max_unsaved_minutes * 60, lambda *_: None)
    job = ClusterJob(store, AttemptKeys(args.run, args.attempt))
    allocation = job.join(args.node, args.nodes, args.address)
    if args.nodes > 1:
        os.environ["PET_MASTER_PORT"] = str(allocation.port)
    # Scripts that were written for SkyPilot read these too.
    os.environ["SKYPILOT_NUM_NODES"], os.environ["SKYPILOT_NODE_RANK"] = str(args.nodes), str(args.node)
    os.environ["SKYPILOT_NODE_IPS"] = "\n".join(
        node_addresses(allocation, args.node) if args.nodes > 1 else ["127.0.0.1"]
    )
    run_attempt(args.store, args.run, job.keys.attempt, Path(os.environ["ORCH_SCRATCH"]))
    job.await_outcome()
    job.advance()


def main() -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # The worker replaces this handler once there is work to save.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(requeue.EXIT_GOES_ON))
    parser = argument_parser("Run one allocation of a cluster's job on this node.")
    parser.add_argument("--node", type=int, required=True)
    parser.add_argument("--nodes", type=int, required=True)
    parser.add_argument("--address", required=True)
    try:
        run_allocation(parser.parse_args())
    except (JobIsOver, RunDeleted) as reason:
        with suppress(OSError):
            print(f"The job ends. {reason}", flush=True)
        return requeue.EXIT_IS_OVER
    except (TimeoutError, StoreUnavailable) as error:  # Either may pass, and the GPUs are given up meanwhile.
        print(error, file=sys.stderr)
        return requeue.EXIT_TRY_AGAIN
    except OrchError as error:
        print(error, file=sys.stderr)
        return requeue.EXIT_FAILED
    return requeue.EXIT_GOES_ON


if __name__ == "__main__":
    os._exit(main())  # A normal exit would wait for downloads that a stop has made pointless.
