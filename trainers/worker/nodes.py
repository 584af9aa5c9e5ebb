"""The nodes of one attempt, and what each knows of the others.

Node 0 speaks for the attempt. The others write heartbeats and logs of their own, which only node 0 reads.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import Heartbeat


@dataclass(frozen=True)
class Nodes:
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
        """Node 0 watches the rest, and the rest watch node 0."""
        return range(1) if self.rank else range(1, self.count)


def node_root(keys: AttemptKeys, node: int) -> str:
    return f"{keys.root}nodes/{node}/"


def heartbeat_key(keys: AttemptKeys, node: int) -> str:
    return node_root(keys, node) + "heartbeat.json" if node else keys.heartbeat


def logs_prefix(keys: AttemptKeys, node: int) -> str:
    return node_root(keys, node) + "logs/" if node else keys.logs


class Peer:
    """Another node. Its silence is counted only between looks that succeeded, so an outage adds none."""

    def __init__(self, node: int) -> None:
        self.node = node
        self.heartbeat: Heartbeat | None = None
        self.silent_s = 0.0
        self.log_offset = 0
        self._looked_at: float | None = None

    def saw(self, heartbeat: Heartbeat | None) -> None:
        now = time.monotonic()
        changed = heartbeat is not None and (
            self.heartbeat is None or heartbeat.count != self.heartbeat.count or heartbeat.outcome is not None
        )
        self.silent_s = 0.0 if changed else self.silent_s + now - (self._looked_at or now)
        self.heartbeat, self._looked_at = heartbeat or self.heartbeat, now

    def could_not_look(self) -> None:
        self._looked_at = None
