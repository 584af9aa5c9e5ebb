"""Tests runs on an own host over a real sshd: they move to spot when it is lost, and leave its owner's work alone."""

import json
import os
import signal

import psutil
import pytest

from tests.cloud import leaks
from tests.cloud.bare import wheelhouse
from tests.cloud.own_host import HOME, OwnHost
from tests.cloud.recipes import AWKWARD, write_command_recipe
from tests.cloud.test_main_job import copy_source, install
from tests.cloud.test_serving import count_reply_tokens, wait_for_server
from tests.cloud.user import WAIT_TIMEOUT_S, has_checkpoint, until
from tests.fake_gpus import gpu
from tests.slow_training import slow_steps
from tests.tiny import write_tiny_recipe

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.timeout(2 * WAIT_TIMEOUT_S)]

ON_THE_BOX = {"hosts": ["me@box"], "gpus": ["RTX4090:1", "L40S:1"], "hours": 0.02}


def test_a_run_starts_on_an_own_host_loses_it_and_finishes_on_spot_with_the_same_bits(
    cloud, new_user, tiny_model, tmp_path
):
    user = new_user(providers=("verda",))
    source = copy_source(tmp_path / "source")
    slow_steps(source / "trainers/train/__init__.py", {1: 3})  # Or the job would end before its host does.
    user.python = install(source, tmp_path / "installed")
    box = OwnHost(cloud, user, [gpu()])
    box.add_to_known_hosts()
    recipe = write_tiny_recipe(tmp_path, tiny_model)
    train = {"steps": 24, "batch_size": 2, "micro_batch_size": 2, "precision": "fp32", "learning_rate": 1e-3}
    settings = {"train": train, "checkpoint": {"every_steps": 3}, "compute": {"hosts": ["me@box"]}}
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | settings))

    launch = user.start("launch", recipe, "--yes", "--json")
    launch.until(lambda: has_checkpoint(cloud, "tiny", 1), "a checkpoint from the host")
    assert not cloud.created()
    box.host.power_off()
    user.orch("launch", recipe, "--name", "unbroken", "--provider", "local")
    status = launch.json()

    lost, last = status["attempts"]
    assert (lost["provider"], lost["region"], lost["usd_per_hour"], lost["ended"]) == ("host", "me@box", 0, "preempted")
    assert (last["provider"], last["spot"], last["ended"]) == ("verda", True, "succeeded")
    assert 3 <= last["from_step"] < last["to_step"] == 24
    assert status["spent_usd"] < status["budget_usd"]
    assert len(cloud.created()) == 1 and not cloud.listed()
    for run in ("tiny", "unbroken"):
        user.orch("export", run, tmp_path / run)
    moved, unbroken = ((tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("tiny", "unbroken"))
    assert moved == unbroken


def test_an_own_host_is_untouched_after_a_cancel_a_finish_and_a_crash(cloud, new_user, tmp_path):
    user = new_user(providers=())
    gpus = [gpu(), gpu(used=20_000, percent=97), gpu(used=600)]  # The owner trains on one, and a desktop uses one.
    box = OwnHost(cloud, user, gpus)
    recipe = write_command_recipe(tmp_path, compute=ON_THE_BOX, limits={}, secrets=["MY_TOKEN"])
    user.laptop.env["MY_TOKEN"] = "a-token-of-the-run's"
    keys = [user.laptop.env["MY_TOKEN"], cloud.bucket_settings["ORCH_STORE_SECRET_ACCESS_KEY"]]
    assert "Connect once with `ssh me@box`" in " ".join(user.orch("launch", recipe, code=1).split())
    box.add_to_known_hosts()
    files, processes = box.files(), box.processes()
    assert len(processes) == 1

    def check_untouched():
        until(lambda: box.processes() == processes, "orch's processes to end")
        assert box.files() == files

    # Nothing is rented, so no launch asks for confirmation. Three runs want the two GPUs that are free.
    launches = {run: user.start("launch", recipe, "--name", run) for run in ("a", "b", "c")}
    until(lambda: sum(has_checkpoint(cloud, run) for run in launches) == 2, "two saves")
    (waiting,) = (run for run in launches if not has_checkpoint(cloud, run))
    first, second = (run for run in launches if run != waiting)
    launches[waiting].until(lambda: "it is busy" in launches[waiting].output, "the third run to be turned away")
    line = 'echo "gpu=$CUDA_VISIBLE_DEVICES in $(pwd) with $(ls) $GREETING $MY_TOKEN, home=$HOME hub=$HF_HOME."'
    outputs = [user.orch("ssh", run, "--", line) for run in (first, second)]
    assert sorted(output.partition("gpu=")[2][:2] for output in outputs) == ["0 ", "2 "]
    assert f"with train.py {AWKWARD} {keys[0]}, home={HOME}/.orch-guest/home hub=." in outputs[0]
    assert not leaks.in_files(box.disk, keys) and not leaks.in_command_lines(cloud, keys)

    for run in (waiting, first):
        assert user.json("cancel", run)["state"] == "cancelled"
    assert len(box.allocations()) == 1 and user.json("status", second)["state"] == "running"

    # The run's supervisor and its worker now crash at once.
    for process in psutil.Process(launches[second].process.pid).children(recursive=True):
        process.kill()
    (worker,) = (pid for pid, line in box.processes().items() if "-m trainers.worker --store" in line)
    box.run("bash", "-c", f"kill -{signal.SIGKILL} {worker}")
    check_untouched()
    assert os.listdir(box.host.path(f"{HOME}/.orch-guest/machines/{box.allocations()[0]}/")).count("scratch") == 0

    assert user.json("resume", second)["state"] == "succeeded"
    assert f"resumed from step seven with {AWKWARD}" in user.orch("logs", second)
    check_untouched()
    assert box.host.alive and not box.allocations() and not cloud.created()


@pytest.mark.long
def test_a_busy_own_host_sends_the_run_to_the_cloud_where_a_failed_machine_is_kept_for_a_shell(cloud, user, tmp_path):
    box = OwnHost(cloud, user, [gpu(used=20_000)])
    box.add_to_known_hosts()
    recipe = write_command_recipe(tmp_path, compute=ON_THE_BOX, command="echo clue > found; exit 3")
    launch = user.start("launch", recipe, "--yes", "--keep-failed", "1")
    launch.until(lambda: "The machine is kept until" in launch.output, "the failure")
    assert "The GPUs of me@box are busy now." in launch.output
    assert f"clue\n{AWKWARD}" in user.orch("ssh", "own", "--", 'cat found; echo "$GREETING"; exit 7', code=7)

    user.laptop.shut_down()
    until(lambda: not cloud.listed(), "the machine to delete itself")


@pytest.mark.long
def test_a_bare_own_host_gets_its_packages_inside_the_one_folder(cloud, new_user, tiny_model, tmp_path):
    cloud.make_bare(wheelhouse())
    user = new_user(providers=())
    box = OwnHost(cloud, user, [gpu()])
    box.add_to_known_hosts()
    files = box.files()
    recipe = write_tiny_recipe(tmp_path, tiny_model)
    sets = ("--set", "compute.hosts=me@box", "--set", "train.precision=fp32", "--set", "checkpoint.store=null")
    assert user.json("launch", recipe, *sets)["state"] == "succeeded"
    assert list(box.host.path(f"{HOME}/.orch-guest/envs").glob("*/lib/*/site-packages/torch"))
    assert box.files() == files


@pytest.mark.long
def test_an_own_host_serves_through_a_tunnel_and_is_left_clean(cloud, new_user, tiny_model, tmp_path):
    user = new_user(providers=())
    box = OwnHost(cloud, user, [gpu()])
    box.add_to_known_hosts()
    user.orch("launch", write_tiny_recipe(tmp_path, tiny_model), "--provider", "local", "--set", "method=full")
    files, processes = box.files(), box.processes()
    serve = user.start("serve", "tiny", "--set", "compute.hosts=me@box", "--idle-minutes", "0.5", "--json")
    assert count_reply_tokens(user, wait_for_server(serve)) > 0
    assert "Attempt 1: 1x RTX4090 at me@box" in serve.finish().output
    assert (box.files(), box.processes(), box.allocations()) == (files, processes, [])


@pytest.mark.long
def test_a_run_resumed_while_its_own_host_is_away_goes_on_in_the_cloud_and_keeps_the_host(cloud, new_user, tmp_path):
    user = new_user(providers=("verda",))
    box = OwnHost(cloud, user, [gpu()])
    box.add_to_known_hosts()
    user.start("launch", write_command_recipe(tmp_path, compute=ON_THE_BOX), "--yes")
    until(lambda: has_checkpoint(cloud, "own"), "a save on the host")
    user.orch("cancel", "own")
    box.host.power_off()

    status = user.json("resume", "own")
    assert (status["state"], status["attempts"][-1]["provider"]) == ("succeeded", "verda")
    assert "host" in {
        candidate["offer"]["provider"] for candidate in json.loads(cloud.read("runs/own/run.json"))["options"]
    }
    assert not cloud.listed()
