"""Real supervisors and workers, as processes that get killed."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from tests.cli.script_run import ScriptRun
from tests.support import orch, orch_json, wait_until

pytestmark = pytest.mark.slow


def worker_of(state):
    """Returns the worker process of a local run's latest machine."""
    return psutil.Process(int((Path(state.machines[-1].handle["folder"]) / "pid").read_text().split()[0]))


def ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def endings(status):
    """Returns each attempt's first step and how it ended."""
    return [(attempt["from_step"], attempt["ended"]) for attempt in status["attempts"]]


def test_a_killed_worker_is_replaced_and_the_run_can_be_read_and_deleted(tmp_path, s3_url):
    run = ScriptRun(tmp_path, s3_url)
    try:
        launching = run.start(*run.launch, "--json")
        worker = worker_of(run.wait_at_gate())
        wait_until(lambda: "starting at 0" in orch("logs", "job").stdout, "the log to reach the store")
        worker.kill()
        wait_until(lambda: len(run.status()["attempts"]) == 2, "the second attempt")
    finally:
        run.gate.touch()
    status = json.loads(launching.communicate()[0])
    assert (launching.returncode, status["state"], status["spent_usd"]) == (0, "succeeded", 0)
    assert endings(status) == [(0, "preempted"), (2, "succeeded")]

    log = orch("logs", "job").stdout  # This computer remembers the store.
    assert log.index("starting at 0") < log.index("was preempted") < log.index("starting at 2") < log.index("Finished")
    assert "[bold]" in log and "\x1b" not in log
    assert orch_json("status", "--store", s3_url)["runs"] == [run.status()]
    assert orch_json("cost", "job")["total_usd"] == 0
    assert "already exists" in orch(*run.launch, code=2).stderr
    assert "--yes" in orch("delete", "job", code=2).stderr
    orch("delete", "job", "--yes")
    assert "no run named job" in orch("status", "job", code=2).stderr


def test_ctrl_c_leaves_the_worker_and_resume_adopts_it_while_a_second_supervisor_yields(run):
    launching = run.start(*run.launch)
    worker = worker_of(run.wait_at_gate())
    assert "another supervisor" in orch("resume", "job", code=1).stderr
    launching.send_signal(signal.SIGINT)
    stderr = launching.communicate()[1]
    assert launching.returncode == 130
    assert "Still running: orch-" in stderr and "orch resume job" in stderr and "orch cancel job" in stderr
    assert "supervisor is dead" in orch("status", "job").stdout
    assert "training with no supervisor" in orch("gc", "--store", run.store).stderr
    assert "orch cancel job" in orch("delete", "job", "--yes", code=2).stderr
    assert not ended(worker)

    resuming = run.start("resume", "job", "--json")
    wait_until(lambda: run.status()["supervisor"] == "alive", "the new supervisor")
    run.gate.touch()
    assert endings(json.loads(resuming.communicate()[0])) == [(0, "succeeded")]


@pytest.mark.parametrize("supervisor_dies", [False, True])
def test_cancel_leaves_nothing_running_and_resume_goes_on(run, supervisor_dies):
    launching = run.start(*run.launch)
    state = run.wait_at_gate()
    worker = worker_of(state)
    process_tree = [worker, *worker.children(recursive=True)]
    if supervisor_dies:
        launching.kill()
    status = orch_json("cancel", "job")
    assert (status["state"], status["may_still_be_billing"]) == ("cancelled", [])
    assert all(map(ended, process_tree)) and not Path(state.machines[0].handle["folder"]).exists()
    assert launching.wait() == (-signal.SIGKILL if supervisor_dies else 1)
    run.gate.touch()
    assert endings(orch_json("resume", "job")) == [(0, "cancelled"), (2, "succeeded")]


def test_gc_removes_what_a_dead_supervisor_and_worker_left(run):
    launching = run.start(*run.launch)
    state = run.wait_at_gate()
    launching.kill()
    worker_of(state).kill()
    folder = Path(state.machines[0].handle["folder"])
    foreign = folder.with_name("orch-000000-000000")
    foreign.mkdir()
    assert orch_json("gc", "--store", run.store, "--dry-run")["machines"] == [folder.name]
    assert folder.exists()
    orch("gc", "--store", run.store)
    assert not folder.exists() and foreign.exists()
    assert orch_json("checkpoints", "job", "--verify")["checkpoints"][-1]["step"] == 2


def test_a_detached_run_goes_on_by_itself_and_tells_the_webhook(run):
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        env = {"HOOK": f"http://127.0.0.1:{server.server_port}/s3cret"}
        status = orch_json(*run.launch, "--detach", "--set", "notify.webhook=HOOK", env=env)
        assert status["supervisor"] == "alive"
        following = run.start("logs", "job", "-f")
        run.gate.touch()
        assert "Finished" in following.communicate()[0]
        wait_until(lambda: received, "the webhook")
    assert (received[0]["run"], received[0]["state"]) == ("job", "succeeded")
    assert not any(b"s3cret" in path.read_bytes() for path in Path(run.store).rglob("*") if path.is_file())


def test_the_users_error_is_shown_once_and_resume_takes_the_fix(run):
    run.gate.touch()
    status = orch_json(*run.launch, "--set", "env.FAIL=1", code=1)
    assert (status["state"], endings(status)) == ("failed", [(0, "failed")])
    assert "ValueError: the user's own mistake" in status["message"]
    assert orch_json("resume", "job", "--set", "env.FAIL=null")["state"] == "succeeded"
