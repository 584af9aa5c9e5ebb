"""Properties that the planner's estimates of memory, speed and cost must have for any input."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.models.builtin import builtin_config
from orchestrator.models.sizing import read_architecture
from orchestrator.planning.performance.fit import find_fits
from orchestrator.planning.performance.memory import gpu_memory
from orchestrator.planning.performance.speed import Cluster, step_time
from orchestrator.planning.performance.workload import Workload
from orchestrator.recipe.schema import Train
from orchestrator.recipe.training import METHODS
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.system.gpus import GPUS
from tests.planning.builders import plan, row

NAMES = ["HuggingFaceTB/SmolLM2-135M", "meta-llama/Llama-3.1-70B", "mistralai/Mixtral-8x7B-v0.1", "Qwen/Qwen3-8B"]
models = st.sampled_from([read_architecture(builtin_config(name), name) for name in NAMES])
methods = st.sampled_from(["lora", "qlora", "full", "pretrain"])
lengths, ranks = st.integers(2, 2**17), st.integers(1, 64)
executions = st.builds(
    lambda size, recompute, precision, sharding: ExecutionConfig(
        micro_batch_size=size,
        activation_checkpointing=recompute,
        precision=precision,
        zero_stage=sharding[0],
        offload=sharding[1],
    ),
    st.integers(1, 8),
    st.booleans(),
    st.sampled_from(["fp32", "bf16"]),
    st.sampled_from([(0, False), (2, False), (3, False), (2, True), (3, True)]),
)


@given(models, methods, lengths, executions, ranks, ranks)
def test_more_gpus_never_need_more_memory_each(model, method, seq_len, execution, some, more):
    work = Workload(model, METHODS[method], seq_len, batch_size=1024)
    (few, few_needed), (many, many_needed) = (gpu_memory(work, execution, count) for count in (some, some + more))
    assert many.total_gib <= few.total_gib
    assert many_needed <= few_needed


@given(models, methods, lengths, lengths, executions, ranks)
def test_a_longer_sequence_never_needs_less_memory(model, method, seq_len, more, execution, count):
    (short, short_needed), (long, long_needed) = (
        gpu_memory(Workload(model, METHODS[method], length, 64), execution, count)
        for length in (seq_len, seq_len + more)
    )
    assert short.total_gib <= long.total_gib
    assert short.total_gib < short_needed <= long_needed


@given(models, methods, lengths, executions, st.sampled_from(GPUS), st.sampled_from([1, 2, 4]))
def test_twice_the_gpus_are_never_over_twice_as_fast(model, method, seq_len, execution, gpu, count):
    work = Workload(model, METHODS[method], seq_len, batch_size=8 * 840)
    few, many = (
        step_time(work, execution.replace(offload=False), Cluster(gpu, gpus)).total_s for gpus in (count, 2 * count)
    )
    assert few <= 2 * many * (1 + 1e-9)


@given(models, methods, st.integers(64, 16384), st.integers(1, 100), st.sampled_from(GPUS), st.integers(1, 8))
def test_what_is_said_to_fit_has_its_headroom(model, method, seq_len, batch_size, gpu, count):
    result = find_fits(Workload(model, METHODS[method], seq_len, batch_size), Train(), Cluster(gpu, count))
    assert result.fits or result.misfit.needed_ratio > 1
    for fit in result.fits:
        assert fit.memory.total_gib + 0.2 * fit.memory.activations < gpu.memory_gib
        assert fit.execution.micro_batch_size <= math.ceil(batch_size / count)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prices")


offers = st.tuples(st.sampled_from(["L40S", "A100", "H100"]), st.sampled_from(["aws", "verda"]), st.floats(0.2, 9))


@given(st.lists(offers, min_size=2, max_size=6), st.floats(0.05, 0.99), st.sampled_from(["spot", "on-demand"]))
def test_a_cheaper_price_never_ranks_an_offer_lower(folder, listed, discounted_share, market):
    def rank_of_first_offer(share):
        prices = [usd * (share if number == 0 else 1) for number, (_, _, usd) in enumerate(listed)]
        rows = [
            row(gpu, *((99, usd) if market == "spot" else (usd, "")), provider=provider, region=f"r{number}")
            for number, ((gpu, provider, _), usd) in enumerate(zip(listed, prices, strict=True))
        ]
        return [candidate.offer.region for candidate in plan(folder, rows, f"compute.market={market}").options].index(
            "r0"
        )

    assert rank_of_first_offer(discounted_share) <= rank_of_first_offer(1)
