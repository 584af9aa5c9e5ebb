"""Tests a machine's shutdown as systemd does it, with SIGTERM, SIGHUP and SIGCONT to every process at once."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store
from tests.data.workspace import ROWS, jsonl
from tests.support import ORCH, wait_until
from tests.trainers.counting_loop import COUNTING_LOOP

TERM_FIRST = (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT)
HUP_FIRST = (signal.SIGHUP, signal.SIGTERM, signal.SIGCONT)
NO_PERIODIC_SAVES = {"every_steps": 10**6}

SAVES_IN_ITS_HANDLER = """
    import os, pathlib, signal, sys, time

    def save(*_):
        folder = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"], "step-7")
        folder.mkdir()  # A second SIGTERM would fail here.
        time.sleep(float(os.environ.get("SAVE_S", 0.8)))
        print("saving")
        (folder / "state").write_text("seven")
        (folder / "DONE").touch()
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    pathlib.Path(os.environ["ORCH_METRICS_FILE"]).write_text('{"step": 7}\\n')
    time.sleep(600)
"""
SAVES_BETWEEN_BATCHES = """
    import os, pathlib, signal, time, torch

    if __name__ == "__main__":
        sigterms = []
        signal.signal(signal.SIGTERM, lambda *_: sigterms.append(True))
        if "RANK" in os.environ:
            torch.distributed.init_process_group("gloo")  # This waits until both ranks have come this far.
        for _ in torch.utils.data.DataLoader(range(10**9), num_workers=1, multiprocessing_context=os.environ["START"]):
            pathlib.Path(os.environ["ORCH_METRICS_FILE"]).write_text('{"step": 7}\\n')
            time.sleep(0.02)
            # After the signal, the script takes more batches than the loader had ready.
            if sigterms and len(sigterms := [*sigterms, True]) > 20:
                break
        folder = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"], "step-7")
        folder.mkdir(exist_ok=True)
        (folder / "state").write_text("seven")
        (folder / "DONE").touch()
"""
LOOP_WITH_A_LOADER = COUNTING_LOOP.replace(
    "    with Loop(", "    batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))\n    with Loop("
).replace("            loop.log(", "            [next(batches) for _ in range(5)]\n            loop.log(")


@pytest.fixture(autouse=True)
def _as_without_nohup():
    """Restores the default action of SIGHUP, which workers would inherit as ignored if the tests ran under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def shut_down(worker, signals, *, children_first=False):
    processes = [psutil.Process(worker.process.pid), *worker.descendants()]
    for process in reversed(processes) if children_first else processes:
        for number in signals:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def assert_saved_its_last_step(harness, worker):
    assert worker.ending() == "notice", harness.log()
    assert worker.heartbeat.notice_at
    assert harness.saved_steps()[-1:] == [worker.heartbeat.step], harness.log()


@pytest.mark.parametrize(
    ("command", "signals"),
    [
        ("python job.py", TERM_FIRST),
        ("python job.py 2>&1 | grep -v Warn | tee log; true", HUP_FIRST),
        ("sh -c 'python job.py | sed s/a/b/ | tee log'", TERM_FIRST),
    ],
)
def test_a_script_gets_one_sigterm_and_its_save_is_committed(harness, command, signals):
    harness.script(SAVES_IN_ITS_HANDLER)
    worker = harness.create(command).start()
    worker.wait_for_step(7)
    shut_down(worker, signals)
    assert_saved_its_last_step(harness, worker)


def test_a_script_that_saves_and_exits_before_the_worker_gets_the_signal_has_not_succeeded(harness):
    harness.script(SAVES_IN_ITS_HANDLER)
    worker = harness.create(env={"SAVE_S": "0"}).start()
    worker.wait_for_step(7)
    for process in worker.descendants():
        if "guard.py" not in " ".join(process.cmdline()):
            process.terminate()
    assert_saved_its_last_step(harness, worker)


def test_a_hang_up_alone_stops_nothing(harness):
    harness.script(SAVES_IN_ITS_HANDLER)
    worker = harness.create().start()
    count = worker.wait_for_step(7).count
    shut_down(worker, [signal.SIGHUP])
    assert worker.wait_for(lambda later: later.count > count + 3, "more heartbeats").outcome is None


def test_a_shutdown_during_a_stop_brings_its_end_forward(harness):
    harness.script(SAVES_IN_ITS_HANDLER.replace("SIGTERM, save)", "SIGTERM, lambda *_: print('told'))"))
    worker = harness.create().start(env={"ORCH_SIGTERM_GRACE_S": "1"})
    worker.wait_for_step(7)
    worker.write_control(stop="move")
    wait_until(lambda: "told" in harness.log(), "the first SIGTERM")
    shut_down(worker, TERM_FIRST)
    assert worker.ending() == "move" and worker.heartbeat.notice_at


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "ranks", "signals"), [("python", 1, HUP_FIRST), ("torchrun", 2, TERM_FIRST)])
def test_a_loop_with_a_data_loader_saves_its_last_step_at_a_shutdown(harness, launcher, ranks, signals):
    harness.script(LOOP_WITH_A_LOADER)
    worker = harness.create(f"{launcher} job.py; true", checkpoint=NO_PERIODIC_SAVES).start(ranks=ranks)
    worker.wait_for_step(3)
    shut_down(worker, signals, children_first=True)
    assert_saved_its_last_step(harness, worker)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sigtimedwait")
@pytest.mark.parametrize(
    ("launcher", "ranks", "start"),
    [
        ("torchrun", 2, "fork"),
        ("PYTHONPATH=. python", 1, "fork"),
        pytest.param("python", 1, "spawn", marks=pytest.mark.long),
    ],
)
def test_a_script_with_a_data_loader_and_without_orch_saves_at_a_shutdown(harness, launcher, ranks, start):
    harness.script(SAVES_BETWEEN_BATCHES)
    worker = harness.create(f"{launcher} job.py", env={"START": start}).start(ranks=ranks)
    worker.wait_for_step(7)
    shut_down(worker, HUP_FIRST)
    assert_saved_its_last_step(harness, worker)


@pytest.mark.slow
def test_a_data_loader_still_ends_quietly_with_its_script(harness):
    harness.script("""
        import torch
        batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))
        next(batches)
    """)
    assert harness.create().start().ending() == "succeeded"
    assert "Traceback" not in harness.log()


@pytest.mark.long
def test_accelerate_waits_for_a_save_of_more_than_its_own_five_seconds(harness):
    harness.script(
        SAVES_IN_ITS_HANDLER.replace("        folder =", "        signal.signal(15, signal.SIG_IGN)\n        folder =")
    )
    worker = harness.create("accelerate launch --cpu job.py", env={"SAVE_S": "7"}).start()
    worker.wait_for_step(7)
    shut_down(worker, TERM_FIRST)
    assert_saved_its_last_step(harness, worker)


def test_a_scripts_own_sitecustomize_still_runs(harness):
    harness.script("print('customized')", "sitecustomize.py")
    assert harness.create("python -c pass", env={"PYTHONPATH": "."}).start().ending() == "succeeded"
    assert "customized" in harness.log()


@pytest.mark.parametrize(("env", "value"), [({}, "1"), ({"TORCH_DISABLE_NATIVE_JIT": "0"}, "0")])
def test_a_command_needs_no_compiler_unless_its_recipe_asks_for_native_kernels(harness, monkeypatch, env, value):
    monkeypatch.delenv("TORCH_DISABLE_NATIVE_JIT", raising=False)
    assert harness.create('echo "jit off: $TORCH_DISABLE_NATIVE_JIT"', env=env).start().ending() == "succeeded"
    assert f"jit off: {value}" in harness.log()


@pytest.mark.long
@pytest.mark.parametrize(("job", "ranks"), [("built-in", 1), ("built-in", 2), ("callback", 1)])
def test_a_launch_takes_a_shutdown_as_a_preemption_and_loses_no_step(tmp_path, tiny_model, job, ranks):
    (tmp_path / "rows.jsonl").write_text(jsonl(ROWS * 9))
    script = (Path(__file__).parents[3] / "examples/trainer/train.py").read_text()
    (tmp_path / "train.py").write_text(script.replace("max_steps=30", "max_steps=200, dataloader_num_workers=1"))
    recipes = {
        "built-in": {
            "model": str(tiny_model),
            "data": {"path": "rows.jsonl", "seq_len": 128},
            "train": {"steps": 800 // ranks**2, "batch_size": 2},  # The run must outlast the first report of its steps.
        },
        "callback": {
            "command": "python train.py",
            "env": {"ACCELERATE_USE_CPU": "1"},
        },
    }
    (tmp_path / "job.yaml").write_text(json.dumps(recipes[job] | {"checkpoint": NO_PERIODIC_SAVES}))
    store = open_store(str(tmp_path / ".store"))
    flags = ["--provider", "local", "--store", store.url, "--ranks", str(ranks), "--json"]
    with subprocess.Popen([*ORCH, "launch", tmp_path / "job.yaml", *flags], stdout=subprocess.PIPE) as launch:
        wait_until(lambda: launch.poll() is not None or len(read_metrics(store, "job")) > 3, "some steps")
        for process in psutil.Process(launch.pid).children(recursive=True):
            for number in TERM_FIRST:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        first, second = json.loads(launch.communicate()[0])["attempts"]
    assert (first["ended"], second["ended"]) == ("preempted", "succeeded")
    assert second["from_step"] == first["to_step"] > 3
