"""Tests the image that docker/cuda.Dockerfile builds, as its own user and as a restricted pod's."""

import json
import shutil

import psutil
import pytest

from orchestrator.providers import job_bundle, packages
from orchestrator.providers.base import MachineJob
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import CpuWork, SourceResult
from orchestrator.runs.jobs.inference import ExportJob
from orchestrator.runs.jobs.prepare import PrepareJob
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.training_inputs import ModelSetup
from tests.docker.buildah import finish
from tests.support import wait_until
from tests.tiny import write_tiny_recipe

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

STEPS = 24
PYTHON = "/opt/orch-env/bin/python"
BOOTSTRAP = "/job/code/orchestrator/providers/bootstrap"
WORK = CpuWork(core_s=1, download_bytes=1, stored_bytes=0)


def spec_of(recipe=None, **fields):
    return RunSpec(recipe=Recipe(name="run", **recipe or {}), created_at=0, orch_version="0", **fields)


# Together these jobs ask for every package that orch ever installs on a worker's machine.
SPECS = {
    "training": spec_of(),
    "fp8-and-trackers": spec_of({"train": {"precision": "fp8", "compile": True}, "trackers": ["tensorboard", "wandb"]}),
    "linear-attention": spec_of(setup=ModelSetup(linear_attention=True)),
    "benchmarks": spec_of({"eval": {"tasks": ["arc_easy"]}}),
    "command": spec_of({"command": "true"}),
    "preparation": spec_of(job=PrepareJob(work=WORK)),
    "gguf": spec_of(job=ExportJob(model=SourceResult(run="other"), format_name="gguf", work=WORK)),
}


@pytest.fixture(params=["machine", "pod"])
def container(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_set_up_finds_every_package_in_the_image_and_installs_nothing(container, spec):
    lists = job_bundle.worker_lists(MachineJob("store", spec, "000001-aaaaaa"), None)
    lists["fetcher.txt"] = packages.for_prefetch(spec)
    job_bundle.write_lists(container.job, lists)
    job_bundle.copy_package(container.job / "code")
    # An SSH session does not inherit the image's PATH. The missing network would fail any install of a compiler.
    settings = {"PATH": "/usr/bin:/bin", "gpu": "9.0, 580.65.06", "kernels": "/job/kernels.txt", "needs_compiler": 1}

    # Set-up would not add the kernels to the image's Python, so their list too must be satisfied as it is.
    for name in filter(lists.get, lists):
        assert container.run("bash", f"{BOOTSTRAP}/install.sh", f"/job/{name}", "/job/env", **settings) == PYTHON
    assert not (container.job / "env").exists()


def test_a_run_that_is_killed_resumes_and_exports_the_weights_of_an_unbroken_run(machine):
    from huggingface_hub import snapshot_download

    model = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.*"])
    shutil.copytree(model, machine.job / "model", copy_function=shutil.copyfile)
    recipe = write_tiny_recipe(machine.job, "/job/model")
    settings = {
        "data": {"path": "sums.jsonl", "seq_len": 48},
        "train": {"steps": STEPS, "batch_size": 2, "micro_batch_size": 2, "precision": "fp32", "learning_rate": 1e-3},
    }
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | settings))
    launch = ("orch", "launch", "/job/tiny.yaml", "--provider", "local", "--json")
    unbroken = json.loads(machine.run(*launch, "--name", "unbroken", OMP_NUM_THREADS=1))

    launching = machine.start(*launch, "--name", "killed", OMP_NUM_THREADS=1)

    def has_saved():
        assert launching.poll() is None, "The run has ended too soon."
        return any(machine.job.glob("store/killed/checkpoints/**/manifest.json"))

    try:
        wait_until(has_saved, "a checkpoint", timeout_s=900)
        kill_worker(launching)
    finally:
        killed = json.loads(finish(launching))

    assert [attempt["ended"] for attempt in unbroken["attempts"]] == ["succeeded"]
    assert [attempt["ended"] for attempt in killed["attempts"]] == ["preempted", "succeeded"]
    assert 0 < killed["attempts"][1]["from_step"] < killed["step"] == STEPS
    for run in ("unbroken", "killed"):
        machine.run("orch", "export", run, f"/job/{run}")
    adapters = [(machine.job / run / "adapter_model.safetensors") for run in ("unbroken", "killed")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
    assert adapters[0].stat().st_uid == int(machine.run("id", "-u", "orch")) != 0


def kill_worker(launching):
    """Kills the worker that the launch started and its trainer at once, as the loss of a machine does."""
    descendants = psutil.Process(launching.pid).children(recursive=True)
    (worker,) = (process for process in descendants if "trainers.worker" in command_line_of(process))
    for process in [worker, *worker.children(recursive=True)]:
        process.kill()


def command_line_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def test_a_pod_trains_through_a_preemption_with_the_code_that_orch_sends(pod, tiny_model):
    assert "CapPrm:\t0000000000000000" in pod.run("cat", "/proc/self/status")
    shutil.copytree(tiny_model, pod.job / "model", copy_function=shutil.copyfile).chmod(0o755)
    write_tiny_recipe(pod.job, "/job/model")
    job_bundle.copy_package(pod.job / "code")
    sent = {"PYTHONPATH": "/job/code"}
    assert pod.run("python", "-c", "import trainers; print(trainers.__file__)", **sent).startswith("/job/code/")

    launch = ("orch", "launch", "/job/tiny.yaml", "--provider", "local", "--preempt-at", "7", "--json")
    status = json.loads(pod.run(*launch, **sent))
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
    pod.run("orch", "export", "tiny", "/job/adapter", **sent)
    assert (pod.job / "adapter/adapter_model.safetensors").stat().st_uid == int(pod.run("id", "-u"))


def test_the_optional_libraries_import_and_torch_compiles_without_root_or_an_account(pod):
    script = """
import bitsandbytes, deepspeed, fla, liger_kernel.transformers, lm_eval.models.huggingface, torch, torchao.float8, wandb
print(torch.version.cuda, torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist())
"""
    assert pod.run("python", "-c", script).endswith("13.0 [3.0, 3.0]")


def test_any_user_can_read_the_folder_that_a_container_starts_in(container):
    assert container.run("sh", "-c", 'ls "$PWD" >/dev/null && echo "$PWD"') == "/home/orch"


def test_the_images_user_has_what_skypilots_set_up_needs(machine):
    assert machine.run("sudo", "-n", "id", "-u") == "0"
    tools = ["curl", "git", "patch", "rsync", "sshd"]
    assert [path.rpartition("/")[2] for path in machine.run("which", *tools).split()] == tools
    # Each machine must make host keys of its own, since anyone who has the image would know these.
    assert not machine.run("find", "/etc/ssh", "-name", "ssh_host_*")
