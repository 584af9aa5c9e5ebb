"""Memory peaks outside a training step, checked against figures worked out from the libraries' source."""

from pathlib import Path

import pytest

from orchestrator.defaults.training import derive_settings
from orchestrator.models.builtin import builtin_config
from orchestrator.models.sizing import read_architecture
from orchestrator.planning import planner
from orchestrator.planning.job import workload
from orchestrator.planning.performance.memory import GIB, gpu_memory, host_ram_gib, offloaded_bytes
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from tests.planning.builders import plan, row

RECIPES = [path for path in sorted((Path(__file__).parents[3] / "recipes").glob("*.yaml")) if load_recipe(path).data]
LEAN = ExecutionConfig(micro_batch_size=1, activation_checkpointing=True, precision="bf16")


@pytest.fixture(autouse=True)
def _no_account(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    # huggingface_hub reads the variable only once, when it is imported.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def work_of(model, method):
    recipe = Recipe.model_validate({"name": "x", "method": method, "data": {"path": "none", "seq_len": 512}})
    return workload(derive_settings(recipe, None).recipe, read_architecture(builtin_config(model), model), None)


def test_zero3_leaves_a_rank_its_share_of_a_4_bit_base_and_all_the_scales():
    memory = gpu_memory(work_of("meta-llama/Llama-2-70b-hf", "qlora"), LEAN.replace(zero_stage=3), 8)[0]
    assert memory.weights == pytest.approx((68.45e9 * (0.5 / 8 + 1 / 63) + 2 * 0.73e9 / 8) / GIB, rel=0.01)
    assert memory.total_gib < 10


def test_zero2_clones_its_share_on_the_gpu_and_keeps_20_bytes_a_parameter_on_the_host():
    work, execution = work_of("meta-llama/Llama-2-7b-hf", "full"), LEAN.replace(zero_stage=2, offload=True)
    assert gpu_memory(work, execution, 1)[0].total_gib == pytest.approx(25.1, abs=0.05)
    assert offloaded_bytes(work, execution) == 20 * work.model.params


def test_under_zero3_every_rank_reads_only_one_layer_into_ram():
    work = work_of("mistralai/Mixtral-8x7B-v0.1", "lora")
    assert 8 * 2.7 < host_ram_gib(work, LEAN.replace(zero_stage=3), 8, 1) < 45


@pytest.mark.parametrize("path", [path for path in RECIPES if path.stem != "quickstart"], ids=lambda path: path.stem)
def test_every_machine_planned_for_a_shipped_recipe_holds_its_load_step_save_and_export(path):
    recipe = load_recipe(path)
    model, candidates = (
        read_architecture(builtin_config(recipe.model), recipe.model),
        planner.plan(recipe).options,
    )
    training, params = recipe.training, model.params
    assert candidates
    for candidate in candidates:
        execution, offer = candidate.execution, candidate.offer
        ranks, sharded = offer.gpu_count * offer.nodes, execution.zero_stage == 3
        loaded = (0.516 if training.quantised else 2) * params / (ranks if sharded else 1)
        cloned = 2 * params / ranks * (execution.zero_stage == 2 and execution.offload)
        assert 0.999 * (loaded + cloned) / GIB < candidate.peak_gib_per_gpu < candidate.gpu_gib
        offloaded = (20 - 2 * sharded) * params / offer.nodes * (execution.offload and not training.adapter)
        joined = offer.gpu_count * 2 * model.most_expert_params * sharded
        shard = 0 if training.adapter else min(2 * params, 4e9)
        # A save needs no extra RAM, since what RAM cannot hold is read from the live tensors.
        assert max(joined, offloaded + shard) / GIB + 2 * offer.gpu_count < (offer.ram_gib or 10**6)
        assert (
            2 * params * (not training.from_scratch) * (1 - training.quantised / 1.3) + shard < candidate.disk_gb * 1e9
        )


def test_8_bit_adamw_is_suggested_where_it_would_make_a_job_fit(tmp_path):
    rows, sets = [row("L40S", 2, ram=48)], ["method=full", "model=meta-llama/Llama-3.2-3B"]
    result = plan(tmp_path, rows, *sets)
    assert not result.options
    assert "--set train.optimizer=adamw8bit: fits 1x L40S" in result.problem
    (candidate,) = plan(tmp_path, rows, *sets, "train.optimizer=adamw8bit").options
    assert candidate.checkpoint_gb < 0.51 * 12 * 3.21
