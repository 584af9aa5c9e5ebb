"""Times recovery for recovery.py with LoRA on SmolLM2-135M, on machines that must install and download everything."""

import json
import os
import random
import shlex
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from harness import say
from huggingface_hub import snapshot_download

from orchestrator.providers import packages
from orchestrator.providers.skypilot.bundle import STATE_FOLDER
from orchestrator.runs.records.spec import RunSpec
from tests.cloud import bare
from tests.cloud.cloud import STORE, Cloud
from tests.cloud.computers import CHECKOUT
from tests.cloud.user import until

MODEL, RUN = "HuggingFaceTB/SmolLM2-135M", "smol"
STAGES = ("noticing", "machine_and_install", "imports", "loading", "restoring", "first_step")
_ORCH = (sys.executable, "-m", "orchestrator")
_PAUSES = random.Random(0)


@contextmanager
def bare_cloud(folder):
    """Yields a test cloud whose machines have nothing installed, and whose hub holds the model."""
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    wheels = bare.wheelhouse()
    folder.mkdir()
    with Cloud(folder) as cloud:
        cloud.make_bare(wheels).hub.push(MODEL, {path.name: path.read_bytes() for path in model.iterdir()})
        yield cloud


@contextmanager
def running_command(cloud, laptop, *argv):
    """Starts a command, and yields a function that waits for a condition and exits if the command fails first."""
    with (cloud.folder / "launch.log").open("a") as log:
        process = laptop.start(*argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        yield lambda condition, description: until(
            lambda: condition() or (process.poll() and sys.exit(Path(log.name).read_text())), description
        )


@contextmanager
def orch_job(cloud, provider, **compute):
    """Launches the training with orch, and yields the wait function of `running_command`."""
    laptop, numbers = cloud.laptop(providers=[provider]), random.Random(0)
    sums = (numbers.sample(range(1000), 2) for _ in range(20_000))
    rows = (json.dumps({"text": f"The sum of {a} and {b} is {a + b}."}) for a, b in sums)
    (laptop.home / "sums.jsonl").write_text("\n".join(rows))
    recipe = {
        "name": RUN,
        "model": MODEL,
        "method": "lora",
        "data": {"path": "sums.jsonl", "seq_len": 64, "eval_fraction": 0},
        "train": {"steps": 100_000, "batch_size": 1, "precision": "fp32"},
        "checkpoint": {"every_steps": 10},
        "compute": {"providers": [provider], "gpus": ["L40S:1"], **compute},
        "limits": {"budget_usd": 50},
    }
    (laptop.home / "job.yaml").write_text(json.dumps(recipe))
    with running_command(cloud, laptop, *_ORCH, "launch", "job.yaml", "--yes") as wait:
        yield wait


@contextmanager
def skypilot_job(cloud):
    """Launches a SkyPilot managed job that goes on from orch's checkpoint, with the same packages installed by uv."""
    code = cloud.bare.files["code.tar"] = cloud.folder / "code.tar"
    with tarfile.open(code, "w") as tar:
        for name in ("orchestrator", "trainers", "benchmarks/recovery_job.py"):
            tar.add(CHECKOUT / name, Path(name).name, filter=lambda file: None if "__pycache__" in file.name else file)
        tar.add((packages.MACHINE_FILES / "constraints.txt").resolve(), "constraints.txt")
    spec = RunSpec.model_validate_json(cloud.read(f"runs/{RUN}/run.json"))
    requirements = shlex.join(packages.for_worker(spec, spec.candidates[0].execution))
    task = {
        "resources": {"infra": "runpod", "accelerators": "L40S:1"},
        "envs": cloud.bucket_settings,
        "setup": f"curl -s {bare.URL}/code.tar | tar x && uv=~/.local/bin/uv && $uv venv --python 3.11 ~/env && "
        f"$uv pip install --python ~/env/bin/python --constraint constraints.txt {requirements}",
        # The trainer gets its own shell, since SkyPilot's shell would take `freeze_trainer` for a failure.
        "run": f"sh -c '~/env/bin/python recovery_job.py {STORE} {RUN} ~/job/scratch/only; exit $?'",
    }
    cloud.runpod.graphql_retired = False  # SkyPilot on its own has no other way to reach RunPod.
    laptop = cloud.laptop(providers=["runpod"])
    (laptop.home / "job.yaml").write_text(json.dumps(task))
    with running_command(cloud, laptop, "sky", "jobs", "launch", "job.yaml", "--yes", "--detach-run") as wait:
        yield wait


def trainer_reports(cloud, machine):
    """Returns the reports that the machine's trainer has written, under either tool."""
    reports = []
    for path in cloud.disk_of(machine).glob("home/*/scratch/*/link/reports.jsonl"):
        for line in path.read_text().splitlines():
            with suppress(ValueError):
                reports.append(json.loads(line))
    return reports


def steps_done(cloud, machine):
    """Returns the first report of each step that the machine has trained."""
    return [report for report in trainer_reports(cloud, machine) if "step" in report and not report.get("late")]


def machine_that_saved(cloud, wait):
    def has_saved(machine):
        return any(report.get("status", {}).get("save_s") for report in trainer_reports(cloud, machine))

    return wait(lambda: next(filter(has_saved, cloud.created()[-1:]), None), "a checkpoint")


def freeze_trainer(cloud, wait):
    """Suspends the newest trainer once it has saved, so that it takes no core from a start that is being timed."""
    machine = machine_that_saved(cloud, wait)
    # On orch's machine SkyPilot starts Ray only once the job trains, and that must not slow the other tool's start.
    if (state := cloud.disk_of(machine) / "home" / STATE_FOLDER).exists():
        wait((state / "launched").exists, "SkyPilot to finish its launch")
    (pid,) = (report["pid"] for report in trainer_reports(cloud, machine) if "pid" in report)
    subprocess.run(machine.host.command(["kill", "-STOP", pid]), check=True)


def pause_randomly():
    """Sleeps until the last launch has settled, and up to a random point in either tool's polling cycle."""
    time.sleep(_PAUSES.uniform(15, 30))


def time_a_kill(cloud, wait):
    """Preempts the newest machine, and returns the seconds of each stage of the recovery as seen from outside."""
    old, seen_at = cloud.created()[-1], {}
    cloud.preempt(old)
    killed_at = time.time()
    new = wait(lambda: cloud.created()[-1] is not old and cloud.created()[-1], "the next machine")

    def has_stepped():
        for report in trainer_reports(cloud, new):
            seen_at.setdefault("process" if "pid" in report else report.get("status", {}).get("phase"), time.time())
        return steps_done(cloud, new)

    first = wait(has_stepped, "its first step")[0]
    if first["step"] == 1:
        sys.exit("The new machine did not resume from a checkpoint.")
    marks = [seen_at[name] for name in ("process", "downloading", "restoring", "training")]
    times = [killed_at, new.created_at, *marks, first["at"]]
    return dict(zip(STAGES, (later - earlier for earlier, later in pairwise(times)), strict=True))


def time_kills(folder, rounds):
    """Times the tools' recoveries in turns, each on its own cloud. The managed job begins from a copy of orch's run."""
    stages_by_tool = defaultdict(list)
    with ExitStack() as stack:
        orch_cloud, peer_cloud = (stack.enter_context(bare_cloud(folder / name)) for name in ("bare-orch", "bare-peer"))
        say("Starting orch.")
        tools = {"orch": (orch_cloud, stack.enter_context(orch_job(orch_cloud, "runpod")))}
        freeze_trainer(*tools["orch"])
        for key in orch_cloud.objects():
            if "/leases/" not in key:
                peer_cloud.write(key, orch_cloud.read(key))
        say("Starting managed_jobs.")
        tools["managed_jobs"] = peer_cloud, stack.enter_context(skypilot_job(peer_cloud))
        freeze_trainer(*tools["managed_jobs"])
        for tool in [*tools] * rounds:
            pause_randomly()
            stages_by_tool[tool].append(stages := time_a_kill(*tools[tool]))
            parts = ", ".join(f"{name} {seconds:.0f}" for name, seconds in stages.items())
            say(f"{tool}, bare: {sum(stages.values()):.0f} s ({parts}) at load {os.getloadavg()[0]:.1f}")
            freeze_trainer(*tools[tool])
    return stages_by_tool


def time_notices(cloud, rounds):
    """Returns, for each of AWS's two-minute notices, the steps done twice and the gap between the machines' steps."""
    with orch_job(cloud, "aws", market="spot") as wait:
        return [_time_a_notice(cloud, wait) for _ in range(rounds)]


def _time_a_notice(cloud, wait):
    old = machine_that_saved(cloud, wait)
    pause_randomly()
    cloud.aws.give_notice(old)
    first = wait(lambda: cloud.created()[-1] is not old and steps_done(cloud, cloud.created()[-1]), "the next step")[0]
    last = steps_done(cloud, old)[-1]
    timing = {"steps_lost": last["step"] + 1 - first["step"], "gap_s": first["at"] - last["at"]}
    say(f"orch, notice: {timing['gap_s']:.1f} s, {timing['steps_lost']} steps lost, at load {os.getloadavg()[0]:.1f}")
    return timing
