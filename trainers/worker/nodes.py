"""Describes the nodes of one attempt, and what each node concludes from the heartbeats of the others.

Node 0 reports for the whole attempt. The other nodes write heartbeats and logs of their own, which only node 0 reads.
An attempt on one node has no peers, and the functions that take peers then change nothing.
"""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import Heartbeat, Outcome, StopReason
from trainers.worker.endings import is_failure, root_cause

_LOST_AFTER_HEARTBEATS, _LOST_AFTER_STEPS = 20, 3
# This wait is longer than a node needs to collect its ranks' reports and store its outcome.
_OUTCOME_WAIT_HEARTBEATS, _OUTCOME_WAIT_S = 5, 6.0


@dataclass(frozen=True)
class Nodes:
    """Holds this node's rank, and the addresses of all nodes in order of rank."""

    rank: int = 0
    addresses: tuple[str, ...] = ("127.0.0.1",)

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> "Nodes":
        if int(env.get("SKYPILOT_NUM_NODES") or 1) == 1:
            return cls()
        return cls(int(env["SKYPILOT_NODE_RANK"]), tuple(env["SKYPILOT_NODE_IPS"].split()))

    @property
    def count(self) -> int:
        return len(self.addresses)

    @property
    def watched(self) -> range:
        """Returns the nodes that this node watches: node 0 watches all the others, and they watch node 0."""
        return range(1) if self.rank else range(1, self.count)


def node_root(keys: AttemptKeys, node: int) -> str:
    return f"{keys.root}nodes/{node}/"


def heartbeat_key(keys: AttemptKeys, node: int) -> str:
    return node_root(keys, node) + "heartbeat.json" if node else keys.heartbeat


def logs_prefix(keys: AttemptKeys, node: int) -> str:
    return node_root(keys, node) + "logs/" if node else keys.logs


class Peer:
    """Tracks another node. Its silence is counted only between successful reads, so a store outage adds none."""

    def __init__(self, node: int) -> None:
        self.node = node
        self.heartbeat: Heartbeat | None = None
        self.silent_s = 0.0
        self.log_offset = 0
        self._read_at: float | None = None

    def record_read(self, heartbeat: Heartbeat | None) -> None:
        now = time.monotonic()
        changed = heartbeat is not None and (
            self.heartbeat is None or heartbeat.count != self.heartbeat.count or heartbeat.outcome is not None
        )
        self.silent_s = 0.0 if changed else self.silent_s + now - (self._read_at or now)
        self.heartbeat, self._read_at = heartbeat or self.heartbeat, now

    def record_failed_read(self) -> None:
        self._read_at = None


def merge_heartbeats(heartbeat: Heartbeat, peers: Sequence[Peer]) -> Heartbeat:
    """Returns node 0's heartbeat with the other nodes' transfers, warnings, risks and confirmed cuts merged in."""
    others = [(peer.node, peer.heartbeat) for peer in peers if peer.heartbeat]
    warnings = [f"Node {node}: {text}" for node, other in others for text in other.warnings[-2:]]
    # A node that has sent no heartbeat has confirmed no cut of the allowance.
    heartbeats = [heartbeat, *(peer.heartbeat or heartbeat.replace(cuts=0) for peer in peers)]
    return heartbeat.replace(
        cuts=min(node_heartbeat.cuts for node_heartbeat in heartbeats),
        at_risk_since=min(filter(None, (node_heartbeat.at_risk_since for node_heartbeat in heartbeats)), default=None),
        uploaded_bytes=heartbeat.uploaded_bytes + sum(other.uploaded_bytes for _, other in others),
        downloaded_bytes=heartbeat.downloaded_bytes + sum(other.downloaded_bytes for _, other in others),
        warnings=(*heartbeat.warnings, *warnings[-8:]),
    )


def peer_notice_at(peers: Sequence[Peer]) -> float | None:
    """Returns the earliest time at which the provider will take another node, if any has had a notice."""
    return min(
        (peer.heartbeat.notice_at for peer in peers if peer.heartbeat and peer.heartbeat.notice_at), default=None
    )


def peer_stop_reason(peers: Sequence[Peer]) -> StopReason | None:
    return next((outcome.stop_reason for _, outcome in _peer_outcomes(peers) if outcome.stop_reason), None)


def peer_activity(peers: Sequence[Peer]) -> int:
    """Returns a number that changes when another node makes progress.

    Node 0 is not hung while it waits for another node's download. The other nodes see steps only through node 0.
    """
    heartbeats = [(peer.node, peer.heartbeat) for peer in peers if peer.heartbeat]
    return sum(
        heartbeat.step if node == 0 else heartbeat.activity * (heartbeat.phase != "training")
        for node, heartbeat in heartbeats
    )


def outcome_from_peers(
    peers: Sequence[Peer], heartbeat_s: float, no_progress_s: float, step_s: float | None
) -> Outcome | None:
    """Returns this node's outcome if another node has ended the job or has been lost, and otherwise None.

    A silent node counts as lost only if the job has stalled too, since it may merely be unable to reach the store.
    """
    for node, outcome in _peer_outcomes(peers):
        if node == 0:
            return outcome if not is_failure(outcome) else Outcome(kind="killed", message="Node 0 has ended.")
        if is_failure(outcome):
            return _with_node_label(node, outcome)
    limit_s = max(_LOST_AFTER_HEARTBEATS * heartbeat_s, _LOST_AFTER_STEPS * (step_s or 0.0))
    lost = [peer for peer in peers if peer.heartbeat and min(peer.silent_s, no_progress_s) > limit_s]
    return _lost_node_outcome(lost[0]) if lost else None


def gather_outcome(local_outcome: Outcome, peers: Sequence[Peer], heartbeat_s: float) -> Outcome:
    """Waits on node 0 for the other nodes' outcomes, and returns the outcome of the whole attempt.

    An error on node 0 may be only the consequence of another node's failure or loss.
    """
    began_at, wait_s = time.monotonic(), _OUTCOME_WAIT_S + _OUTCOME_WAIT_HEARTBEATS * heartbeat_s
    while len(_peer_outcomes(peers)) < len(peers) and time.monotonic() - began_at < wait_s:
        time.sleep(heartbeat_s / 4)
    if local_outcome.kind == "stopped":
        return local_outcome
    lost = [peer for peer in peers if peer.silent_s > wait_s * 0.6]
    if lost and is_failure(local_outcome) and local_outcome.kind != "bad_host":
        return _lost_node_outcome(lost[0])
    others = [_with_node_label(node, outcome) for node, outcome in _peer_outcomes(peers)]
    # The result is delivered, so it does not matter if a node was killed after doing its part.
    if local_outcome.kind == "succeeded":
        others = [outcome for outcome in others if outcome.kind != "killed"]
    elif reason := peer_stop_reason(peers):
        return Outcome(kind="stopped", stop_reason=reason)
    elif local_outcome.kind == "error" and (
        died := [other for other in others if "killed by SIGKILL" in other.message]
    ):
        return died[0]
    return root_cause([local_outcome, *others]) or local_outcome


def _peer_outcomes(peers: Sequence[Peer]) -> list[tuple[int, Outcome]]:
    return [(peer.node, peer.heartbeat.outcome) for peer in peers if peer.heartbeat and peer.heartbeat.outcome]


def _with_node_label(node: int, outcome: Outcome) -> Outcome:
    return outcome.replace(message=f"Node {node}: {outcome.message}")


def _lost_node_outcome(peer: Peer) -> Outcome:
    return Outcome(kind="killed", message=f"Node {peer.node} was lost.")
