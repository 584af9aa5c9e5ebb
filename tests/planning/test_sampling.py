"""Tests the plans of the objectives that sample their answers."""

import pytest

from orchestrator.messages.errors import InputError
from orchestrator.planning.guidance.explain import explain
from tests.planning.builders import plan, row

GRPO = {
    "model": "Qwen/Qwen3-4B",
    "objective": "grpo",
    "grpo": {"reward": "number", "max_new_tokens": 512},
    "data": {"path": "someone/prompts", "seq_len": 256},
    "train": {"steps": 100, "batch_size": 16},
}
DISTILL = {key: value for key, value in GRPO.items() if key != "grpo"} | {"objective": "distill"}
H100, L40S = row("H100", 2.5), row("L40S", 0.9)


def best(tmp_path, *sets, rows=(H100,), settings=GRPO):
    return plan(tmp_path, rows, *sets, settings=settings).ranked[0]


def test_sampling_is_most_of_a_step_and_grows_with_the_answers(tmp_path):
    fit, longer = (best(tmp_path, f"grpo.max_new_tokens={tokens}").performance.fit for tokens in (512, 1024))
    assert fit.work.tokens_per_step == 16 * 8 * (256 + 512)
    assert fit.step.sampling > fit.step.compute_s and longer.step.sampling > 1.9 * fit.step.sampling


def test_the_range_allows_for_short_answers(tmp_path):
    assert best(tmp_path).spread == pytest.approx((0.2, 1.75))


def test_the_cache_is_explained_and_limits_how_many_answers_are_sampled_at_once(tmp_path):
    found = plan(tmp_path, [L40S], "grpo.max_new_tokens=8000", settings=GRPO)
    rows = {label: rest for section in explain(found, found.ranked[0]).values() for label, *rest in section}
    answers = int(rows["cache"][1].split()[0])
    # Qwen3 4B has 36 layers, each with keys and values of 8 heads of 128, in two bytes.
    assert rows["cache"][0] == f"{answers * 8257 * 36 * 2 * 8 * 128 * 2 / 2**30:.2f} GiB" and 8 <= answers < 32
    assert "128 answers of 8,000 tokens" in rows["sampling"][1]


def test_vllm_is_quicker_and_holds_its_own_weights(tmp_path):
    plain, fast = (best(tmp_path, f"train.sampler={name}").performance.fit for name in ("transformers", "vllm"))
    assert fast.step.sampling < plain.step.sampling / 2 and fast.memory.sampling > fast.memory.weights
    assert not plan(tmp_path, [row("T4", 0.2), H100], "train.sampler=vllm", settings=GRPO).ranked[1:]
    with pytest.raises(InputError, match="vllm does not go with quantised weights"):
        best(tmp_path, "train.sampler=vllm", "method=qlora")


def test_a_teacher_takes_memory_time_and_disk(tmp_path):
    small, large = (
        best(tmp_path, f"distill.teacher=Qwen/Qwen2.5-{size}", rows=[L40S, H100, row("H200", 3.5)], settings=DISTILL)
        for size in ("7B", "32B")
    )
    assert small.candidate.offer.gpu == "L40S" != large.candidate.offer.gpu
    assert large.performance.fit.memory.sampling == pytest.approx(2 * 32.8e9 / 2**30, rel=0.01)
    assert large.performance.fit.step.teacher > 0 and large.candidate.disk_gb >= small.candidate.disk_gb + 50


def test_the_weights_are_never_sharded(tmp_path):
    estimate = best(tmp_path, "method=full", "model=Qwen/Qwen3-8B", rows=[row("H100", 20, count=8)])
    assert all(config.execution.zero_stage == 2 for config in (estimate.candidate, *estimate.candidate.fallbacks))
