"""What a report says, read from its HTML."""

import json
import re
from html import unescape

import numpy as np
import pytest

from orchestrator.evaluation.samples import Sample, Samples
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Recipe
from orchestrator.report.charts import spend_over_time
from orchestrator.report.facts import read_facts
from orchestrator.report.page import write_report
from orchestrator.report.plot import Plot, Scale, scale_around
from orchestrator.report.series import MAX_POINTS, downsample
from orchestrator.runs.billing.stages import stages_of
from orchestrator.runs.journal import load_state
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys, attempt_id, attempt_ids
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.streams.metrics import MetricsWriter
from orchestrator.storage.open import open_store
from tests.report.synthetic_runs import START, write_run, write_sweep
from tests.support import orch, orch_json


@pytest.fixture
def folder(tmp_path):
    """A store in a folder."""
    return open_store(str(tmp_path / "store"))


def page(store, tmp_path, name="run"):
    write_report(store, name, tmp_path / "page.html")
    return (tmp_path / "page.html").read_text(encoding="utf-8")


def words(html):
    """Returns a page's visible text, on one line."""
    return " ".join(unescape(re.sub(r"<(style|script)>.*?</\1>|<[^>]*>", " ", html, flags=re.DOTALL)).split())


def marks(html, style):
    """Returns how far across its chart each mark of a style begins, from 0 to 1."""
    path = re.search(rf'<g class="{style}"> <path d="([^"]*)"', html)[1]
    return [round(float(x) / 720, 3) for x in re.findall(r"M ([-\d.]+)", path)]


def test_a_finished_runs_report_shows_its_attempts_costs_and_charts(store, tmp_path):
    write_run(store)
    html = page(store, tmp_path)
    for expected in (
        "run succeeded",
        "Spent $7.04 of $12.00",
        "Preemptions 2 40 steps redone",
        "runpod spot aws spot lambda on-demand",
        "2 1x H100 spot at aws $1.80/h 82 min 300 to 720 preempted",
        "set-up $0.63 9% useful work $6.21 88% redone work $0.20 3%",
        "Goodput 88% of machine time",  # 3 hours are useful, out of 3.12 in steps and 0.3 in set-up.
        "installing 30 s 45 s checks and imports 20 s 20 s",
        "Throughput",
        "GPU use",
        "model: owner/model",
    ):
        assert expected in words(html)
    assert marks(html, "lost") == [0.32, 0.72]
    assert marks(html, "checkpoint") == marks(html, "dot eval") == [n / 10 for n in range(1, 11)]
    assert not re.search(r"https?:|<link(?! rel=\"icon\")|\bsrc=|@import|url\(", html)


def test_the_wait_of_a_standby_is_no_stage_of_its_start(folder):
    write_run(folder)
    attempt = load_state(folder, "run").attempts[0]
    heartbeat = attempt.heartbeat.replace(ready_at=START + 350, stages=attempt.heartbeat.stages | {"restoring": 110})
    standby = attempt.replace(heartbeat=heartbeat.replace(training_since=START + 460), took_over_at=START + 450)
    assert stages_of(standby) == stages_of(attempt)
    assert stages_of(attempt)["provisioning"] == 285


def test_the_spend_curve_follows_the_machines_and_ends_at_the_bill(folder):
    write_run(folder)
    facts = read_facts(folder, "run")
    curve = spend_over_time(facts, np.array([START, START + 3600, facts.end_at]))
    assert curve == pytest.approx([0, 1.5, facts.status.spent_usd])


def test_a_live_run_whose_supervisor_is_gone_says_so(folder, tmp_path):
    write_run(folder, verdict=None)
    text = words(page(folder, tmp_path))
    for expected in ("run running", "m3 may still be billing", "orch resume run", "brings this page up to date"):
        assert expected in text


def test_a_run_that_has_not_started_says_that_it_has_no_loss(folder, tmp_path):
    spec = RunSpec(recipe=Recipe(name="run", command="true"), created_at=START, orch_version="0")
    codec.write(folder, RunKeys("run").spec, spec)
    assert "No loss has been reported" in words(page(folder, tmp_path))


def test_damaged_metrics_cost_only_their_charts(folder, tmp_path):
    write_run(folder)
    folder.put(next(entry.key for entry in folder.list("run/attempts/") if "/steps/" in entry.key), b"junk")
    text = words(page(folder, tmp_path))
    assert "is damaged" in text
    assert "useful work $6.21" in text


def test_secrets_in_the_recipe_are_hidden(folder, tmp_path):
    env = {"MY_API_KEY": "hunter2", "TOKENIZERS_PARALLELISM": "false"}
    write_run(folder, env=env, notify={"webhook": "https://hooks.example/T0KEN"})
    html = page(folder, tmp_path)
    assert [text in html for text in ("hunter2", "T0KEN", "TOKENIZERS_PARALLELISM: &#39;false")] == [False, False, True]


def test_least_privilege_a_page_shows_no_secret_that_an_older_run_stored(folder, tmp_path):
    url, hook = "https://me:tulip-bed-{}@host.example".format, "https://chat.example/tulip-bed-0"
    settings = {"command": f"fetch {url(1)}", "setup": f"pip install {url(2)}", "env": {"SOURCE": url(3)}}
    write_run(
        folder, verdict="failed", message=url(4), log=f"{hook} tulip-bed-3\n", notify={"webhook": hook}, **settings
    )
    write_run(folder, "other")
    write_report(folder, "run", tmp_path / "both.html", ["other"])
    for html in (page(folder, tmp_path), (tmp_path / "both.html").read_text()):
        assert "tulip-bed" not in html and "host.example" in html


def test_a_sweep_ranks_its_trials(folder, tmp_path):
    write_sweep(folder)
    text = words(page(folder, tmp_path, "search"))
    assert re.findall(r"(trial-\d) learning_rate", text) == ["trial-2", "trial-1", "trial-3", "trial-4"]
    for expected in ("Best held-out loss 1.064 trial-2", "Spent $21.11 of $40.00", "schedule <b>x</b>", "not started"):
        assert expected in text


def test_a_million_steps_make_a_small_page(folder, tmp_path):
    write_run(folder, steps=1_000_000)
    html = page(folder, tmp_path)
    assert len(html) < 250_000
    assert json.loads(re.search("data-readout='(.*?)'", html)[1])[-1][1].startswith("step 1,000,000: loss 1.00")


def test_downsampling_keeps_spikes_and_leaves_out_what_is_not_a_number():
    y = np.ones(100_000)
    y[[10, 20, 54_321]] = np.nan, np.inf, 99
    series = downsample(np.arange(len(y)), y)
    assert (len(series), series.high.max(), series.low.min(), series.x[-1]) == (MAX_POINTS, 99, 1, 99_999)


@pytest.mark.parametrize("values", [[0, 0], [2.5, 2.5], [-3, 4], [1e-9, 1e30], [0.9, 11]], ids=str)
def test_labels_lie_where_their_values_are_drawn(values):
    scale = scale_around(values, repr)
    plot, ticks = Plot(scale, Scale(0, 1, str)), scale.ticks()
    plot.vertical_lines("mark", [float(tick.label.removeprefix("np.float64(").rstrip(")")) for tick in ticks], 1)
    assert 2 <= len(ticks) <= 9
    assert marks(plot.finish("", "").svg, "mark") == pytest.approx([tick.percent / 100 for tick in ticks], abs=1e-3)


def test_only_a_report_is_written_over(folder, tmp_path):
    write_run(folder, steps=100)
    assert page(folder, tmp_path)[:500] == page(folder, tmp_path)[:500]
    (tmp_path / "page.html").write_text("mine")
    with pytest.raises(InputError, match="is not a report"):
        page(folder, tmp_path)
    assert (tmp_path / "page.html").read_text() == "mine"


@pytest.mark.slow
def test_orch_report_writes_the_page_and_suggests_a_name_for_a_typo(folder, tmp_path):
    write_run(folder, steps=100)
    assert orch_json("report", "run", "--store", folder.url, cwd=tmp_path) == {"path": str(tmp_path / "run.html")}
    assert "<h1>run</h1>" in (tmp_path / "run.html").read_text(encoding="utf-8")
    assert "Did you mean run?" in orch("report", "rum", "--store", folder.url, cwd=tmp_path, code=2).stderr


def test_a_thousand_attempts_make_a_small_page(folder, tmp_path):
    write_run(folder)
    state = load_state(folder, "run")
    attempts = [state.attempts[n % 3].replace(id=attempt_id(n + 1, "aaaaaa")) for n in range(1000)]
    codec.write(folder, RunKeys("run").summary, state.replace(attempts=tuple(attempts)))
    html = page(folder, tmp_path)
    assert len(html) < 500_000
    assert "Preemptions 667" in words(html)
    assert "The last 200 attempts" in words(html)


def test_a_scripts_own_metrics_are_charted_with_their_names_as_text(folder, tmp_path):
    write_run(folder, steps=10)
    writer = MetricsWriter(folder, RunKeys("run").attempt(attempt_ids(folder, "run")[-1]))
    for step in range(1, 11):
        writer.add(step, START, {"<b>bleu</b>": step / 10, "eval_<b>bleu</b>": 0.5, "entropy": float("nan")})
    writer._others.flush()
    html = page(folder, tmp_path)
    assert html.count("<h2>&lt;b&gt;bleu&lt;/b&gt;</h2>") == 1 and "<b>bleu" not in html and "entropy" not in html
    assert "step 10: 1" in html


def test_a_script_that_reports_a_reward_keeps_its_loss_chart(folder, tmp_path):
    write_run(folder, steps=10)
    writer = MetricsWriter(folder, RunKeys("run").attempt(attempt_ids(folder, "run")[-1]))
    writer.add(10, START, {"reward": 0.75})
    writer.flush()
    html = page(folder, tmp_path)
    assert html.count("<h2>Reward</h2>") == html.count("<h2>Loss</h2>") == 1


def test_status_shows_both_ends_of_a_long_sample_without_spaces(folder):
    write_run(folder, steps=10, objective="grpo", grpo={"reward": "number"})
    sample = Sample(prompt="始" + "問" * 300, answer="答" * 300 + "終")
    codec.write(folder, f"{RunKeys('run').samples}{1:010d}.json", Samples(step=1, samples=(sample,)))
    shown = "".join(orch("status", "run", "--store", folder.url).stdout.split())
    assert f"始{'問' * 79}..." in shown and f"...{'答' * 79}終" in shown
