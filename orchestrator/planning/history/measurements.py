"""Speeds that benches and real runs measured, kept in the store for later plans."""

import hashlib
import json
from contextlib import suppress
from typing import Annotated

from orchestrator.planning.market.gpus import identify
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

Kind = tuple[str, int, int]  # The card, how many in a node, how many nodes.


class Measurement(codec.Record):
    offer: Offer
    run: str
    tokens_per_second: float
    step_s: float | None = None
    execution: Annotated[ExecutionConfig | None, stored_as("shape")] = None


def kind_of(offer: Offer) -> Kind:
    """An own host's card may be throttled or shared, so its speed says nothing of any other's."""
    card = gpu.name if (gpu := identify(offer)) else offer.gpu
    return f"{card} at {offer.region}" if offer.capabilities.shared else card, offer.gpu_count, offer.nodes


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _folder(recipe: Recipe) -> str:
    if recipe.train.attention == "auto":  # What was measured under the earlier default is on the safe side.
        recipe = recipe.changed("train", attention="sdpa")
    settings = values_affecting(recipe, SCRIPT if recipe.command else SPEED)
    return f"{MEASUREMENTS}{_digest(settings)}/"


def save_measurement(store: Store, recipe: Recipe, measurement: Measurement) -> None:
    """It replaces the last one of this job on this kind of machine."""
    codec.write(store, f"{_folder(recipe)}{_digest(kind_of(measurement.offer))}.json", measurement)


def record_run(store: Store, spec: RunSpec, state: RunState) -> None:
    """Keep the speed of each kind of GPU machine that the run trained on for long enough."""
    found = {}
    for attempt in state.attempts:
        heartbeat, offer = attempt.heartbeat, attempt.candidate.offer
        if spec.smoke or spec.preempt_at or not offer.gpu or not heartbeat or not heartbeat.tokens_per_second:
            continue
        if spec.job.runs_command or attempt.measured_step_s:
            found[kind_of(offer)] = Measurement(
                offer=offer,
                run=spec.name,
                tokens_per_second=heartbeat.tokens_per_second,
                step_s=heartbeat.step_s,
                execution=heartbeat.execution,
            )
    for measurement in found.values():
        save_measurement(store, spec.recipe, measurement)


def load_measurements(store: Store, recipe: Recipe) -> dict[Kind, Measurement]:
    """One that cannot be read is passed over: the model's estimate stands in for it."""
    found = {}
    for entry in store.list(_folder(recipe)):
        with suppress(Missing, codec.DamagedRecord, codec.NewerFormat):
            measurement = codec.read(store, entry.key, Measurement)
            if 0 < measurement.tokens_per_second < float("inf"):
                found[kind_of(measurement.offer)] = measurement
    return found
