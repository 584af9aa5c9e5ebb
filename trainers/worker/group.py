"""What the other nodes' heartbeats mean for this one. With one node, every answer is "nothing"."""

import time
from collections.abc import Sequence

from orchestrator.runs.records.messages import Heartbeat, Outcome, StopReason
from trainers.worker.endings import is_failure, root_cause
from trainers.worker.nodes import Peer

_LOST_BEATS, _LOST_STEPS = 20, 3
_SETTLE_BEATS, _SETTLE_S = 5, 6.0  # Longer than a node takes to hear its ranks out and store its outcome.


def merged(heartbeat: Heartbeat, peers: Sequence[Peer]) -> Heartbeat:
    """Node 0's heartbeat, speaking for all."""
    others = [(peer.node, peer.heartbeat) for peer in peers if peer.heartbeat]
    warnings = [f"Node {node}: {text}" for node, other in others for text in other.warnings[-2:]]
    heartbeats = [
        heartbeat,
        *(peer.heartbeat or heartbeat.replace(cuts=0) for peer in peers),
    ]  # One that is unheard has confirmed no cut.
    return heartbeat.replace(
        cuts=min(each.cuts for each in heartbeats),
        at_risk_since=min(filter(None, (each.at_risk_since for each in heartbeats)), default=None),
        uploaded_bytes=heartbeat.uploaded_bytes + sum(other.uploaded_bytes for _, other in others),
        downloaded_bytes=heartbeat.downloaded_bytes + sum(other.downloaded_bytes for _, other in others),
        warnings=(*heartbeat.warnings, *warnings[-8:]),
    )


def notice_at(peers: Sequence[Peer]) -> float | None:
    return min(
        (peer.heartbeat.notice_at for peer in peers if peer.heartbeat and peer.heartbeat.notice_at), default=None
    )


def stop_reason(peers: Sequence[Peer]) -> StopReason | None:
    return next((outcome.stop_reason for _, outcome in _outcomes(peers) if outcome.stop_reason), None)


def activity(peers: Sequence[Peer]) -> int:
    """Node 0 waits, and rightly, while another node downloads. The others see steps only through node 0."""
    heartbeats = [(peer.node, peer.heartbeat) for peer in peers if peer.heartbeat]
    return sum(
        heartbeat.step if node == 0 else heartbeat.activity * (heartbeat.phase != "training")
        for node, heartbeat in heartbeats
    )


def ending(peers: Sequence[Peer], heartbeat_s: float, no_progress_s: float, step_s: float | None) -> Outcome | None:
    """A silent node is lost only if the job has stalled too: it may just be unable to reach the store."""
    for node, outcome in _outcomes(peers):
        if node == 0:
            return outcome if not is_failure(outcome) else Outcome(kind="killed", message="Node 0 has ended.")
        if is_failure(outcome):
            return _named(node, outcome)
    limit_s = max(_LOST_BEATS * heartbeat_s, _LOST_STEPS * (step_s or 0.0))
    lost = [peer for peer in peers if peer.heartbeat and min(peer.silent_s, no_progress_s) > limit_s]
    return _lost(lost[0]) if lost else None


def settle(own: Outcome, peers: Sequence[Peer], heartbeat_s: float) -> Outcome:
    """On node 0, hear the others out: an error here may be only the echo of a failure or a loss there."""
    began_at, wait_s = time.monotonic(), _SETTLE_S + _SETTLE_BEATS * heartbeat_s
    while len(_outcomes(peers)) < len(peers) and time.monotonic() - began_at < wait_s:
        time.sleep(heartbeat_s / 4)
    if own.kind == "stopped":
        return own
    lost = [peer for peer in peers if peer.silent_s > wait_s * 0.6]
    if lost and is_failure(own) and own.kind != "bad_host":
        return _lost(lost[0])
    others = [_named(node, outcome) for node, outcome in _outcomes(peers)]
    if own.kind == "succeeded":  # Its result is delivered, whatever befell a node that had done its part.
        others = [outcome for outcome in others if outcome.kind != "killed"]
    elif reason := stop_reason(peers):
        return Outcome(kind="stopped", stop_reason=reason)
    elif own.kind == "error" and (died := [other for other in others if "killed by SIGKILL" in other.message]):
        return died[0]
    return root_cause([own, *others]) or own


def _outcomes(peers: Sequence[Peer]) -> list[tuple[int, Outcome]]:
    return [(peer.node, peer.heartbeat.outcome) for peer in peers if peer.heartbeat and peer.heartbeat.outcome]


def _named(node: int, outcome: Outcome) -> Outcome:
    return outcome.replace(message=f"Node {node}: {outcome.message}")


def _lost(peer: Peer) -> Outcome:
    return Outcome(kind="killed", message=f"Node {peer.node} was lost.")
