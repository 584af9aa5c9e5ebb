"""What a parallel layout shards, and how it maps to the stored execution config."""

import pytest

from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.offers import ExecutionConfig


@pytest.mark.parametrize(
    ("settings", "shards", "shard_count", "description"),
    [
        ({}, (False, False, False), 1, ""),
        ({"zero_stage": 2}, (True, True, False), 4, "ZeRO-2"),
        ({"zero_stage": 3}, (True, True, True), 4, "ZeRO-3"),
        ({"zero_stage": 3, "offload": True}, (True, True, True), 4, "ZeRO-3, offload"),
    ],
)
def test_a_layout_says_what_an_execution_config_shards(settings, shards, shard_count, description):
    execution = ExecutionConfig(micro_batch_size=2, **settings)
    layout = ParallelLayout.of(execution, 4)

    assert (layout.shards_optimizer, layout.shards_gradients, layout.shards_parameters) == shards
    assert (layout.uses_deepspeed, layout.offloads_optimizer) == (any(shards), "offload" in settings)
    assert (layout.shard_count, layout.description) == (shard_count, description)
    assert layout.applied_to(ExecutionConfig(micro_batch_size=2)) == execution


def test_the_choices_go_from_the_least_sharded_to_the_most():
    choices = ParallelLayout.choices(8)
    assert choices == sorted(set(choices), key=lambda layout: layout.sharding_order)
    assert [layout.description for layout in choices] == ["", "ZeRO-2", "ZeRO-3", "ZeRO-2, offload", "ZeRO-3, offload"]


@pytest.mark.parametrize("layout", ParallelLayout.choices(3))
def test_every_share_of_a_batch_has_one_rank(layout):
    assert [layout.data_parallel_rank(rank) for rank in range(layout.ranks)] == list(range(layout.data_parallel_size))


def test_the_stored_keys_of_an_execution_config_stay_as_they_are():
    stored = ParallelLayout(8, 3, offloads_optimizer=True).applied_to(ExecutionConfig()).model_dump()
    long_context = {"tiled_mlp": False, "activation_offload": False, "context_parallel": 1}
    unplanned = {"micro_batch_size": None, "activation_checkpointing": False, "precision": None}
    assert stored == unplanned | {"zero_stage": 3, "offload": True} | long_context
