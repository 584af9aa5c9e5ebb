"""Provides seeded training states, and a store that lives in memory."""

import io
from contextlib import contextmanager

import torch

from orchestrator.storage.base import Entry, Missing, Store
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.state import Piece, State

RUN = "run"


def state_of(seed, size=3000):
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(size, generator=generator)
    return State(
        [Piece("model/weights", weights), Piece("optimizer/moment", weights.square().bfloat16())],
        {"seed": seed},
        [Piece("random", generator.get_state(), kind="rank")],
    )


def bits(state):
    """Returns the raw bytes of every tensor of the state, by name."""
    pieces = [*state.pieces, *state.volatile]
    return {piece.name: piece.tensor.reshape(-1).clone().view(torch.uint8).numpy().tobytes() for piece in pieces}


def save_steps(store, attempt, *steps, size=3000, keep=9, **options):
    """Saves `state_of(step)` for each of the steps, and returns the manifests."""
    manifests = []
    engine = Checkpointer(store, RUN, attempt, keep=keep, on_commit=manifests.append, **options)
    for step in steps:
        engine.save_durably(step, state_of(step, size), retry_timeout_s=0)
    return manifests


class MemoryStore(Store):
    url = "memory"

    def __init__(self):
        self.objects = {}

    def put(self, key, data):
        self.objects[key] = bytes(data)

    def put_file(self, key, path):
        self.put(key, path.read_bytes())

    @contextmanager
    def open(self, key):
        if key not in self.objects:
            raise Missing(key)
        yield io.BytesIO(self.objects[key])

    def list(self, prefix, after=""):
        objects = sorted(self.objects.items())
        return [Entry(key, len(data), 0.0, "") for key, data in objects if key.startswith(prefix) and key > after]

    def folders(self, prefix):
        below = [entry.key.removeprefix(prefix).split("/") for entry in self.list(prefix)]
        return sorted({names[0] for names in below if len(names) > 1})

    def delete(self, keys):
        for key in keys:
            self.objects.pop(key, None)
