"""Keeps the speeds that benches and real runs measured in the store, for later plans."""

import hashlib
import json
from contextlib import suppress
from typing import Annotated

from orchestrator.planning.market.gpus import identify_gpu
from orchestrator.recipe.keys import values_affecting
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.tags import SCRIPT, SPEED
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import stored_as
from orchestrator.runs.records.layout import MEASUREMENTS
from orchestrator.runs.records.offers import ExecutionConfig, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState
from orchestrator.storage.base import Missing, Store

MachineKind = tuple[str, int, int]  # This is the GPU model, the GPUs in a node, and the number of nodes.


class Measurement(codec.Record):
    offer: Offer
    run: str
    tokens_per_second: float
    step_s: float | None = None
    execution: Annotated[ExecutionConfig | None, stored_as("shape")] = None


def machine_kind(offer: Offer) -> MachineKind:
    """Returns the key under which a machine's speed is kept.

    An own host's GPU may be throttled or shared, so its key includes the host's address.
    """
    card = gpu.name if (gpu := identify_gpu(offer)) else offer.gpu
    return f"{card} at {offer.region}" if offer.capabilities.shared else card, offer.gpu_count, offer.nodes


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _folder(recipe: Recipe) -> str:
    """Returns the store's folder for the measurements of all recipes that should run at the same speed."""
    # Earlier versions defaulted to SDPA, and their measurements are a safe estimate for `auto`.
    if recipe.train.attention == "auto":
        recipe = recipe.changed("train", attention="sdpa")
    settings = values_affecting(recipe, SCRIPT if recipe.command else SPEED)
    return f"{MEASUREMENTS}{_digest(settings)}/"


def save_measurement(store: Store, recipe: Recipe, measurement: Measurement) -> None:
    """Stores a measurement in place of the previous one of this job on this kind of machine."""
    codec.write(store, f"{_folder(recipe)}{_digest(machine_kind(measurement.offer))}.json", measurement)


def record_run(store: Store, spec: RunSpec, state: RunState) -> None:
    """Stores the speed of each kind of GPU machine that the run trained on for long enough."""
    by_kind = {}
    for attempt in state.attempts:
        heartbeat, offer = attempt.heartbeat, attempt.candidate.offer
        if spec.smoke or spec.preempt_at or not offer.gpu or not heartbeat or not heartbeat.tokens_per_second:
            continue
        if spec.job.runs_command or attempt.measured_step_s:
            by_kind[machine_kind(offer)] = Measurement(
                offer=offer,
                run=spec.name,
                tokens_per_second=heartbeat.tokens_per_second,
                step_s=heartbeat.step_s,
                execution=heartbeat.execution,
            )
    for measurement in by_kind.values():
        save_measurement(store, spec.recipe, measurement)


def load_measurements(store: Store, recipe: Recipe) -> dict[MachineKind, Measurement]:
    """Returns the recipe's measurements. An unreadable one is skipped, so that the modelled speed is used."""
    by_kind = {}
    for entry in store.list(_folder(recipe)):
        with suppress(Missing, codec.DamagedRecord, codec.NewerFormat):
            measurement = codec.read(store, entry.key, Measurement)
            if 0 < measurement.tokens_per_second < float("inf"):
                by_kind[machine_kind(measurement.offer)] = measurement
    return by_kind
