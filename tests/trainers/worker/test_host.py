"""Tests the host check and the GPU samples. Only the GPU driver's libraries and rocm-smi are faked."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.streams.metrics import read_gpu_samples
from orchestrator.system.threads import start_thread
from tests.storage.proxy import refusal
from tests.support import wait_until
from tests.trainers.worker.harness import FOREVER, RUN
from trainers.worker import host
from trainers.worker.gpus import IdleGpuDetector, find_gpus

NVML = """
    from types import SimpleNamespace as Fields
    NVML_TEMPERATURE_GPU = 0
    class NVMLError(Exception): pass
    def nvmlInit(): pass
    def nvmlSystemGetCudaDriverVersion(): return 12040
    def nvmlDeviceGetCount(): return 3
    def nvmlDeviceGetName(gpu): return "NVIDIA L40S"
    def nvmlDeviceGetHandleByIndex(index):
        if index == 2: raise NVMLError("GPU is lost")
        return index
    def nvmlDeviceGetUtilizationRates(gpu): return Fields(gpu=90 + gpu)
    def nvmlDeviceGetMemoryInfo(gpu): return Fields(used=3 * 2**30)
    def nvmlDeviceGetTemperature(gpu, sensor): return 61
    def nvmlDeviceGetPowerUsage(gpu): return 250_000
"""


def rented(gpu_count):
    return Candidate(offer=Offer(provider="runpod", gpu="L40S", gpu_count=gpu_count))


@pytest.fixture
def nvml(tmp_path):
    """Builds fake NVML and CUDA libraries, and returns the environment variables with which a worker uses them."""
    (tmp_path / "driver").mkdir()
    (tmp_path / "driver" / "pynvml.py").write_text(textwrap.dedent(NVML))
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "driver" / "libcuda.so.1", source], check=True)
    paths = dict.fromkeys(("PYTHONPATH", "LD_LIBRARY_PATH"), str(tmp_path / "driver"))
    return paths | {"ORCH_MIN_DISK_MB_PER_S": "0", "ORCH_MIN_NETWORK_MB_PER_S": "0"}


def test_a_machine_whose_cuda_does_not_start_is_a_bad_host_though_nvml_answers(harness, nvml):
    worker = harness.create("echo started").start(candidate=rented(2), env=nvml | {"FAULT": "fabric"})
    outcome = worker.outcome()
    assert outcome.kind == "bad_host"
    assert outcome.message == "CUDA does not start on the machine (cuInit gave error 802: system not yet initialized)."
    assert not (worker.scratch / "uploads").exists()


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("hidden", "CUDA finds 1 of the machine's 2 GPUs."),
        ("ecc", "GPU 1 does not work (cuMemsetD32_v2 gave error 214: uncorrectable ECC error encountered)."),
        ("forgets", "GPU 0 does not give back what was written to it."),
        ("crash", "Starting CUDA crashed, with status -6."),
        ("none", None),
    ],
)
def test_the_cuda_check_names_each_kind_of_gpu_fault(nvml, monkeypatch, fault, problem):
    monkeypatch.setenv("LD_LIBRARY_PATH", nvml["LD_LIBRARY_PATH"])
    monkeypatch.setenv("FAULT", fault)
    assert host.cuda_problem(rented(2).offer, OldDriver()) == problem


def test_a_missing_gpu_is_found_before_anything_is_fetched(harness, nvml):
    worker = harness.create("echo started").start(candidate=rented(3), env=nvml)
    outcome = worker.outcome()
    assert (outcome.kind, outcome.message) == ("bad_host", "The machine should have 3x L40S, but 2 GPUs answer.")
    assert not (worker.scratch / "uploads").exists()
    assert harness.start(candidate=rented(3), env=nvml | {"ORCH_ALLOW_CPU": "1"}).ending() == "succeeded"


def test_each_gpu_is_sampled(harness, nvml):
    harness.create(FOREVER).start(candidate=rented(2), env=nvml)
    wait_until(lambda: len(read_gpu_samples(harness.store, RUN)) >= 4, "two samples of each")
    samples = read_gpu_samples(harness.store, RUN)
    assert samples.utilization_percent[:4].tolist() == [90, 91, 90, 91]
    assert (samples.gpu[1], samples.memory_gib[1], samples.temperature_c[1], samples.power_w[1]) == (1, 3, 61, 250)


class OldDriver:
    cuda_version = (12, 4)
    names = ("NVIDIA L40S",)

    def sample(self):
        return [{"memory_gib": 0.0}]


def test_a_driver_is_too_old_only_for_a_later_major_version():
    assert host.gpu_problem(rented(1).offer, OldDriver(), (12, 9)) is None
    assert "CUDA 12.4 at most, and torch was built for CUDA 13.0" in host.gpu_problem(
        rented(1).offer, OldDriver(), (13, 0)
    )


def test_another_card_than_was_ordered_is_a_bad_host():
    assert "but it has 1x NVIDIA L40S" in host.gpu_problem(
        Offer(provider="aws", gpu="H100", gpu_count=1), OldDriver(), None
    )


def test_the_torch_build_is_read_without_importing_it(tmp_path, monkeypatch):
    (tmp_path / "version.py").write_text("debug = False\ncuda: Optional[str] = '13.0'\nhip = None\n")
    spec = type("Spec", (), {"origin": str(tmp_path / "__init__.py")})
    monkeypatch.setattr(host.importlib.util, "find_spec", lambda name: spec)
    assert host.torch_cuda_version() == (13, 0)


def test_a_disk_that_is_slower_than_its_limit_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCH_MIN_DISK_MB_PER_S", "0.2")
    assert host.disk_problem(tmp_path) is None
    monkeypatch.setenv("ORCH_MIN_DISK_MB_PER_S", "1e6")
    assert "disk writes less than" in host.disk_problem(tmp_path)


def test_a_network_probe_that_the_jobs_own_download_slows_does_not_fail_the_host(monkeypatch):
    program = "import os, sys; sys.stdin.read(1); open(os.devnull, 'wb').write(bytes(2_000_000)); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    monkeypatch.setenv("ORCH_MIN_NETWORK_MB_PER_S", "1")
    monkeypatch.setattr(host, "_TRIES", 1)
    finished = threading.Event()
    with subprocess.Popen([sys.executable, "-uc", program, "trainers.worker.prefetch"], **pipes) as fetcher:
        assert host._speed_problem("NETWORK", "link moves", [finished.wait], 100_000)

        def download(task):
            fetcher.stdin.write(b"x")
            fetcher.stdout.readline()
            return start_thread(finished.wait)

        monkeypatch.setattr(host, "start_thread", lambda run, task: download(task))
        assert host._speed_problem("NETWORK", "link moves", [finished.wait], 100_000) is None
        fetcher.stdin.write(b"\n")
    finished.set()


@pytest.mark.slow
def test_a_slow_link_is_the_hosts_fault_and_an_outage_is_not(harness, store_proxy, monkeypatch):
    from orchestrator.storage.open import open_store

    def check():
        return host.network_problem(
            open_store(harness.store.url, retry_timeout_s=0.5), "probes/", lambda up, down: None
        )

    monkeypatch.setenv("ORCH_MIN_NETWORK_MB_PER_S", "0.2")
    assert check() is None
    assert harness.store.list("probes/") == []
    monkeypatch.setenv("ORCH_MIN_NETWORK_MB_PER_S", "100")
    store_proxy.fail(
        99, lambda request: time.sleep(1) or store_proxy.forward(request), lambda request: request.method == "PUT"
    )
    assert "link to the store moves less than 100 MB/s" in check()
    store_proxy.rule = lambda request: refusal(503, "SlowDown")
    assert check() is None


def test_amd_gpus_are_read_from_rocm_smi(tmp_path, monkeypatch):
    card = {
        "Temperature (Sensor edge) (C)": "N/A",
        "Temperature (Sensor junction) (C)": "47.0",
        "Current Socket Graphics Package Power (W)": "140.0",
        "GPU use (%)": "98",
        "VRAM Total Memory (B)": str(192 * 2**30),
        "VRAM Total Used Memory (B)": str(2**31),
    }
    (tmp_path / "rocm-smi").write_text(f"#!/bin/sh\necho 'WARNING: low power'\necho '{json.dumps({'card0': card})}'\n")
    (tmp_path / "rocm-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert find_gpus().sample() == [{"utilization_percent": 98, "memory_gib": 2, "temperature_c": 47, "power_w": 140}]


@pytest.mark.parametrize(
    ("percents", "warned"), [([15] * 200, True), ([95] * 200, False), ([0] * 900 + [95] * 200, False)]
)
def test_gpus_that_mostly_wait_are_reported(percents, warned):
    detector, unused = IdleGpuDetector(), {"utilization_percent": 0.0}
    assert any(detector.add([{"utilization_percent": percent}, unused], 1) for percent in percents) == warned


@pytest.mark.gpu
def test_a_real_gpu_is_sampled():
    gpus = find_gpus()
    if not (gpus and gpus.sample()):
        pytest.skip("needs a GPU")
    assert 0 <= gpus.sample()[0]["utilization_percent"] <= 100
    offer = Offer(provider="runpod", gpu=gpus.names[0], gpu_count=1)
    assert host.gpu_problem(offer, gpus, host.torch_cuda_version()) is None
    assert host.cuda_problem(rented(1).offer, gpus) is None
