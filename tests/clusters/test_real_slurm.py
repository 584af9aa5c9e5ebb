"""Tests runs on a real Slurm, as a user without root who shares it with a neighbour."""

import re
import subprocess
import time

import pytest

from orchestrator.storage import temporary_keys
from tests.cloud import leaks
from tests.cloud.bare import URL, wheelhouse
from tests.cloud.user import WAIT_TIMEOUT_S, until
from tests.clusters import jobs
from tests.clusters.programs import run_on
from tests.clusters.slurm import NODES, Slurm

pytestmark = [pytest.mark.cloud, pytest.mark.long, pytest.mark.timeout(2 * WAIT_TIMEOUT_S)]

ON_SLURM = {"providers": ["slurm"]}
ALL_GPUS = ("--nodes=2", "--gres=gpu:2")


@pytest.mark.end_to_end
def test_real_slurm_carries_a_run_over_a_preemption_and_a_time_limit_with_the_launcher_gone(lab, new_user, tmp_path):
    slurm = Slurm(lab, limit_minutes=1)
    neighbour = slurm.neighbours_job("--partition=urgent", "--nodelist=n2", "--gres=gpu:2")
    launcher, user = (slurm.let_in(new_user(providers=())) for _ in range(2))
    recipe = jobs.write_counter_recipe(tmp_path, ON_SLURM, last=3, secrets=["MY_TOKEN"])
    launcher.laptop.env["MY_TOKEN"] = user.laptop.env["MY_TOKEN"] = token = "a-token-of-the-run's"
    assert "Nothing is rented" in launcher.orch("launch", recipe, "--detach")
    launcher.laptop.shut_down()

    jobs.await_steps(lab, "own", 1)
    slurm.neighbours_job("--partition=urgent", "--nodelist=n1", "--gres=gpu:2", seconds=5)
    assert jobs.await_outcome(lab, "own", 1)["stop_reason"] == "notice"
    secrets = [token, lab.bucket_settings["ORCH_STORE_SECRET_ACCESS_KEY"], "ORCH_STORE_SESSION_TOKEN"]
    assert not leaks.in_files(slurm.login.path("/run/slurm-state"), secrets)
    assert not leaks.in_command_lines(lab, secrets)
    assert not slurm.run(f"cat {slurm.home}/.orch-guest/machines/*/secrets.sh", "neighbour", check=False)
    assert "time limit" in jobs.await_outcome(lab, "own", 2)["message"]
    assert jobs.await_outcome(lab, "own", 3)["kind"] == "succeeded"
    until(lambda: not slurm.leftovers(), "the job to remove itself")

    status = user.json("resume", "own")
    jobs.assert_no_step_was_lost(status, ["preempted", "preempted", "succeeded"])
    assert (status["state"], status["spent_usd"], status.get("damage")) == ("succeeded", 0, None)
    assert slurm.field(neighbour, "JobState") == "RUNNING" and slurm.field(neighbour, "Restarts") == "0"


def test_real_slurm_gives_two_nodes_the_unbroken_bits_after_two_time_limits_and_a_preemption(
    lab, new_user, tiny_model, tmp_path
):
    slurm = Slurm(lab, limit_minutes=2, grace_s=0)  # With no grace time, Slurm ends and requeues the job at once.
    launcher, user = (slurm.let_in(new_user(providers=())) for _ in range(2))
    recipe = jobs.write_training_recipe(tmp_path, tiny_model, ON_SLURM)
    launcher.python = jobs.install_slow_orch(tmp_path, slow_attempts=3)
    launcher.orch("launch", recipe, "--detach")
    launcher.laptop.shut_down()

    assert "time limit" in jobs.await_outcome(lab, "tiny", 1)["message"]
    jobs.await_steps(lab, "tiny", 2)
    slurm.neighbours_job("--partition=urgent", *ALL_GPUS, seconds=5)
    assert "time limit" in jobs.await_outcome(lab, "tiny", 3)["message"]
    assert jobs.await_outcome(lab, "tiny", 4)["kind"] == "succeeded"
    until(lambda: not slurm.leftovers(), "the job to remove itself")

    status = user.json("status", "tiny")
    assert status["state"] == "succeeded"
    jobs.assert_no_step_was_lost(status, ["preempted", "preempted", "preempted", "succeeded"])
    unbroken = user.json("launch", recipe, "--name", "unbroken", "--set", "compute.slurm.partition=urgent")
    assert [(attempt["ranks"], attempt["to_step"]) for attempt in unbroken["attempts"]] == [(2, jobs.STEPS)]
    jobs.assert_same_bits(user, tmp_path, "tiny", "unbroken")


def test_real_slurm_is_left_clean_after_a_cancel_a_failure_and_a_crash(lab, new_user, tmp_path):
    slurm = Slurm(lab)
    user = slurm.let_in(new_user(providers=()))
    neighbour = slurm.neighbours_job("--nodelist=n2", "--gres=gpu:2")
    recipe = jobs.write_counter_recipe(tmp_path, ON_SLURM | {"slurm": {"usd_per_gpu_hour": 3.6}})
    assert "Ready: slurm/lab/gpu." in user.orch("doctor", recipe)

    # Two runs get n1's GPUs, and the third waits.
    launches = {}
    for run in ("a", "b"):
        launches[run] = user.start("launch", recipe, "--name", run, "--yes")
        jobs.await_steps(lab, run, 1)
    launches["c"] = user.start("launch", recipe, "--name", "c", "--yes")
    launches["c"].until(lambda: "other jobs have the GPUs" in launches["c"].output, "the reason for the wait")
    waiting = user.json("status", "c")
    assert (waiting["state"], waiting["spent_usd"]) == ("queued", 0) and "Resources" in waiting["queue_reason"]
    assert "has no allocation yet" in user.orch("ssh", "c", code=1)
    assert user.json("cancel", "c")["spent_usd"] == 0
    assert "n1 1 train.py" in user.orch("ssh", "b", "--", 'echo "$(hostname) $CUDA_VISIBLE_DEVICES $(ls)"')

    # A run that is cancelled saves first, and pays a tenth of a cent for each second of its allocation.
    cancelled, beat = user.json("cancel", "a"), jobs.heartbeat(lab, "a", 1)
    assert cancelled["state"] == "cancelled" and cancelled["checkpoint_step"] == cancelled["step"] > 0
    allocated_s = beat["at"] - beat["started_at"] + beat["stages"]["installing"]
    assert user.json("cost", "a")["total_usd"] == pytest.approx(allocated_s / 1000, abs=1e-3)

    # A job that someone cancels at the cluster is not submitted again.
    slurm.run("scancel --user=me")
    assert "Someone cancelled" in launches["b"].finish(1).output
    assert not slurm.leftovers()

    failed = user.json("launch", recipe, "--name", "d", "--yes", "--set", "command=exit 3", code=1)
    assert failed["state"] == "failed" and not slurm.leftovers()

    # The launcher and the worker crash at once. One job goes on, and another waits.
    crashing = slurm.let_in(new_user(providers=()))
    crashing.orch("launch", recipe, "--name", "e", "--yes", "--detach")
    jobs.await_steps(lab, "e", 1)
    crashing.orch("launch", recipe, "--name", "f", "--yes", "--detach", "--set", "compute.nodes=2")
    crashing.laptop.shut_down()
    run_on(slurm.hosts["n1"], "kill -KILL $(pgrep -u me -f 'trainers.worker.allocatio[n]')")
    jobs.await_steps(lab, "e", 2)
    until(lambda: user.json("status", "f")["supervisor"] == "dead", "the lease to expire")
    jobs.assert_gc_removes_only_the_orphan(lab, user, "f")
    assert len(slurm.my_jobs()) == 1 and user.json("cancel", "e")["checkpoint_step"] > 0
    assert not slurm.leftovers()
    assert slurm.field(neighbour, "JobState") == "RUNNING" and slurm.field(neighbour, "Restarts") == "0"


def test_real_slurm_holds_a_run_until_its_deadline_needs_the_cloud(lab, new_user, tmp_path):
    slurm = Slurm(lab)
    user = slurm.let_in(new_user(providers=("verda",)))
    neighbour = slurm.neighbours_job(*ALL_GPUS)
    compute = {"providers": ["slurm", "verda"], "gpus": ["H100:1", "L40S:1"]}
    recipe = jobs.write_counter_recipe(tmp_path, compute, last=1, limits={"deadline": "14m", "budget_usd": 5})
    launch = user.start("launch", recipe, "--yes", "--json")
    status = launch.json()

    assert "the run waits in its queue for as long as limits.deadline allows" in " ".join(launch.output.split())
    waited, rented = status["attempts"]
    assert (waited["provider"], waited["ended"]) == ("slurm", "moved")
    assert (rented["provider"], rented["ended"]) == ("verda", "succeeded")
    # The plan allows two starts of five minutes, and 1.4 times the 72 s of work.
    (machine,) = lab.created()
    assert status["created_at"] + 14 * 60 - 2 * 300 - 1.4 * 72 <= machine.created_at
    assert time.time() < status["created_at"] + 14 * 60 and status["spent_usd"] < 5
    assert not slurm.leftovers() and not lab.listed() and slurm.field(neighbour, "JobState") == "RUNNING"


def test_real_slurm_gets_a_run_back_from_the_cloud_once_it_has_room(lab, new_user, tmp_path):
    slurm = Slurm(lab)
    user = slurm.let_in(new_user(providers=("verda",)))
    compute = {"providers": ["slurm", "verda"], "gpus": ["H100:1", "L40S:1"], "hours": 3}
    recipe = jobs.write_counter_recipe(tmp_path, compute, last=2)
    neighbour = slurm.neighbours_job(*ALL_GPUS)
    on_the_cloud = user.start("launch", recipe, "--yes", "--provider", "verda")
    on_the_cloud.until(lambda: "Started." in on_the_cloud.output, "the rented machine")
    on_the_cloud.interrupt()
    launch = user.start("resume", "own", "--provider", "slurm,verda", "--json")
    launch.until(lambda: "other jobs have the GPUs" in launch.output, "the standby")
    assert "waiting for 1x H100" in " ".join(user.orch("status", "own").split())
    slurm.run(f"scancel {neighbour}")

    rented, back = launch.json()["attempts"]
    assert (rented["provider"], rented["ended"], back["provider"]) == ("verda", "moved", "slurm")
    assert back["from_step"] == rented["to_step"] > 0
    assert not slurm.leftovers() and not lab.listed()


def test_real_slurm_needs_no_bucket_for_a_user_on_its_login_node(lab, tiny_model):
    slurm = Slurm(lab)
    user = slurm.user_at_login_node()
    subprocess.run(["cp", "-r", tiny_model, slurm.home / "model"], check=True)
    recipe = jobs.write_training_recipe(slurm.home, slurm.home / "model", ON_SLURM)
    subprocess.run(["chown", "-R", "4321:4321", slurm.home], check=True)
    user.laptop.env["AWS_SECRET_ACCESS_KEY"] = "a-key-in-the-users-shell"
    launch = user.start("launch", recipe, "--set", "train.steps=40", "--json")
    launch.until(slurm.my_jobs, "the job")
    assert not leaks.in_files(slurm.login.path("/run/slurm-state"), [user.laptop.env.pop("AWS_SECRET_ACCESS_KEY")])
    assert (launch.json()["state"], slurm.leftovers()) == ("succeeded", [])
    user.orch("export", "tiny", "out")
    assert (slurm.home / "out/adapter_model.safetensors").exists() and (slurm.home / "orch-runs/tiny").is_dir()

    # A job that uses the result goes to the cluster too.
    answering = user.start(
        "generate", "tiny", "sums.jsonl", "--out", "answers.jsonl", "--max-new-tokens", "2", "--json"
    )
    assert answering.json()["rows"] == 64 and "at slurm/lab/gpu" in answering.output


def test_real_slurm_nodes_need_no_internet(lab, new_user, tiny_model, tmp_path):
    bare = lab.make_bare(wheelhouse())
    bare.hub.push("lab/tiny", {path.name: path.read_bytes() for path in tiny_model.iterdir()})
    slurm = Slurm(lab)
    for node in NODES:
        for url in (URL, bare.hub.url):
            slurm.hosts[node].ip(f"rule add ipproto tcp dport {url.rpartition(':')[2]} prohibit")
    user = slurm.let_in(new_user(providers=()))
    compute = ON_SLURM | {"nodes": 1, "slurm": {"driver": 580}}
    recipe = jobs.write_training_recipe(tmp_path, "lab/tiny", compute)
    assert user.json("launch", recipe, "--set", "train.steps=4")["state"] == "succeeded"
    assert list(slurm.home.glob(".orch-guest/envs/*/lib/*/site-packages/torch"))

    recipe = jobs.write_counter_recipe(tmp_path, compute, requirements="needs.txt", command="python -c 'import uv'")
    (tmp_path / "project/needs.txt").write_text("uv\n")
    assert user.json("launch", recipe)["state"] == "succeeded"
    assert not slurm.leftovers()


@pytest.mark.parametrize("cloud", [{"MINIO_STS_DURATION": "15m"}], indirect=True)  # MinIO allows no shorter lifetime.
def test_real_slurm_starts_a_job_whose_first_key_has_expired_in_the_queue(cloud, lab, new_user, tmp_path):
    slurm = Slurm(lab)
    user = slurm.let_in(new_user(providers=()))
    neighbour = slurm.neighbours_job(*ALL_GPUS)
    launch = user.start("launch", jobs.write_counter_recipe(tmp_path, ON_SLURM, last=1), "--json")
    launch.until(slurm.my_jobs, "the job")
    (secrets,) = slurm.home.glob(".orch-guest/machines/*/secrets.sh")
    variable = re.search(f"{temporary_keys.KEYS_VARIABLE}=([^'\n]+)", secrets.read_text())[1]
    first_key = temporary_keys.newest_keys(variable, "").keys[0]
    assert not lab.refuses(first_key, "get_object", Key="runs/own/run.json")
    until(lambda: time.sleep(10) or lab.refuses(first_key, "get_object", Key="runs/own/run.json"), "its key to expire")
    slurm.run(f"scancel {neighbour}")
    assert [attempt["ended"] for attempt in launch.json()["attempts"]] == ["succeeded"]
