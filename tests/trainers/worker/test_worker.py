"""Tests the worker as a process, with small commands that need no torch."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.streams.metrics import read_metrics
from tests.storage.proxy import refusal
from tests.support import wait_until
from tests.trainers.worker.harness import FOREVER, RUN, all_gone

SAVES_ON_SIGTERM = """
    import os, pathlib, signal, sys, time

    def save(*_):
        folder = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"], "step-7")
        folder.mkdir()
        (folder / "state").write_text("seven")
        (folder / "DONE").touch()
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    pathlib.Path(os.environ["ORCH_METRICS_FILE"]).write_text('{"step": 7}\\n')
    time.sleep(600)
"""


def test_the_worker_imports_no_heavy_library():
    code = "import sys, orch, trainers.worker.__main__; print(*{'torch', 'boto3', 'wandb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_command_runs_in_its_workdir_and_its_output_is_delivered(harness):
    harness.script('#!/bin/sh\necho "$GREETING $(cat made) $ORCH_RUN" > "$ORCH_OUTPUT_DIR/a b.txt"\n', "run.sh")
    report = """echo '{"step": 3, "total_steps": 3, "loss": 1.5, "tokens_per_second": 900}' >> $ORCH_METRICS_FILE"""
    command = f"./run.sh\npython -c 'import sys; print(sys.prefix)'\n{report}"
    harness.create(command, setup="echo set-up > made", env={"GREETING": "$(hello) 'you'"})
    worker = harness.start(env={"PATH": "/usr/bin:/bin"})

    assert worker.ending() == "succeeded"
    assert worker.output("a b.txt") == b"$(hello) 'you' set-up job\n"
    assert f"\n{sys.prefix}\n" in harness.log()
    heartbeat = worker.heartbeat
    assert (heartbeat.step, heartbeat.total_steps, heartbeat.loss, heartbeat.tokens_per_second) == (3, 3, 1.5, 900)
    assert read_metrics(harness.store, RUN).loss.tolist() == [1.5]
    assert "a preemption will lose everything" in heartbeat.warnings[0]


@pytest.mark.slow
def test_requirements_reach_the_command_and_not_the_workers_own_environment(harness):
    with zipfile.ZipFile(harness.workdir / "own_thing-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("own_thing.py", "VALUE = 42")
        wheel.writestr("own_thing-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: own_thing\nVersion: 1.0\n")
        wheel.writestr("own_thing-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("own_thing-1.0.dist-info/RECORD", "")
    harness.script("--no-index\n./own_thing-1.0-py3-none-any.whl\npsutil\n", "needs.txt")
    harness.script("import own_thing, orch, psutil\n\ndef test_it():\n    assert own_thing.VALUE == 42\n", "test_it.py")
    harness.create("pytest -p no:cacheprovider", requirements="needs.txt", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})

    assert harness.start().ending() == "succeeded", harness.log()
    assert subprocess.run([sys.executable, "-c", "import own_thing"], capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"command": "python -c 'def f(): 1 / 0\nf()'"}, "error", "in f\nZeroDivisionError"),
        ({"command": "no-such-program\necho fine"}, "error", "status 127"),
        ({"command": "true", "setup": "echo no such package; exit 3"}, "error", "setup failed"),
        ({"command": "python -c 'import os; os.kill(os.getpid(), 9)'; echo fine"}, "killed", "SIGKILL"),
        ({"command": "true", "env": {"ORCH_SIGTERM_GRACE_S": "2min"}}, "error", "must be a plain number"),
        ({"command": "python -c 'bytearray(2**60)'"}, "out_of_memory", "MemoryError"),
    ],
)
def test_failures_are_classified_by_their_kind(harness, settings, kind, words):
    outcome = harness.create(**settings).start().outcome()
    assert outcome.kind == kind
    assert words in outcome.message


def test_the_fire_drill_kills_even_a_script_that_ends_before_the_first_poll(harness):
    harness.create("cd $ORCH_CHECKPOINT_DIR; [ -e step-9 ] || { mkdir tmp; touch tmp/state; mv tmp step-9; }")
    killed = harness.start(kill_after=[7])
    assert killed.process.wait(timeout=180) == -signal.SIGKILL
    assert (killed.heartbeat.step, killed.heartbeat.outcome, harness.saved_steps()) == (9, None, [9])
    assert harness.start(kill_after=[7]).ending() == "succeeded"


def test_the_checkpoint_folder_has_one_path_for_all_attempts_and_holds_only_what_was_committed(harness):
    harness.create(
        f'echo "in $ORCH_CHECKPOINT_DIR:" $(ls -A $ORCH_CHECKPOINT_DIR); touch $ORCH_CHECKPOINT_DIR/tmp; {FOREVER}'
    )
    harness.start(kill_after=[1]).process.wait(timeout=180)
    (second := harness.start()).wait_for_step(1)
    second.write_control(stop="cancel")
    assert second.ending() == "cancel"
    first_line, second_line = (line for line in harness.log().splitlines() if line.startswith("in "))
    assert first_line == second_line and first_line.endswith(":")
    assert not os.path.exists(first_line[3:-1])


def test_no_secret_reaches_the_store(harness):
    harness.script("""
        import os, sys, time
        print(dict(os.environ))
        sys.stdout.write(os.environ["MINE"][:5]); time.sleep(0.3); print(os.environ["MINE"][5:])
        raise ValueError(os.environ["MINE"] + os.environ["AWS_SECRET_ACCESS_KEY"])
    """)
    secrets = {"MINE": "open-sesame-1", "AWS_SECRET_ACCESS_KEY": "wJalr/abc+defgh"}
    worker = harness.create(secrets=["MINE"]).start(env=secrets)

    assert "ValueError: [redacted][redacted]" in worker.outcome().message
    assert "\n[redacted]\n" in harness.log()
    assert not any(value in harness.log() + worker.heartbeat.model_dump_json() for value in secrets.values())


@pytest.mark.parametrize("group", [False, True])
def test_nothing_outlives_a_worker_that_is_sigkilled(harness, group):
    daemon = "import subprocess; subprocess.Popen(['sleep', '601'], start_new_session=True, env={})"
    worker = harness.create(f'python -c "{daemon}"\n{FOREVER}').start()
    worker.wait_for_step(1)
    processes = worker.descendants()
    assert sys.platform != "linux" or ["sleep", "601"] in [process.cmdline() for process in processes]

    os.kill(-worker.process.pid if group else worker.process.pid, signal.SIGKILL)
    assert all_gone(processes)


@pytest.mark.parametrize("reason", ["cancel", "move"])
def test_a_stop_request_lets_the_script_save_first(harness, reason):
    harness.script(SAVES_ON_SIGTERM)
    worker = harness.create("python job.py\ntouch $ORCH_OUTPUT_DIR/went-on").start()
    worker.wait_for_step(7)
    worker.write_control(stop=reason)

    assert worker.ending() == reason
    assert (harness.saved_steps(), worker.heartbeat.notice_at) == ([7], None)
    assert not (worker.scratch / "output" / "went-on").exists()


def test_a_stop_request_ends_set_up_at_once(harness):
    worker = harness.create("true", setup="echo installing; sleep 600").start()
    wait_until(lambda: "installing" in harness.log(), "set-up")
    worker.write_control(stop="cancel")
    assert worker.ending() == "cancel"


@pytest.mark.parametrize("whole_tree", [False, True])
def test_sigterm_is_a_notice(harness, whole_tree):
    harness.script(
        SAVES_ON_SIGTERM.replace("        folder =", "        signal.signal(15, signal.SIG_IGN)\n        folder =")
    )
    worker = harness.create("python job.py; true").start(env={"ORCH_SIGTERM_GRACE_S": "200"})
    worker.wait_for_step(7)
    sent_at = time.time()
    worker.signal_tree(signal.SIGTERM) if whole_tree else worker.process.terminate()

    assert worker.ending() == "notice"
    assert harness.saved_steps() == [7]
    assert sent_at + 200 <= worker.heartbeat.notice_at <= time.time() + 200


def test_transfers_bring_the_end_of_the_allowance_forward(harness, tmp_path):
    """At these prices the 1 MB that the script saves costs as much as 1,000 s of the machine."""
    harness.script("""
        import os, pathlib, time
        folder = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"])
        (folder / "tmp").mkdir()
        (folder / "tmp" / "weights").write_bytes(os.urandom(1_000_000))
        (folder / "tmp").rename(folder / "step-1")
        time.sleep(600)
    """)
    candidate = Candidate(offer=Offer(provider="local", usd_per_hour=3.6), upload_usd_per_gb=1000)
    watchdog, expires_at = tmp_path / "watchdog", time.time() + 5000
    worker = harness.create().start(
        candidate=candidate, expires_at=expires_at, env={"ORCH_WATCHDOG_FILE": str(watchdog)}
    )
    wait_until(
        lambda: watchdog.exists() and 1000 <= expires_at - int(watchdog.read_text()) < 1010, "the watchdog's time"
    )
    assert watchdog.with_suffix(".alive").exists()
    assert worker.process.poll() is None

    worker.write_control(expires_at=expires_at - 3200)  # 800 s are left, and one more save would cost 1,000.
    assert worker.ending() == "budget"


def test_a_spent_allowance_starts_nothing(harness):
    assert harness.create("echo started").start(expires_at=time.time() - 1).ending() == "budget"
    assert "started" not in harness.log()


def test_a_paused_machine_that_wakes_up_yields_to_its_successor(harness):
    harness.script(SAVES_ON_SIGTERM)
    worker = harness.create().start()
    worker.wait_for_step(7)
    processes = worker.descendants()
    worker.signal_tree(signal.SIGSTOP)
    harness.attempt()
    worker.signal_tree(signal.SIGCONT)

    assert worker.ending() == "superseded"
    assert harness.saved_steps() == []
    assert all_gone(processes)


def test_a_refused_launch_of_the_same_number_is_no_successor(harness):
    rival = AttemptKeys(RUN, "000001-ffffff")
    harness.store.put(rival.spec, b"{}")
    worker = harness.create(FOREVER).start()
    worker.wait_for(lambda heartbeat: heartbeat.step == 1 and heartbeat.count > 4, "a few heartbeats")
    codec.write(harness.store, rival.heartbeat, Heartbeat(count=1, at=0, started_at=0))
    assert worker.ending() == "superseded"


@pytest.mark.slow
def test_a_job_that_spins_between_steps_is_hung(harness):
    spin = """echo '{"step": 1}' >> $ORCH_METRICS_FILE; while true; do echo waiting; sleep 0.2; done"""
    outcome = harness.create(spin, limits={"stall_minutes": 0.1}).start().outcome()
    assert outcome.kind == "hung"
    assert "at step 1" in outcome.message


@pytest.mark.slow
def test_a_script_that_reports_no_steps_may_run_while_it_is_busy(harness):
    busy = "for n in $(seq 45); do echo $n; sleep 0.2; done; echo idle now; sleep 600"
    assert harness.create(busy, limits={"stall_minutes": 0.1}).start().ending() == "hung"
    assert "idle now" in harness.log()


@pytest.mark.slow
def test_an_outage_of_the_store_loses_nothing_and_stops_nothing(harness, store_proxy, tmp_path):
    harness.script(f"""
        import itertools, json, os, time
        for step in itertools.count(1):
            print("step", step)
            with open(os.environ["ORCH_METRICS_FILE"], "a") as file:
                print(json.dumps({{"step": step}}), file=file)
            if os.path.exists({str(tmp_path / "finish")!r}):
                break
            time.sleep(0.05)
    """)
    worker = harness.create().start()
    worker.wait_for_step(3)
    store_proxy.rule = lambda request: refusal(503, "SlowDown")
    time.sleep(6)
    (tmp_path / "finish").touch()
    # The idle process that `orch ssh` enters by lasts as long as the worker.
    wait_until(lambda: len(worker.descendants()) == 1, "the job to finish during the outage")
    store_proxy.rule = store_proxy.forward

    assert worker.ending() == "succeeded"
    steps = [json.loads(line)["step"] for line in (worker.scratch / "metrics.jsonl").read_text().splitlines()]
    assert read_metrics(harness.store, RUN).step.tolist() == steps
    assert [line for line in harness.log().splitlines() if line.startswith("step")] == [
        f"step {step}" for step in steps
    ]
