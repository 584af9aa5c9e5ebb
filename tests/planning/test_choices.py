"""The planner's choices between time and money: equal costs, more nodes, lengths from the limits, and its advice."""

import pytest

from orchestrator.cli.plan import show_plan
from orchestrator.messages.errors import InputError
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records.training_inputs import DataInfo
from tests.planning.builders import plan, row, write
from tests.planning.test_plan import _no_account  # noqa: F401

PRETRAINING = ["method=pretrain", "train.tokens=100B", "train.batch_size=512"]
# Nebius joins its 8-GPU machines by InfiniBand, and Lambda by Ethernet.
NEBIUS = row("H100", 24, count=8, provider="nebius", region="eu-north1", instance="gpu-h100-sxm_8gpu-128vcpu-1600gb")
LAMBDA = row("H100", 20, count=8, provider="lambda")
SMALL, LARGE = row("H100-SXM", 2), row("H100-SXM", 20, count=8)


def machine(result):
    offer = result.options[0].offer
    return offer.provider, offer.nodes, offer.gpu_count


def test_of_costs_that_the_estimate_cannot_tell_apart_the_faster_is_taken_and_the_plan_says_so(tmp_path, capsys):
    def at(usd, *sets):
        return plan(tmp_path, [row("B200", 8, count=2), row("B200", usd, count=8)], *PRETRAINING, *sets)

    result = at(33)
    assert machine(result)[2] == 8 and result.options[1].total_usd() < result.options[0].total_usd()
    assert any("sooner than 2x B200" in note and "estimate can tell" in note for note in result.to_json()["notes"])
    show_plan(result)
    assert "fastest  8x B200" in capsys.readouterr().out
    assert machine(at(35))[2] == 2 and not any("sooner" in tip for tip in at(35).tips)
    assert machine(at(33, f"limits.budget_usd={result.options[1].total_usd() + 1}"))[2] == 2


def test_a_deadline_gets_the_nodes_that_it_needs_where_the_network_is_fast(tmp_path):
    rows = [NEBIUS, LAMBDA, row("H100", 3, provider="nebius", region="eu-north1")]
    assert machine(plan(tmp_path, rows, *PRETRAINING)) == ("lambda", 1, 8)
    assert machine(plan(tmp_path, rows, *PRETRAINING, "limits.deadline=30d")) == ("lambda", 1, 8)
    result = plan(tmp_path, rows, *PRETRAINING, "limits.deadline=48h")
    assert machine(result) == ("nebius", 8, 8) and result.options[0].hours() < 48
    assert all(option.offer.gpu_count == 8 for option in result.candidates if option.offer.nodes > 1)
    assert "cannot be met" in plan(tmp_path, rows, *PRETRAINING, "limits.deadline=48h", "compute.nodes=1").problem
    assert "nodes of 8x H100" in plan(tmp_path, rows, *PRETRAINING, "limits.deadline=1h").problem


def test_optimizing_time_adds_nodes_only_while_they_help_and_the_budget_allows(tmp_path):
    fastest = plan(tmp_path, [NEBIUS], *PRETRAINING, optimize="time")
    assert machine(fastest)[1] >= 8
    budget = f"limits.budget_usd={fastest.options[0].total_usd() * 0.9}"
    assert 1 < machine(plan(tmp_path, [NEBIUS], *PRETRAINING, budget, optimize="time"))[1] < machine(fastest)[1]
    assert machine(plan(tmp_path, [NEBIUS], "train.steps=50", optimize="time"))[1] == 1


def test_advice_never_joins_small_machines_where_a_large_one_is_listed(tmp_path):
    rows = [row(gpu, count, count=count, provider="lambda") for gpu in ("H100", "H200") for count in (1, 8)]
    sets = ["model=meta-llama/Llama-3.1-8B", "method=full", "data.seq_len=131072", "train.batch_size=8"]
    sets += ["train.tiled_mlp=false", "train.activation_offload=false", "train.context_parallel=1"]
    advice = plan(tmp_path, rows, *sets, "compute.nodes=4", "compute.gpus=H100").problem.partition("What would")[2]
    assert "--set compute.gpus=null --set compute.nodes=null: fits 8x H200" in advice
    assert "nodes of 1x" not in advice


@pytest.mark.parametrize(("tokens", "steps"), [("655.36k", 10), ("655361", 11), ("1.5 M", 23), ("2e9", 30518)])
def test_tokens_give_the_steps(tmp_path, tokens, steps):
    assert plan(tmp_path, [SMALL], f"train.tokens={tokens}").job.steps == steps


class TestAutoSteps:
    def options(self, tmp_path, *sets, rows=(SMALL, LARGE)):
        result = plan(tmp_path, rows, "train.steps=auto", *sets)
        return result, result.to_json()["options"]

    def test_the_machine_with_the_most_tokens_within_both_limits_is_chosen(self, tmp_path, capsys):
        result, options = self.options(tmp_path, "limits.budget_usd=20")
        assert [option["gpu_count"] for option in options] == [1, 8] and options[0]["tokens"] > options[1]["tokens"]
        assert 18 < options[0]["total_usd"] < 20
        assert options[0]["tokens"] == pytest.approx(options[0]["tokens_per_second"] * options[0]["hours"] * 3600, 0.03)
        show_plan(result)
        assert f"about {options[0]['steps']:,} steps" in capsys.readouterr().out
        _, options = self.options(tmp_path, "limits.budget_usd=20", "limits.deadline=2h")
        assert [option["gpu_count"] for option in options] == [8, 1]
        assert all(option["hours"] < 2 and option["total_usd"] < 20 for option in options)

    def test_the_warm_up_suits_the_steps_that_the_limits_allow(self, tmp_path):
        result, options = self.options(tmp_path, "limits.budget_usd=20")
        assert result.job.recipe.train.warmup_steps == pytest.approx(options[0]["steps"] / 20, rel=0.02)

    def test_what_the_data_does_not_need_is_left_unspent(self, tmp_path):
        result, options = self.options(tmp_path, "limits.budget_usd=1000", "train.tokens=10M")
        assert result.ranked[0].ends_by == "data" and options[0]["steps"] == 153 and options[0]["total_usd"] < 2

    def test_a_deadline_that_holds_one_node_back_gets_several(self, tmp_path):
        sets = ["method=pretrain", "train.batch_size=512", "limits.budget_usd=5000"]
        assert machine(self.options(tmp_path, *sets, rows=[NEBIUS])[0])[1] == 1
        assert machine(self.options(tmp_path, *sets, "limits.deadline=48h", rows=[NEBIUS])[0])[1] > 2

    def test_limits_that_allow_nothing_or_no_budget_are_refused(self, tmp_path):
        assert "leave nothing for training" in self.options(tmp_path, "limits.budget_usd=0.05")[0].problem
        with pytest.raises(InputError, match=r"needs limits\.budget_usd"):
            self.options(tmp_path, "limits.deadline=2h")


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["train.steps=auto"], "needs limits.budget_usd, limits.deadline or both"),
        (["train.steps=Auto", "limits.deadline=1h", "train.schedule=linear"], "needs train.schedule: wsd"),
        (["train.steps=auto", "limits.deadline=1h", "train.warmup_ratio=0.1"], "warmup_ratio needs a length"),
        (["train.cooldown_ratio=0.1"], "applies only with train.schedule: wsd"),
        (["train.schedule=wsd", "train.cooldown=[[400, 450]]"], "ends at step 450"),
        (["train.schedule=wsd", "train.cooldown=[[400, 450], [300, 500]]"], "each inside the one before"),
        (["train.tokens=10X"], "train.tokens must be a whole number"),
        (["train.adam_beta2=1"], "train.adam_beta2 must be less than 1"),
    ],
)
def test_a_length_or_schedule_that_makes_no_sense_is_named(tmp_path, sets, message):
    with pytest.raises(InputError, match=message):
        load_recipe(write(tmp_path, [])[0], sets)


def test_a_length_beyond_the_context_is_refused_unless_the_context_is_extended(tmp_path):
    with pytest.raises(InputError, match=r"context of 4,096.*--set extend_context=8192"):
        plan(tmp_path, [SMALL], "data.seq_len=8192")
    assert plan(tmp_path, [SMALL], "data.seq_len=8192", "extend_context=8192").options


def test_under_auto_steps_a_machine_downloads_and_stores_only_the_data_that_it_trains(tmp_path):
    def best(corpus_tokens):
        counts = {"tokens": corpus_tokens, "trained_tokens": corpus_tokens, "sequences": corpus_tokens // 2048}
        data = DataInfo(fingerprint="", rows=1, skipped=0, truncated=0, eval_sequences=0, seq_len=2048, **counts)
        return plan(tmp_path, [SMALL], "train.steps=auto", "limits.budget_usd=20", data=data).ranked[0]

    small, large = best(10**9), best(10**12)
    assert (large.candidate.disk_gb, large.steps) == (small.candidate.disk_gb, pytest.approx(small.steps, rel=0.01))
