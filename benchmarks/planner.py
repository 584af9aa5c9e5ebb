"""Compares the planner's estimates with measurements.

memory: the estimated peak against the trainer's own, across methods, sizes, lengths and sharding.
speed:  the estimated tokens per second against published runs (--data DIR, for measurements.csv).
reach:  the longest sequences and the mixtures that fit, by the plan.
time:   how long `orch plan` takes over a small price file and over 50,000 offers.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Figure, argument_parser, report, say
from planner_cases import CASES, LLAMA_7B, LONG_CASES, QUICK_CASES, RECENT_CASES, Case, config_of
from planner_reach import reach_figures
from planner_speed import FURTHER_RUNS, predict, read_published

from orchestrator.models.sizing import read_architecture
from orchestrator.planning.job import workload
from orchestrator.planning.model_setup import basic_setup
from orchestrator.planning.performance.memory import (
    GIB,
    RUNTIME_GIB,
    gpu_memory,
    host_activation_bytes,
    offloaded_bytes,
)
from orchestrator.system.gpus import GPUS

TIMED_RUNS = 5


def memory_figures(cases: tuple[Case, ...]) -> Iterator[Figure]:
    from planner_memory import measure  # These imports are late because they load torch.

    from trainers.train.modeling.base import Base

    errors, false_fits = [], 0
    for case in cases:
        config, recipe, execution = config_of(case), case.recipe, case.execution
        work = workload(recipe, read_architecture(config, case.model), None, basic_setup(recipe, config))
        peaks = measure(Base(config, setup=work.setup), recipe, execution, case.ranks, fake=case.fake)
        peak, needed_gib = gpu_memory(work, execution, case.ranks)
        on_host_gib = offloaded_bytes(work, execution) / case.ranks / GIB
        # The plan reserves RUNTIME_GIB for the GPU's runtime, which a CPU does not have.
        allowed_gib = needed_gib + on_host_gib - RUNTIME_GIB
        # Random weights are built in other ways than files are loaded, so their loading is left out.
        rows = {str(case): (max(peaks.step, peaks.loading * case.reads_files), peak.total_gib + on_host_gib)}
        false_fits += rows[str(case)][0] > allowed_gib
        if case.offloads_activations:
            rows["  its activations in host RAM"] = (
                peaks.offloaded_activations,
                host_activation_bytes(work, execution) / GIB,
            )
        for name, (measured_gib, planned_gib) in rows.items():
            errors.append(planned_gib / measured_gib - 1)
            say(f"{name:90} measured {measured_gib:7.2f} GiB, planned {planned_gib:7.2f} ({errors[-1]:+.1%})")
    yield Figure("memory: median error, %", 100 * statistics.median(map(abs, errors)))
    yield Figure("memory: worst error, %", 100 * max(map(abs, errors)), 10)
    yield Figure("memory: said to fit where it would not", false_fits, 0)


def speed_figures(data: Path | None) -> Iterator[Figure]:
    sets = {"measurements.csv": read_published(data / "measurements.csv")} if data else {}
    if not data:
        say("Give --data DIR to compare with its measurements.csv too.")
    for name, runs in (sets | {"further runs": FURTHER_RUNS}).items():
        errors = []
        for run in runs:
            predicted = predict(run)
            errors.append(predicted / run.tokens_per_s_per_gpu - 1)
            say(f"{run!s:44} published {run.tokens_per_s_per_gpu:7,.0f}, planned {predicted:7,.0f} ({errors[-1]:+.0%})")
        yield Figure(f"speed, {name} ({len(runs)}): median error, %", 100 * statistics.median(map(abs, errors)), 20)
        yield Figure(f"speed, {name} ({len(runs)}): worst error, %", 100 * max(map(abs, errors)), 40)


def time_figures(data: Path | None) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recipe = {"model": LLAMA_7B, "data": {"path": "none.jsonl"}, "train": {"steps": 1000, "batch_size": 32}}
        (folder / "job.yaml").write_text(json.dumps(recipe))
        small = data / "prices.csv" if data else _write_prices(folder / "small.csv", 120)
        large = _write_prices(folder / "large.csv", 50_000)
        large_job = ["--set=method=pretrain", "--set=train.batch_size=1024", "--set=data.seq_len=4096"]
        large_job += ["--set=train.tokens=100B", "--set=limits.deadline=48h"]
        auto_steps = [*large_job, "--set=train.steps=auto", "--set=limits.budget_usd=5000"]
        for label, prices, options, target_s in (
            ("a small price file", small, [], 1),
            ("the same, with a search over nodes", small, large_job, 1),
            ("the same, with that search and steps: auto", small, auto_steps, 1),
            ("50,000 offers", large, [], 3),
        ):
            command = [sys.executable, "-m", "orchestrator", "plan", folder / "job.yaml", "--prices", prices, "--json"]
            command += options
            median_s = statistics.median(_wall_s(command) for _ in range(TIMED_RUNS))
            yield Figure(f"time: a plan over {label}, s", median_s, target_s)


def _write_prices(path: Path, rows: int) -> Path:
    """Writes a price file in which every row is a different machine with its own price."""
    generator, lines = (
        random.Random(0),
        ["provider,region,instance_type,gpu,gpu_count,vcpus,ram_gib,on_demand_usd_h,spot_usd_h"],
    )
    for number in range(rows):
        provider, gpu = generator.choice(("aws", "gcp", "azure", "runpod", "lambda", "verda")), generator.choice(GPUS)
        count = generator.choice((1, 2, 4, 8))
        usd = count * gpu.peak_tflops / 300 * generator.uniform(0.7, 2)
        sizes = f"{count},{8 * count},{count * generator.randrange(16, 256)}"
        lines.append(
            f"{provider},r{number % 97},m{number},{gpu.name},{sizes},{usd:.4f},{usd * generator.uniform(0.2, 1):.4f}"
        )
    path.write_text("\n".join(lines))
    return path


def _wall_s(command: list) -> float:
    env, began = {name: value for name, value in os.environ.items() if name != "ORCH_STORE"}, time.perf_counter()
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=("memory", "speed", "reach", "time"), help="run one part")
    parser.add_argument("--quick", action="store_true", help="measure memory on three shallow models only")
    args = parser.parse_args()
    parts = {
        "time": time_figures(args.data),
        "speed": speed_figures(args.data),
        "reach": reach_figures(),
        "memory": memory_figures(QUICK_CASES if args.quick else CASES + RECENT_CASES + LONG_CASES),
    }
    report([figure for name, part in parts.items() if args.only in (None, name) for figure in part], args.json)


if __name__ == "__main__":
    main()
