"""Plans for long sequences and large mixtures: what fits, and that a costlier technique is taken only where it pays."""

from itertools import pairwise

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.models.sizing import read_architecture
from orchestrator.planning.guidance.explain import describe_execution, explain
from orchestrator.runs.parallel_layout import saves_more
from tests.planning.builders import plan, row

LLAMA_8B, LLAMA_70B = "model=meta-llama/Llama-3.1-8B", "model=meta-llama/Llama-3.3-70B-Instruct"
H100, NODE = row("H100", 2), row("H100", 16, count=8)


def one_sequence_of(tokens):
    return [f"data.seq_len={tokens}", f"extend_context={tokens}", "train.batch_size=1", "train.steps=10"]


def techniques(candidate):
    execution = candidate.execution
    return execution.tiled_mlp, execution.activation_offload, execution.context_parallel


@pytest.mark.parametrize(
    ("machine", "sets", "tokens", "expected"),
    [
        (H100, [LLAMA_8B, "method=qlora"], 65_536, (False, False, 1)),
        (H100, [LLAMA_8B, "method=qlora"], 200_000, (False, True, 1)),
        (H100, [LLAMA_8B, "method=qlora"], 350_000, (True, True, 1)),
        (H100, [LLAMA_70B, "method=qlora"], 90_000, (True, True, 1)),
        (NODE, [LLAMA_8B, "method=full"], 131_072, (False, False, 8)),
        (NODE, [LLAMA_8B, "method=full"], 1_000_000, (False, True, 8)),
        (row("H100", 2, ram=32), [LLAMA_8B, "method=qlora"], 138_000, (True, False, 1)),
    ],
)
def test_a_long_sequence_fits_with_only_what_it_needs(tmp_path, machine, sets, tokens, expected):
    (candidate,) = plan(tmp_path, [machine], *sets, *one_sequence_of(tokens)).options
    assert techniques(candidate) == expected


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_short_sequences_take_none_of_them_where_they_fit_without(tmp_path, method):
    options = plan(tmp_path, [NODE, row("A100-80GB", 4, count=4)], LLAMA_8B, f"method={method}").options
    assert list(map(techniques, options)) == [(False, False, 1)] * 2


def test_offloaded_activations_need_host_ram_and_time(tmp_path):
    sets = [LLAMA_8B, "method=qlora", *one_sequence_of(350_000)]
    assert "of host RAM to offload" in plan(tmp_path, [row("H100", 2, ram=80)], *sets).problem
    result = plan(tmp_path, [H100], *sets)
    (estimate,) = result.ranked
    layer_inputs = 32 * 350_000 * 4096 * 2
    assert 1 < estimate.performance.fit.ram_gib * 2**30 / layer_inputs < 1.2
    assert 10e9 < 2 * layer_inputs / estimate.performance.fit.step.offload < 64e9
    assert "tiled MLP, activation offload" in describe_execution(result.job.work, estimate.candidate)
    assert "offload" in [label for label, _, _ in explain(result, estimate)["Time"]]


@pytest.mark.parametrize("sets", [[], ["train.tiled_mlp=false"], ["train.activation_offload=false"]])
def test_the_answers_to_an_overflow_save_ever_more_within_the_recipes_settings(tmp_path, sets):
    (candidate,) = plan(tmp_path, [NODE], LLAMA_8B, "method=full", "data.seq_len=32768", *sets).options
    chain = [candidate.execution, *(fallback.execution for fallback in candidate.fallbacks)]
    assert len(chain) > 2 and all(saves_more(later, earlier) for earlier, later in pairwise(chain))
    assert chain[-1].tiled_mlp == ("train.tiled_mlp=false" not in sets) or chain[-1].context_parallel == 8
    assert not any(getattr(execution, key[6:-6]) for execution in chain for key in sets)


def test_on_one_gpu_an_overflow_is_answered_with_offload_and_tiles(tmp_path):
    (candidate,) = plan(tmp_path, [H100], LLAMA_8B, "method=qlora", *one_sequence_of(65_536)).options
    last = candidate.fallbacks[-1]
    assert last.execution.tiled_mlp and last.execution.activation_offload and last.slowdown > 1


def test_a_set_number_of_gpus_a_sequence_rules_out_machines_that_it_does_not_divide(tmp_path):
    result = plan(tmp_path, [H100, NODE], LLAMA_8B, "train.context_parallel=4")
    assert [(option.offer.gpu_count, option.execution.context_parallel) for option in result.options] == [(8, 4)]
    assert any("train.context_parallel 4 does not divide 1 GPUs" in rejection.why for rejection in result.rejected)


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["model=Qwen/Qwen2.5-7B", "train.context_parallel=8"], "Use a number that divides 28"),
        (["train.activation_offload=true", "train.activation_checkpointing=false"], "needs train.activation_check"),
        (["model={padded}", "train.context_parallel=2"], "context_parallel is for the architectures that train packed"),
        (["model={padded}", "train.tiled_mlp=true"], "tiled_mlp is for the architectures that train packed"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(tmp_path, sets, message):
    (tmp_path / "config.json").write_text('{"model_type": "opt"}')
    with pytest.raises(InputError, match=message):
        plan(tmp_path, [NODE], *(setting.format(padded=tmp_path) for setting in sets))


def test_gpt_oss_120b_fits_one_node_with_adapters_on_its_experts(tmp_path):
    result = plan(tmp_path, [row("H100", 8, count=4), NODE], "model=openai/gpt-oss-120b")
    assert result.job.recipe.lora.experts
    assert {(option.offer.gpu_count, option.execution.zero_stage) for option in result.options} == {(4, 3), (8, 3)}


def test_fp8_is_quicker_only_when_compiled_and_never_by_half(tmp_path):
    def speed(*sets):
        return (
            plan(tmp_path, [NODE], LLAMA_8B, "method=pretrain", "data.seq_len=8192", *sets).options[0].tokens_per_second
        )

    assert 0.85 < speed("train.precision=fp8") / speed() < 1
    assert 1.1 < speed("train.precision=fp8", "train.compile=true") / speed("train.compile=true") < 1.5


def test_amd_is_planned_with_the_memory_of_sdpa(tmp_path):
    sets = ["model=openai/gpt-oss-20b", "data.seq_len=131072", "train.batch_size=1"]
    usual, sdpa = (
        plan(tmp_path, [row("MI300X", 2)], *sets, *more).options[0] for more in ([], ["train.attention=sdpa"])
    )
    assert usual.peak_gib_per_gpu == sdpa.peak_gib_per_gpu


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma4_text", "gpt_oss", "mistral"])
def test_the_windows_are_those_of_transformers_where_a_config_lists_no_layer_types(kind):
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[kind](num_hidden_layers=12, sliding_window=512).to_dict()
    types = config.pop("layer_types", None) or ["sliding_attention"] * 12
    windowed = sum(count for layer, count in read_architecture(config, kind).kinds if layer.window == 512)
    assert windowed == types.count("sliding_attention") > 0
