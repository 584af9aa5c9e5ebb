"""Tests a store that several people share: who did what, the question before a cancel, and the total bill."""

import os
import pty
import subprocess
from datetime import UTC, datetime

import pytest

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.billing.spending import Period, period_of, spending
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.state import Event
from orchestrator.storage.open import open_store
from tests.cli.script_run import ScriptRun
from tests.policy.cases import attempt, candidate, heartbeat, spec
from tests.support import ORCH, orch, orch_json, wait_until

FIRST, SECOND = {"ORCH_USER": "first"}, {"ORCH_USER": "second"}
MIDNIGHT = datetime(2025, 3, 1, tzinfo=UTC).timestamp()


def in_a_terminal(*args, answer, env):
    """Runs `orch` with a terminal as its stdin, at which `answer` has been typed."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    return subprocess.run(
        [*ORCH, *args], env=os.environ | env, stdin=terminal, capture_output=True, text=True, timeout=300
    )


def test_a_run_records_who_acted_and_only_a_terminal_asks_before_changing_someone_elses_run(tmp_path):
    run = ScriptRun(tmp_path, tmp_path / "store")
    job = "job", "--store", run.store
    try:
        orch(*run.launch, "--set", "command=sleep 600", "--detach", env=FIRST)
        wait_until(lambda: run.status()["state"] == "running", "the start")
        refused = in_a_terminal("cancel", *job, answer=b"\n", env=SECOND)
        assert refused.returncode == 1 and "job was launched by first. Cancel it?" in refused.stderr
        assert run.status()["state"] == "running"
        assert in_a_terminal("cancel", *job, answer=b"y\n", env=SECOND).returncode == 0
        orch("resume", *job, "--detach", env=SECOND)
        assert "Cancel it?" not in in_a_terminal("cancel", *job, answer=b"\n", env=FIRST).stderr
        orch("resume", *job, "--detach", env=FIRST)
        status = orch_json("cancel", *job, env=SECOND)  # With no terminal, nothing is asked.
    finally:
        run.close()
    assert (status["state"], status["launched_by"]) == ("cancelled", "first")
    assert [f"{act['what']} {act['by']}" for act in status["history"]] == [
        *("launched first", "cancelled second", "resumed second"),
        *("cancelled first", "resumed first", "cancelled second"),
    ]
    assert "by first" in orch("status", "--store", run.store, env=SECOND).stdout
    assert "job was launched by first. Delete" in in_a_terminal("delete", *job, answer=b"n\n", env=SECOND).stderr
    orch("delete", *job, "--yes", env=SECOND)


def record_run(store, name, by, provider, usd_per_hour, began_at, hours=None):
    """Stores a run of one machine that trained two million tokens. Without `hours`, the machine is still billing."""
    run_spec = spec().replace(recipe=Recipe(name=name), created_at=began_at, launched_by=by)
    last_heartbeat = heartbeat(step=1000, tokens=2_000_000, training_since=began_at, at=began_at + 3600)
    event = attempt(
        1, candidate(provider, price=usd_per_hour), "succeeded" if hours else None, heartbeat=last_heartbeat
    )
    until = began_at + hours * 3600 if hours else None
    machine = event.machine.replace(requested_at=began_at, billed_from=began_at, billed_until=until, gone_at=until)
    write_spec(store, run_spec)
    with Lease(store, name) as lease:
        journal = Journal(lease)
        journal.record(event.replace(machine=machine))
        if hours:
            journal.record(Event(state="succeeded", verdict="succeeded"))


@pytest.fixture
def team_store(tmp_path):
    """Returns a store with three finished runs, of two named people and one unknown."""
    store = open_store(str(tmp_path / "store"))
    record_run(store, "overnight", "first", "aws", 2.0, MIDNIGHT - 3600, hours=4)
    record_run(store, "short", "second", "aws", 1.0, MIDNIGHT + 86_400, hours=1)
    record_run(store, "old", None, "verda", 3.0, MIDNIGHT - 10 * 86_400, hours=1)
    return store


def totals(rows, key):
    return {row[key]: round(row["total_usd"], 6) for row in rows}


def test_the_store_is_totalled_by_run_person_and_provider(team_store):
    bill = orch_json("cost", "--store", team_store.url)
    assert bill["total_usd"] == pytest.approx(12) and not bill["billing_now"]
    assert list(totals(bill["runs"], "run").items()) == [("overnight", 8), ("old", 3), ("short", 1)]
    assert totals(bill["people"], "person") == {"first": 8, "unknown": 3, "second": 1}
    assert totals(bill["providers"], "provider") == {"aws": 9, "verda": 3}
    assert bill["runs"][0]["usd_per_million_tokens"] == pytest.approx(4)
    assert orch_json("cost", "overnight", "--store", team_store.url)["total_usd"] == pytest.approx(8)
    stdout = orch("cost", "--store", team_store.url).stdout
    assert "$12.00 for 3 runs" in stdout and "No machine is billing now." in stdout


def test_a_period_is_billed_its_share_of_a_machines_time_and_includes_its_last_day(team_store):
    def usd(*flags):
        return orch_json("cost", "--store", team_store.url, *flags)["total_usd"]

    assert usd("--until", "2025-02-28") == pytest.approx(3 + 2)
    assert usd("--since", "2025-03-01", "--until", "2025-03-01") == pytest.approx(6)
    assert usd("--since", "2025-03-01T02:30Z") == pytest.approx(1 + 1)
    assert period_of("1d12h", None, MIDNIGHT) == Period(MIDNIGHT - 36 * 3600)
    for flags in (["--since", "3/1/25"], ["--since", "1d", "--until", "2d"], ["short", "--since", "1d"]):
        assert "--since" in orch("cost", "--store", team_store.url, *flags, code=2).stderr


def test_what_is_billing_now_is_shown(team_store):
    record_run(team_store, "live", "second", "verda", 5.0, team_store.now() - 7200)
    bill = orch_json("cost", "--store", team_store.url, "--since", "1h")
    assert (bill["total_usd"], bill["usd_per_hour_now"]) == (pytest.approx(5, rel=0.05), 5)
    assert "No supervisor is watching it" in orch("cost", "--store", team_store.url).stdout


def test_a_deleted_run_keeps_its_share_and_one_that_cannot_be_read_is_named(team_store):
    orch("delete", "overnight", "--store", team_store.url, "--yes")
    record_run(team_store, "overnight", "second", "aws", 1.0, MIDNIGHT, hours=2)
    team_store.put(RunKeys("old").spec, f'{{"format": {codec.FORMAT + 1}}}'.encode())
    team_store.put("_receipts/.DS_Store", b"\0")
    bill = spending(team_store, Period())
    assert [(row["run"], row["state"], round(row["total_usd"], 6)) for row in bill["runs"]] == [
        ("overnight", "deleted", 8),
        ("overnight", "succeeded", 2),
        ("short", "succeeded", 1),
    ]
    assert len(bill["warnings"]) == 1 and "leaves out old" in bill["warnings"][0]
