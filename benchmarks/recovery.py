"""Times how long a job takes to go on after its machine is lost, under orch and under SkyPilot's managed jobs.

  vanished, exited   a shell command on RunPod machines that have everything, until it runs again
  bare               real training on RunPod machines that have nothing, until its next step, by stage
  notice             the same training at AWS, which gives two minutes' notice; orch only, against its own `bare`

Both tools have their default settings. It needs what tests/cloud needs, root included.
A round takes about 20 minutes.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from harness import Figure, argument_parser, report, say

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import recovery_training as training

from tests.cloud.cloud import Cloud
from tests.cloud.computers import missing_tools
from tests.cloud.user import until

TARGETS = {"vanished": 0.4, "exited": 0.3, "bare": 0.5, "notice": 0.25}
TOOLS = ("orch", "managed_jobs")
RUNNING_FILE = "/tmp/running"
COMMAND = f"touch {RUNNING_FILE}; while true; do date; sleep 10; done"


def start_orch(laptop, log):
    (laptop.home / "project").mkdir()
    (laptop.home / "project/notes.txt").write_text("A workdir, as a real job would have.\n")
    compute = {"providers": ["runpod"], "gpus": ["L40S:1"], "hours": 2}
    recipe = {"command": COMMAND, "workdir": "project", "compute": compute, "limits": {"budget_usd": 20}}
    (laptop.home / "job.yaml").write_text(json.dumps(recipe))
    return laptop.start(sys.executable, "-m", "orchestrator", "launch", "job.yaml", "--yes", **log)


def start_managed_job(laptop, log):
    task = {"run": COMMAND, "resources": {"infra": "runpod", "accelerators": "L40S:1"}}
    (laptop.home / "job.yaml").write_text(json.dumps(task))
    return laptop.start("sky", "jobs", "launch", "job.yaml", "--yes", "--detach-run", **log)


def wait_until_running(cloud, process):
    def running():
        if process.poll():
            sys.exit((cloud.folder / "launch.log").read_text())
        machines = (machine for machine in cloud.listed() if machine.state == "running")
        return next((machine for machine in machines if machine.host.path(RUNNING_FILE).exists()), None)

    return until(running, "the job to run")


def measure(folder, faults):
    """Causes each fault under both tools, and returns the seconds until the command ran again, by tool and fault."""
    seconds = defaultdict(list)
    with ExitStack() as stack:
        tools = {}
        for tool, start in {"managed_jobs": start_managed_job, "orch": start_orch}.items():
            say(f"Starting {tool}.")
            (folder / tool).mkdir()
            cloud = stack.enter_context(Cloud(folder / tool))
            cloud.runpod.graphql_retired = tool == "orch"  # SkyPilot on its own has no other way to reach RunPod.
            log = stack.enter_context((cloud.folder / "launch.log").open("w"))
            tools[tool] = cloud, start(cloud.laptop(), {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log})
        for cloud, process in tools.values():
            wait_until_running(cloud, process)
        for fault in faults:
            for tool, (cloud, process) in tools.items():
                training.pause_randomly()
                machine, killed_at = wait_until_running(cloud, process), time.monotonic()
                cloud.preempt(machine, vanish=fault == "vanished")
                wait_until_running(cloud, process)
                seconds[tool, fault].append(time.monotonic() - killed_at)
                say(f"{tool}, {fault}: {seconds[tool, fault][-1]:.0f} s at load {os.getloadavg()[0]:.1f}")
    return seconds


def command_figures(folder, faults, rounds, samples):
    """Returns the figures for a shell command on machines that have everything installed."""
    seconds, figures = measure(folder, faults * rounds), []
    samples |= {f"{fault}_{tool}": times_s for (tool, fault), times_s in seconds.items()}
    for fault in faults:
        figures += comparison_figures(fault, *(seconds[tool, fault] for tool in TOOLS))
    return figures


def comparison_figures(fault, orch_times_s, peer_times_s):
    orch_s, peer_s = statistics.median(orch_times_s), statistics.median(peer_times_s)
    ratio = Figure(f"{fault}_ratio", orch_s / peer_s, TARGETS[fault])
    return [Figure(f"{fault}_orch_s", orch_s), Figure(f"{fault}_managed_jobs_s", peer_s), ratio]


def bare_figures(folder, rounds, samples):
    """Returns the figures for real training on machines that have nothing installed."""
    figures = []
    for tool, kills in training.time_kills(folder, rounds).items():
        samples[f"bare_{tool}"] = [sum(stages.values()) for stages in kills]
        for name in training.STAGES:
            figures.append(Figure(f"bare_{tool}_{name}_s", statistics.median(stages[name] for stages in kills)))
    return figures + comparison_figures("bare", *(samples[f"bare_{tool}"] for tool in TOOLS))


def notice_figures(folder, rounds, samples):
    """Returns the figures for real training on machines that get a preemption notice."""
    with training.bare_cloud(folder / "notice") as cloud:
        notices = training.time_notices(cloud, rounds)
    samples["notice_orch"] = [notice["gap_s"] for notice in notices]
    gap_s = statistics.median(samples["notice_orch"])
    figures = [Figure("notice_steps_lost", max(notice["steps_lost"] for notice in notices), 0)]
    figures.append(Figure("notice_gap_s", gap_s))
    if "bare_orch" in samples:
        figures.append(Figure("notice_ratio", gap_s / statistics.median(samples["bare_orch"]), TARGETS["notice"]))
    return figures


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="faults of each kind for each tool; medians are compared")
    parser.add_argument("--faults", nargs="+", choices=TARGETS, default=list(TARGETS))
    args = parser.parse_args()
    if problem := missing_tools():
        sys.exit(problem)
    figures, samples = [], {}
    with tempfile.TemporaryDirectory(prefix="recovery-") as folder:
        if command_faults := [fault for fault in args.faults if fault in ("vanished", "exited")]:
            figures += command_figures(Path(folder), command_faults, args.rounds, samples)
        if "bare" in args.faults:
            figures += bare_figures(Path(folder), args.rounds, samples)
        if "notice" in args.faults:
            figures += notice_figures(Path(folder), args.rounds, samples)
    report(figures, args.json, samples_s=samples)


if __name__ == "__main__":
    main()
