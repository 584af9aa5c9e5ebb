"""Writes the recipes that the tests of both clusters run, and waits for their progress without a supervisor."""

import json

from tests.cloud.recipes import write_command_recipe
from tests.cloud.test_main_job import copy_source, install
from tests.cloud.user import until
from tests.slow_training import slow_steps
from tests.tiny import write_tiny_recipe

ON_CPUS = {"ORCH_ALLOW_CPU": "1", "OMP_NUM_THREADS": "1"}
STEPS = 300
# The script counts a step each second, and saves only when it is told to stop. It ends in its LAST attempt.
COUNTER = """\
import json, os, pathlib, signal, sys, time

saves, stopped = pathlib.Path(os.environ["ORCH_CHECKPOINT_DIR"]), []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
step, attempts = max((json.loads(path.read_text()) for path in saves.glob("checkpoint-*/state")), default=(0, 0))
print(f"begins at {step} with GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}", flush=True)
while attempts + 1 < int(os.environ["LAST"]) and not stopped:
    time.sleep(1)
    step += 1
    with open(os.environ["ORCH_METRICS_FILE"], "a") as metrics:
        print(json.dumps({"step": step}), file=metrics)
if stopped:
    (saves / "tmp").mkdir()
    (saves / "tmp/state").write_text(json.dumps([step, attempts + 1]))
    (saves / "tmp").rename(saves / f"checkpoint-{step}")
    sys.exit(1)
"""


def write_counter_recipe(folder, compute, last=100, **sections):
    """Writes the recipe of a run named `own`, which needs no torch."""
    compute = {"gpus": ["H100:1"], "hours": 0.02} | compute
    settings = {"compute": compute, "limits": {}, "env": ON_CPUS | {"LAST": str(last)}}
    recipe = write_command_recipe(folder, **settings | sections)
    (folder / "project/train.py").write_text(COUNTER)
    return recipe


def write_training_recipe(folder, model, compute):
    """Writes the recipe of a run named `tiny`: LoRA with dropout on two nodes, which saves only when it must."""
    recipe = write_tiny_recipe(folder, model)
    train = {"steps": STEPS, "batch_size": 4, "micro_batch_size": 2, "precision": "fp32", "learning_rate": 1e-3}
    settings = {"train": train, "checkpoint": {"every_steps": 1000}, "env": ON_CPUS}
    settings["compute"] = {"gpus": ["H100:1"], "nodes": 2} | compute
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | settings))
    return recipe


def install_slow_orch(folder, slow_attempts):
    """Returns a Python whose orch takes a second or more for each step of a run's first attempts."""
    source = copy_source(folder / "source")
    slow_steps(source / "trainers/train/__init__.py", dict.fromkeys(range(1, slow_attempts + 1), 1))
    return install(source, folder / "installed")


def heartbeat(cloud, run, attempt):
    """Returns the heartbeat of the attempt with this number, or an empty dict if it has none yet."""
    keys = (key for key in cloud.objects(f"runs/{run}/attempts/") if f"/{attempt:06d}-" in key)
    found = next((key for key in keys if key.endswith("heartbeat.json") and "/nodes/" not in key), None)
    return json.loads(cloud.read(found)) if found else {}


def await_steps(cloud, run, attempt, count=3):
    def has_trained():
        beat = heartbeat(cloud, run, attempt)
        assert "outcome" not in beat, beat
        return beat.get("step", 0) >= beat.get("from_step", STEPS) + count

    until(has_trained, f"steps of attempt {attempt}")


def await_outcome(cloud, run, attempt):
    return until(lambda: heartbeat(cloud, run, attempt).get("outcome"), f"the end of attempt {attempt}")


def assert_gc_removes_only_the_orphan(cloud, user, orphan):
    """Deletes the records of a run that waits with no supervisor, and checks that `gc` then finds its job."""
    assert user.json("gc")["machines"] == []
    machine = user.json("status", orphan)["attempts"][0]["machine"]
    for key in (*cloud.objects(f"runs/{orphan}/"), f"runs/_summaries/{orphan}.json"):
        cloud.delete(key)
    assert user.json("gc")["machines"] == [machine]


def assert_no_step_was_lost(status, endings):
    attempts = status["attempts"]
    assert [attempt["ended"] for attempt in attempts] == endings, attempts
    assert [attempt["from_step"] for attempt in attempts[1:]] == [attempt["to_step"] for attempt in attempts[:-1]]
    assert all(attempt["to_step"] > attempt["from_step"] for attempt in attempts[:-1])


def assert_same_bits(user, folder, *runs):
    for run in runs:
        user.orch("export", run, folder / run)
    assert len({(folder / run / "adapter_model.safetensors").read_bytes() for run in runs}) == 1
