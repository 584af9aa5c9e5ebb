"""Checks and measures the trainer on one NVIDIA GPU in three rounds of ten minutes, most valuable job first.

It needs no network.

checkup: each method against the CPU, and with the same bits after a restore.
tests:   the tests that need a GPU.
plans:   planned against measured peak memory and speed, from 1B to 8B.
peer:    tokens per second beside a tuned transformers and peft loop.
saves:   training blocked per save beside torch.distributed.checkpoint.
answers: rows per second of `orch generate` without vLLM, beside a plain loop.

The second round, which `--only longest techniques context` runs by itself, is for long contexts and mixtures:
longest:    the longest sequence that the plan gives Llama 3.1 8B with QLoRA here, trained for a step.
techniques: the speed and the peak with tiles, activation offload, sinks, fp8 and adapters on experts.
context:    the speed with two GPUs a sequence, where there are two.

The third round is `--only sampling images`:
sampling: steps of GRPO and distillation beside their plans, and the same answers again.
images:   each family's gradients on images against transformers, and steps with a wide tower beside their plans.

Each job is a process with a time limit, so one that fails or hangs costs only its own figures. The JSON file is
written again after each. Without a GPU, --toy runs the same code on shrunken models.
"""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # The project need not be installed.

NEEDED = "accelerate backports.zstd peft PIL platformdirs psutil pydantic rich tenacity transformers xxhash zstandard"
if missing_packages := [name for name in NEEDED.split() if not (find_spec(name.partition(".")[0]) and find_spec(name))]:
    sys.exit(f"Nothing can run without {', '.join(missing_packages)}. Install them, or put them on PYTHONPATH.")

import psutil  # noqa: E402
from harness import Figure, argument_parser, as_rows, report, say  # noqa: E402

from trainers.worker.commands import torch_defaults  # noqa: E402

LIMIT_S = 580
_INTERRUPT_GRACE_S = 3
NO_GPU = "torch finds no GPU"
# Each job has the seconds that are reserved for it, and the packages that it needs.
JOBS = {
    "checkup": (60, ()),
    "tests": (230, ("pytest", "pytest_timeout", "hypothesis", "boto3")),
    "plans": (130, ()),
    "peer": (40, ()),
    "saves": (50, ()),
    "answers": (30, ()),
    "offload": (40, ("deepspeed",)),  # This case of `plans` runs apart, since DeepSpeed needs its own process.
    "longest": (330, ("bitsandbytes",)),
    "techniques": (190, ()),
    "context": (60, ()),
    "sampling": (300, ("bitsandbytes",)),
    "images": (240, ("trl", "pytest", "ftfy")),
}
LATER_ROUNDS = {"longest": 2, "techniques": 2, "context": 2, "sampling": 3, "images": 3}
GPU_TESTS = [
    "tests/trainers/train/test_gpu.py",
    "tests/trainers/checkpoint/test_engine.py",
    "tests/trainers/worker/test_host.py",
]
_TWO_RANKS = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
_MOST_TEST_WORKERS = 12
OFFLINE = {"HF_HUB_OFFLINE": "1", "ORCH_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true"}


def run(command, limit_s, out):
    """Runs Python with these arguments for at most `limit_s`, and returns what went wrong or None."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    env = torch_defaults(1) | dict(os.environ) | OFFLINE | {"PYTHONPATH": path}
    job = psutil.Popen([sys.executable, *command], cwd=ROOT, env=env, stdout=out)
    try:
        return f"ended with status {code}" if (code := job.wait(limit_s)) else None
    except psutil.TimeoutExpired:
        job.send_signal(signal.SIGINT)  # pytest then writes what has passed.
        psutil.wait_procs([job], _INTERRUPT_GRACE_S)
        return f"was stopped after {limit_s:.0f} s"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*job.children(recursive=True), job]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def run_tests(limit_s, folder):
    # pytest ends itself a little sooner, so that it can still write what has passed.
    flags = ["-q", "-m", "gpu", f"--junitxml={folder}/tests.xml", f"--session-timeout={0.85 * limit_s}"]
    flags += ["--no-fork-server"]  # A process that has touched CUDA cannot fork.
    if find_spec("xdist"):
        flags += ["-n", str(min(_MOST_TEST_WORKERS, os.cpu_count()))]
    problem = run(["-m", "pytest", *flags, *GPU_TESTS], limit_s, sys.stderr)
    cases = ElementTree.parse(folder / "tests.xml").iter("testcase") if (folder / "tests.xml").exists() else ()
    passed = failed = 0
    for case in cases:
        outcome = next((child for child in case if child.tag in ("skipped", "failure", "error")), None)
        passed, failed = passed + (outcome is None), failed + (outcome is not None and outcome.tag != "skipped")
        if outcome is not None:
            yield {"skipped" if outcome.tag == "skipped" else "failed": f"{case.get('name')}: {outcome.get('message')}"}
    yield {"figure": ["tests: passed", passed]}
    yield {"figure": ["tests: failed", failed, 0]}
    if problem:
        yield {"failed": f"tests {problem}"}


def run_job(names, limit_s, folder, toy):
    (lines := folder / "lines").write_text("")
    launcher = _TWO_RANKS if names == ["context"] else ()
    problem = run(
        [*launcher, str(ROOT / "benchmarks/gpu_jobs.py"), lines, "toy" if toy else "gpu", *names], limit_s, sys.stderr
    )
    yield from map(json.loads, lines.read_text().splitlines())
    if problem:
        yield {"failed": f"{', '.join(names)} {problem}"}


def count_gpus():
    import torch

    return torch.cuda.device_count()


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--toy", action="store_true", help="shrunken models, on any device and with no time limit")
    args = parser.parse_args()
    figures, messages, began_at = [], {"machine": [], "skipped": [], "failed": [], "note": []}, time.monotonic()
    names = [name for name in JOBS if name in args.only]
    rounds_began_at = {}
    while names:
        name = names.pop(0)
        needs, its_round = JOBS[name][1], LATER_ROUNDS.get(name)
        # A job may also use the time that the earlier jobs of its round did not need.
        used_s = time.monotonic() - rounds_began_at.setdefault(its_round, time.monotonic())
        reserved_s = sum(JOBS[later][0] for later in names if LATER_ROUNDS.get(later) == its_round)
        limit_s = 3600 if args.toy else LIMIT_S - used_s - reserved_s
        say(f"== {name}")
        with tempfile.TemporaryDirectory(prefix="orch-gpu-") as folder:
            if missing := [package for package in needs if find_spec(package) is None]:
                lines = [{"skipped": f"{name}: needs {', '.join(missing)}"}]
            elif name == "context" and not args.toy and count_gpus() < 2:
                lines = [{"skipped": "context: needs two GPUs"}]
            elif name == "tests":
                lines = list(run_tests(limit_s, Path(folder)))
            else:
                batched_names = [name]
                while args.toy and names and not {name, names[0]} & {"tests", "offload", "context"}:
                    batched_names.append(names.pop(0))  # At toy size, importing torch is most of a job's time.
                lines = list(run_job(batched_names, limit_s, Path(folder), args.toy))
        for kind, value in (item for line in lines for item in line.items()):
            if kind == "figure":
                figures.append(Figure(*value[:2]) if args.toy else Figure(*value))  # Toy runs have no targets.
            elif value not in messages[kind]:
                messages[kind].append(value)
        extra = messages | {"seconds": round(time.monotonic() - began_at), "toy": args.toy}
        args.out.write_text(json.dumps({"figures": as_rows(figures), **extra}, indent=1) + "\n")
        if any(NO_GPU in text for text in messages["failed"]):
            break
    for kind in ("note", "skipped", "failed"):
        for text in messages[kind]:
            say(f"{kind}: {text}")
    report(figures, args.json, **extra)
    sys.exit(bool(messages["failed"]))


if __name__ == "__main__":
    main()
