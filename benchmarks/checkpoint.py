"""Measures checkpoint speed, size and memory against torch.save and torch.distributed.checkpoint (DCP).

    python benchmarks/checkpoint.py --data DIR [--json]

The state is SmolLM2-135M with AdamW's moments after 30 steps (1.6 GB). The store is MinIO on loopback, reached
directly or through a proxy that passes 1 Gbit/s. The methods take turns, each measurement in a fresh process, and
every restore is compared with what was saved. Egress is free, so only the link's speed decides whether orch
compresses.
Needs Linux, about 12 GB of memory and 12 GB of disk.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from harness import BUCKET, Figure, argument_parser, minio, report, say

from orchestrator.storage.open import open_store

PEERS = ("torch.save", "dcp", "dcp-async")
METHODS = ("orch", *PEERS)
OVERLAPPED = "dcp-overlapped"  # This method differs from dcp-async only while training runs.
PARTS = ("transfer", "training", "scale")
# These suffixes in a measurement's label tell which link the save took. Every restore is on loopback.
THROTTLED, LOOPBACK = "", "_loopback"
SMALL_GB, LARGE_GB = 0.4, 4.0
RESTORES = 3
LINK_BYTES_PER_S = 1e9 / 8


def start_throttling_proxy(endpoint: str) -> str:
    """Starts a proxy whose connections share one link in each direction, and returns its URL.

    The proxy lasts as long as this process.
    """
    host, port = endpoint.removeprefix("http://").split(":")
    free_at = {"up": 0.0, "down": 0.0}

    async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter, direction: str) -> None:
        with suppress(ConnectionError):
            while data := await source.read(1 << 18):
                now = time.monotonic()
                # A burst of up to 50 ms makes up for the times when this thread is not scheduled.
                free_at[direction] = max(free_at[direction], now - 0.05) + len(data) / LINK_BYTES_PER_S
                await asyncio.sleep(free_at[direction] - now)
                sink.write(data)
                await sink.drain()
        sink.close()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        upstream_reader, upstream_writer = await asyncio.open_connection(host, int(port))
        await asyncio.gather(pump(reader, upstream_writer, "up"), pump(upstream_reader, writer, "down"))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0, limit=1 << 18))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def run_job(job: str, *options: object, **env: str) -> dict:
    """Runs a job of checkpoint_jobs.py in a new process, and returns the figures that it prints."""
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name("checkpoint_jobs.py"), job, *options]
    result = subprocess.run(list(map(str, command)), env=os.environ | env, stdout=subprocess.PIPE, check=True)
    return json.loads(result.stdout.splitlines()[-1])


class Benchmark:
    """Collects samples by measurement and method. Each name in PARTS is a method that runs one round of that part."""

    def __init__(self, state: Path, endpoint: str) -> None:
        self.state, self.slow_endpoint = state, start_throttling_proxy(endpoint)
        self.store = open_store(f"s3://{BUCKET}")
        self.samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def measure(self, label: str, job: str, method: str, *options: object, **env: str) -> dict:
        os.sync()  # No method pays for writing back the files of the one before it.
        result = run_job(job, self.state, method, *options, **env)
        numbers = {name: value for name, value in result.items() if name != "digest"}
        say(f"{label:14} {method:15}" + " ".join(f"{name}={value:.3g}" for name, value in numbers.items()))
        for name, value in numbers.items():
            self.samples[f"{label}.{name}"][method].append(value)
        return result

    def round_trips(self, cases: list[tuple[str, str, float]]) -> None:
        """Saves and restores each case, which is a method, a label and a size in GB (0 for the state's real size).

        Restores are short, so they are repeated several times.
        """
        digests = {}
        for method, label, gigabytes in cases:
            env = {"AWS_ENDPOINT_URL": self.slow_endpoint} if label == THROTTLED else {}
            saved = self.measure(f"save{label}", "save", method, method + label, gigabytes, **env)
            stored = sum(entry.size for entry in self.store.list(f"{method}{label}/"))
            self.samples[f"save{label}.stored"][method].append(stored / saved["raw_bytes"])
            digests[method, label] = saved["digest"]
        for method, label, gigabytes in cases * RESTORES:
            restored = self.measure(f"restore{label}", "restore", method, method + label, gigabytes)
            if restored["digest"] != digests[method, label]:
                sys.exit(f"{method} restored other bytes than it saved.")
        self.clear()

    def clear(self) -> None:
        self.store.delete(entry.key for entry in self.store.list(""))

    def transfer(self, turn: int) -> None:
        """Times saves and restores.

        The peers store the same bytes over any link, so only orch also saves on loopback.
        """
        self.round_trips(list(_rotated((*((method, THROTTLED, 0) for method in METHODS), ("orch", LOOPBACK, 0)), turn)))

    def training(self, turn: int) -> None:
        for method in _rotated((*METHODS, OVERLAPPED), turn):
            self.measure("train", "train", method, "run")
            self.clear()

    def scale(self, turn: int) -> None:
        self.round_trips([("orch", f"_{size:g}", size) for size in _rotated((SMALL_GB, LARGE_GB), turn)])

    def medians(self) -> dict[str, dict[str, float]]:
        return {
            name: {method: statistics.median(values) for method, values in by_method.items()}
            for name, by_method in self.samples.items()
        }


def _rotated(items: tuple, turn: int) -> tuple:
    return items[turn % len(items) :] + items[: turn % len(items)]


def figures(medians: dict[str, dict[str, float]]) -> list[Figure]:
    def orch_median(name: str) -> float:
        return medians[name]["orch"]

    def against_best(name: str, peers: tuple[str, ...] = PEERS) -> float:
        return orch_median(name) / min(medians[name][peer] for peer in peers)

    def growth(job: str) -> float:
        """Returns the time per GB of the large state, divided by that of the small state."""
        return orch_median(f"{job}_{LARGE_GB:g}.s") / orch_median(f"{job}_{SMALL_GB:g}.s") / (LARGE_GB / SMALL_GB)

    results = []
    if "train.blocked_s" in medians:
        results += [
            Figure("blocked per save / best peer", against_best("train.blocked_s"), 0.25),
            Figure("blocked by the first save / best peer", against_best("train.first_blocked_s"), 0.25),
            Figure("blocked per save / DCP with background staging", against_best("train.blocked_s", (OVERLAPPED,))),
            Figure("whole-run overhead per save, s", orch_median("train.lost_s")),
            Figure("whole-run overhead / best peer", against_best("train.lost_s")),
        ]
    if "save.s" in medians:
        peer_s = min(medians["restore.s"][peer] for peer in PEERS)
        results += [
            Figure("time to durable at 1 Gbit/s / best peer", against_best("save.s"), 0.88),
            Figure(
                "restore speed on loopback / best peer",
                peer_s / orch_median(f"restore{LOOPBACK}.s"),
                2.5,
                at_least=True,
            ),
            Figure("the same, of what was saved at 1 Gbit/s", peer_s / orch_median("restore.s")),
            Figure("bytes stored at 1 Gbit/s / raw", orch_median("save.stored"), 0.85),
            Figure("bytes stored on loopback / raw", orch_median(f"save{LOOPBACK}.stored")),
            Figure(
                "memory to save beyond one snapshot, GB",
                orch_median("save.extra_gb") - orch_median("save.raw_bytes") / 1e9,
                0.2,
            ),
            Figure("memory to restore, GB", orch_median("restore.extra_gb"), 0.2),
        ]
    if f"save_{LARGE_GB:g}.s" in medians:
        results += [Figure(f"{job} time per GB, 4 GB / 0.4 GB", growth(job), 1.0) for job in ("save", "restore")]
    return results


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="turns for each method; medians are reported")
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--state", type=Path, metavar="DIR", help="keep the trained state here for the next run")
    options = parser.parse_args()
    text = options.data / "text" / "shakespeare.txt" if options.data else Path(__file__).parents[1] / "README.md"
    if not text.is_file():
        parser.error(f"{text} does not exist")
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as scratch, minio(Path(scratch, "s3")) as env:
        os.environ.update(env)
        state = options.state or Path(scratch, "state")
        if not (state / "state.pt").exists():
            say("Training SmolLM2-135M for 30 steps, to have real state")
            run_job("make", state, text)
        benchmark = Benchmark(state, env["AWS_ENDPOINT_URL"])
        for turn in range(options.rounds):
            for part in options.only or PARTS:
                getattr(benchmark, part)(turn)
    report(figures(benchmark.medians()), options.json, medians=benchmark.medians(), samples=benchmark.samples)


if __name__ == "__main__":
    main()
