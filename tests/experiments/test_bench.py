"""Benches on real workers. Priced machines are played by the local provider, which accepts any offer."""

import csv
import json
from dataclasses import fields, replace

import numpy as np
import pytest

from orchestrator.experiments.bench.prepare import BenchRequest, prepare_bench
from orchestrator.experiments.bench.results import BenchResult, write_samples
from orchestrator.experiments.bench.runner import Stopwatch, run_bench, steady_speed
from orchestrator.launch import checks
from orchestrator.launch.options import LaunchOptions
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.planning.planner import plan
from orchestrator.providers.local import LocalProvider
from orchestrator.providers.skypilot import accounts
from orchestrator.providers.skypilot.provider import SkyPilotProvider
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.journal import all_states, load_spec
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.state import Attempt
from orchestrator.runs.streams.metrics import GpuSamples, Metrics
from tests.planning.builders import row, write
from tests.support import orch, orch_json

# This script never ends by itself. Its warm-up is slow, and a second process adds half the speed of the first.
ENGINE = """
import itertools, json, os, time
for step in itertools.count(1):
    speed = 10 if step <= 3 else 500 * (1 + int(os.environ["ORCH_RANKS"]))
    with open(os.environ["ORCH_METRICS_FILE"], "a") as file:
        print(json.dumps({"step": step, "tokens_per_second": speed}), file=file)
    time.sleep(0.05)
"""
ROWS = [row("L40S", 1.0), row("L40S", 2.0, count=2)]


@pytest.fixture
def engine(tmp_path):
    """The paths of a recipe that runs ENGINE, and of a price file."""
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "engine.py").write_text(ENGINE)
    settings = {"command": "python engine.py", "workdir": "work", "checkpoint": {"store": "store"}}
    return write(tmp_path, ROWS, settings | {"compute": {"gpus": ["L40S"], "hours": 30}})


@pytest.fixture
def account(monkeypatch):
    """A RunPod account that needs no bucket, no SkyPilot server and no GPU."""
    monkeypatch.setenv("ORCH_ALLOW_CPU", "1")
    monkeypatch.setattr(accounts, "ready_providers", lambda wanted=(): accounts.Accounts(["verda"], {}))
    monkeypatch.delitem(checks._CHECKS, "store")
    monkeypatch.delitem(checks._CHECKS, "tools")
    monkeypatch.setattr(SkyPilotProvider, "describe_secrets", lambda *_: [])
    monkeypatch.setattr(SkyPilotProvider, "warm_up", lambda *_: None)


@pytest.mark.slow
def test_a_bench_measures_each_machine_and_later_plans_use_it(engine, account):
    recipe, prices = load_recipe(engine[0]), engine[1]
    bench = prepare_bench(
        BenchRequest(recipe, options=LaunchOptions(prices=prices), counts=[1, 2, 4], seconds=1, budget_usd=3)
    )
    one, two, four = run_bench(bench, provider=LocalProvider())

    assert (one.tokens_per_second, two.tokens_per_second) == pytest.approx((1000, 1500))
    assert (one.scaling_efficiency, two.scaling_efficiency) == pytest.approx((1, 0.75))
    assert (one.tokens_per_usd, two.tokens_per_usd) == pytest.approx((3.6e6, 2.7e6))
    disk_usd_per_hour = 100 * 0.20 / 730
    expected = (30 * (1 + disk_usd_per_hour), 20 * (2 + disk_usd_per_hour))
    assert (one.job_usd, two.job_usd) == pytest.approx(expected, rel=0.01)
    assert "L40S:4" in four.problem
    states = all_states(bench.base.store)
    assert [(state.finished, state.live_machines) for state in states] == [(True, [])] * 2
    assert 0 < one.spent_usd + load_spec(bench.base.store, two.run).budget_usd <= 3 + 1e-9
    later = plan(recipe, prices=prices, store=bench.base.store).options[0]
    assert (later.measured, later.tokens_per_second) == (True, pytest.approx(1000))


def test_a_bench_that_would_pass_its_budget_is_refused(engine, account):
    request = BenchRequest(
        load_recipe(engine[0]), options=LaunchOptions(prices=engine[1]), counts=[1, 2], budget_usd=0.1
    )
    with pytest.raises(OrchError, match=r"over its budget of \$0.10"):
        prepare_bench(request)
    with pytest.raises(InputError, match="Each of --gpus must be a GPU name"):
        prepare_bench(replace(request, gpus=["L40S:many"]))


def test_a_trial_of_the_trainer_is_brief_on_spot_and_saves_nothing(tiny_recipe, tmp_path, account):
    prices = write(tmp_path, [row("L40S", 1, 0.3), row("H100", 3), row("L4", 0.5)])[1]
    recipe = load_recipe(tiny_recipe, ["train.steps=1e8", "limits.budget_usd=50"])
    bench = prepare_bench(BenchRequest(recipe, options=LaunchOptions(prices=prices), gpus=["L40S", "H100"]))
    specs = [trial.launch_plan.spec for trial in bench.trials]
    assert [(spec.candidates[0].offer.gpu, spec.candidates[0].offer.spot) for spec in specs] == [
        ("L40S", True),
        ("H100", False),
    ]
    assert all(spec.candidates[0].hours() < 0.2 and spec.recipe.checkpoint.every_steps > 1e8 for spec in specs)
    assert bench.estimate_usd < bench.budget_usd <= 2


@pytest.mark.slow
def test_the_command_measures_real_training_on_this_computer(tiny_recipe, tmp_path):
    samples = tmp_path / "samples.csv"
    document = orch_json(
        *("bench", tiny_recipe, "--provider", "local", "--seconds", 1, "--set", "train.steps=1e6", "--csv", samples)
    )
    (result,) = document["results"]
    step_s = result["job_hours"] * 3600 / 1e6
    assert 0.5 * 4 * 128 < result["tokens_per_second"] * step_s <= 4 * 128
    assert (result["scaling_efficiency"], document["spent_usd"]) == (1, 0)
    assert samples.read_text().startswith("run,at,node,gpu,utilization_percent,memory_gib,temperature_c,power_w")
    assert orch_json("checkpoints", result["run"], "--store", tmp_path / "store")["checkpoints"] == []


@pytest.mark.slow
def test_a_command_may_report_once_and_is_told_how_if_it_does_not(engine):
    line = json.dumps({"tokens_per_second": 4321})
    arguments = ("bench", engine[0], "--provider", "local", "--set")
    assert "4,321" in orch(*arguments, f"command=echo '{line}' >> $ORCH_METRICS_FILE").stdout
    assert "$ORCH_METRICS_FILE" in orch(*arguments, "command=true", code=1).stdout


def attempt(step, at=0.0, number="1"):
    heartbeat = Heartbeat(count=1, at=at, started_at=0, step=step, tokens_per_second=77)
    return Attempt(
        id=number, machine="m", candidate=Candidate(offer=Offer(provider="p")), started_at=0, heartbeat=heartbeat
    )


def test_warm_up_is_left_out_of_the_speed():
    step_s = np.array([np.nan, 50, 9, 1, 1, 2])
    columns = {field.name: np.full(6, np.nan) for field in fields(Metrics)}
    metrics = Metrics(**columns | {"step": np.arange(1, 7), "step_s": step_s, "tokens_per_second": 400 / step_s})
    assert steady_speed(metrics, attempt(6)) == pytest.approx((300, 4 / 3))
    assert steady_speed(metrics, attempt(3)).tokens_per_second == 77


def test_the_stopwatch_starts_after_warm_up_and_again_after_a_preemption():
    stopwatch = Stopwatch(60)
    attempts = [attempt(2, 0), attempt(3, 100), attempt(9, 150), attempt(4, 170, "2"), attempt(5, 300, "2")]
    assert not any(stopwatch.has_measured_enough(progress) for progress in attempts)
    assert stopwatch.has_measured_enough(attempt(10, 301, "2"))


def test_gpu_samples_are_summarised_after_warm_up_and_written_whole(tmp_path):
    rows = [(1.7e9, 0, 0, 0, 1, 30, 60), (1.7e9 + 1, 0, 0, 90, 40, 70, 300), (1.7e9 + 2, 0, 0, 100, 41, 72, np.nan)]
    result = BenchResult("L40S", 1, "run-1", samples=GpuSamples(*np.array(rows).T), warm_at=1.7e9 + 1)
    assert list(result.gpu_figures.values()) == [95, 41, 72, 300]
    write_samples(tmp_path / "samples.csv", [result, BenchResult("H100", 1, problem="No capacity.")])
    written = list(csv.reader((tmp_path / "samples.csv").read_text().splitlines()))
    assert len(written) == 4
    assert written[3] == ["run-1", "1700000002", "0", "0", "100", "41", "72", ""]
