"""A plan counts disks, addresses, evaluation and soft deletion, and the network that an offer really has."""

import json

import pytest

from orchestrator.evaluation.records import EvalRequest
from orchestrator.planning import planner
from orchestrator.planning.estimates.inference import evaluation_hours
from orchestrator.planning.history.store_history import StoreHistory
from orchestrator.planning.market.transfer import StoreSite
from orchestrator.pricing import disks, spot
from orchestrator.providers.skypilot.clouds import CLOUDS
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records.spec import RunSpec
from tests.planning.builders import COMMAND, plan, row, write
from tests.support import orch

FULL_70B = ["model=meta-llama/Llama-2-70b-hf", "method=full", "compute.nodes=2"]


def best_candidate(folder, rows, *sets, **options):
    return plan(folder, rows, *sets, **options).to_json()["options"][0]


def stored_at(monkeypatch, site):
    monkeypatch.setattr(planner, "read_history", lambda *_: StoreHistory(site))


@pytest.mark.parametrize(
    ("provider", "disk_usd_per_month", "address_usd_per_hour"),
    [
        ("aws", 8 + 2.5 + 3.72, 0.005),  # This is for 100 GB, and the IOPS and throughput that SkyPilot adds.
        ("gcp", 10, 0.005),
        ("azure", 19.71, 0.005),  # Azure rounds the disk up to a P10, which has 128 GB.
        ("nebius", 7.1, 0),
        ("verda", 20, 0),
        ("runpod", 10, 0),
        ("lambda", 0, 0),
    ],
)
def test_the_total_has_the_disk_and_the_address(tmp_path, provider, disk_usd_per_month, address_usd_per_hour):
    candidate = best_candidate(tmp_path, [row("L40S", 1, provider=provider, region="us-east-1")], settings=COMMAND)
    hourly_usd = 1 + disk_usd_per_month / 730 + address_usd_per_hour
    assert candidate["total_usd"] == pytest.approx(candidate["hours"] * hourly_usd, rel=1e-4)
    assert sum(candidate["parts_usd"].values()) == pytest.approx(candidate["total_usd"])
    assert candidate["usd_per_hour"] == 1


def test_every_provider_has_a_tariff_and_each_that_sells_spot_a_ceiling():
    offered = {name: cloud.terms for name, cloud in CLOUDS.items() if not cloud.terms.exclusion_reason}
    assert offered.keys() == disks.TARIFFS.keys()
    assert {name for name, terms in offered.items() if terms.spot} - spot.MOVEMENTS.keys() == {"oci"}


def test_a_large_disk_can_decide_the_choice(tmp_path):
    rows = [row("L40S", 1, provider="verda"), row("L40S", 1.2, provider="lambda")]
    assert best_candidate(tmp_path, rows, settings=COMMAND)["provider"] == "verda"
    assert best_candidate(tmp_path, rows, "compute.disk_gb=2000", settings=COMMAND)["provider"] == "lambda"


@pytest.mark.parametrize(("provider", "ceiling"), [("aws", 0.5), ("nebius", 2), ("gcp", 2), ("oci", None)])
def test_a_spot_price_can_rise_to_its_cap_or_else_to_on_demand(tmp_path, provider, ceiling):
    assert (
        best_candidate(tmp_path, [row("L40S", 2, 0.4, provider=provider)], settings=COMMAND)["max_usd_per_hour"]
        == ceiling
    )


def test_the_default_budget_lets_a_spot_machine_finish_at_its_ceiling(tmp_path):
    result = plan(tmp_path, [row("L40S", 10, 1, provider="gcp"), row("L40S", 2, provider="lambda")], settings=COMMAND)
    assert result.options[0].offer.spot
    assert 10 * result.options[0].hours() < result.default_budget_usd < 15 * result.options[0].hours()


def test_evaluation_is_in_the_time_the_cost_and_the_default_budget(tmp_path):
    rows, sets = [row("H100", 4)], ["eval.path=someone/prompts", "eval.max_rows=5000", "eval.max_new_tokens=1024"]
    without, evaluated = plan(tmp_path, rows), plan(tmp_path, rows, *sets)
    added_hours = evaluated.options[0].hours() - without.options[0].hours()
    # Two models answer 417 batches with 1,024 tokens each, at the 15 to 50 tokens a second of a 7B model.
    assert 2 * 417 * 1024 / 50 < added_hours * 3600 < 2 * 417 * 1024 / 15
    assert evaluated.ranked[0].parts_usd["evaluation"] == pytest.approx(4 * added_hours)
    assert evaluated.default_budget_usd > without.default_budget_usd + 4 * added_hours


def test_evaluation_counts_benchmarks_and_only_the_prompts_that_a_file_has(tmp_path):
    (tmp_path / "few.jsonl").write_text((json.dumps({"prompt": "2 + 2?"}) + "\n") * 16)

    def hours(*sets):
        return best_candidate(tmp_path, [row("H100", 4)], *sets)["hours"]

    few = hours(f"eval.path={tmp_path / 'few.jsonl'}", "eval.max_rows=5000")
    assert hours() < few == hours("eval.path=someone/prompts", "eval.max_rows=16")
    assert hours() < hours("eval.tasks=[arc_easy]") < hours("eval.tasks=[gsm8k]")


def test_a_later_evaluation_is_planned_by_its_size(tmp_path):
    spec = RunSpec(recipe=load_recipe(write(tmp_path, [])[0]), created_at=0, orch_version="0")
    small = EvalRequest(tasks=("gsm8k",), max_rows=10, max_new_tokens=256, metric="exact")
    assert evaluation_hours(spec, small) == 0.5
    assert 5 < evaluation_hours(spec, small.replace(max_rows=1000)) < 15


def test_the_plan_shows_the_evaluation_and_the_disk(tmp_path):
    recipe, prices = write(tmp_path, [row("H100", 4)])
    shown = orch("plan", recipe, "--prices", prices, "--set", "eval.path=someone/prompts", "--explain").stdout
    assert all(word in shown for word in ("evaluation", "disks", "after the last step"))


def test_gcs_bills_every_deleted_checkpoint_for_a_week(tmp_path, monkeypatch):
    stored_at(monkeypatch, StoreSite("gcs", "us-central1"))
    rows = [row("H100", 32, count=8, provider="gcp", region="us-central1")]
    (estimate,) = plan(tmp_path, rows, "method=full", "train.steps=5000", "checkpoint.every_steps=250").ranked
    week_usd = 20 * estimate.candidate.checkpoint_gb * 0.02 * 7 * 24 / 730
    assert week_usd < estimate.parts_usd["storage"] < 1.1 * week_usd
    assert sum(estimate.parts_usd.values()) == pytest.approx(estimate.candidate.total_usd())


def test_the_base_model_that_a_spot_machine_keeps_in_the_bucket_is_counted(tmp_path, monkeypatch):
    stored_at(monkeypatch, StoreSite("s3", "us-east-1"))
    candidates = plan(tmp_path, [row("L40S", 2, 1, provider="aws", region="us-east-1")]).options
    assert {candidate.offer.spot: round(candidate.inputs_gb) for candidate in candidates} == {True: 13, False: 0}


def cluster(folder, provider, region, instance, *sets):
    rows = [row("H200-SXM", 30, count=8, provider=provider, region=region, instance=instance)]
    return plan(folder, rows, *FULL_70B, *sets).options[0]


@pytest.mark.parametrize(
    ("provider", "region", "instance", "sets"),
    [
        ("lambda", "us-east-1", "gpu_8x_h200", []),
        ("azure", "eastus", "Standard_ND96isr_H200_v5", []),
        ("gcp", "us-central1", "a3-ultragpu-8g", []),
        ("nebius", "eu-north2", "gpu-h200-sxm_8gpu-128vcpu-1600gb", []),
        ("nebius", "eu-north1", "gpu-h200-sxm_8gpu-128vcpu-1600gb", ["compute.image=me/mine:1"]),
    ],
)
def test_nodes_that_get_no_fast_network_are_planned_on_tcp(tmp_path, provider, region, instance, sets):
    fast = cluster(tmp_path, "nebius", "eu-north1", "gpu-h200-sxm_8gpu-128vcpu-1600gb")
    slow = cluster(tmp_path, provider, region, instance, *sets)
    assert slow.tokens_per_second < fast.tokens_per_second / 2
    # The lower requirement keeps a cluster on TCP from being discarded as a bad host.
    assert slow.least_link_gb_s < 3 < fast.least_link_gb_s


def test_aws_is_planned_with_the_one_efa_interface_that_it_gets(tmp_path):
    speeds = [
        cluster(tmp_path, *where).tokens_per_second
        for where in [
            ("lambda", "us-east-1", "gpu_8x_h200"),
            ("aws", "us-east-1", "p5e.48xlarge"),
            ("nebius", "eu-north1", "gpu-h200-sxm_8gpu-128vcpu-1600gb"),
        ]
    ]
    assert speeds[0] < speeds[1] < speeds[2]
