"""Tests runs on a real Kubernetes, as a user who may edit one namespace and shares it with a neighbour."""

import json

import pytest

from tests.cloud import leaks
from tests.cloud.test_serving import count_reply_tokens, wait_for_server
from tests.cloud.user import WAIT_TIMEOUT_S, until
from tests.clusters import jobs
from tests.clusters.kubernetes import GPUS, IMAGE, Kubernetes

pytestmark = [pytest.mark.cloud, pytest.mark.long, pytest.mark.timeout(2 * WAIT_TIMEOUT_S)]

ON_KUBERNETES = {"providers": ["kubernetes"], "kubernetes": {"image": IMAGE}}


@pytest.mark.end_to_end
def test_real_kubernetes_carries_a_run_over_an_eviction_and_a_deleted_pod(lab, new_user, tmp_path):
    cluster = Kubernetes(lab)
    user = cluster.let_in(new_user(providers=()))
    is_untouched = cluster.neighbours_pod("theirs", GPUS - 1)
    recipe = jobs.write_counter_recipe(tmp_path, ON_KUBERNETES, last=3, secrets=["MY_TOKEN"])
    user.laptop.env["MY_TOKEN"] = token = "a-token-of-the-runs"
    launch = user.start("launch", recipe, "--json")

    launch.until(cluster.my_pods, "the pod")
    jobs.await_steps(lab, "own", 1)
    assert f"{token} train.py" in user.orch("ssh", "own", "--", "echo $MY_TOKEN $(ls)")
    secrets = [token, lab.bucket_settings["ORCH_STORE_SECRET_ACCESS_KEY"], "ORCH_STORE_SESSION_TOKEN"]
    assert not [secret for secret in secrets if secret in json.dumps(cluster.items("jobs,pods"))]
    assert not leaks.in_command_lines(lab, secrets)
    cluster.evict(*cluster.my_pods())
    jobs.await_steps(lab, "own", 2)
    cluster.run(f"kubectl -n team delete pod {cluster.my_pods()[0]}")

    jobs.assert_no_step_was_lost(launch.json(), ["preempted", "preempted", "succeeded"])
    assert not cluster.leftovers() and is_untouched()


def test_real_kubernetes_gives_two_pods_the_unbroken_bits_with_the_launcher_gone(lab, new_user, tiny_model, tmp_path):
    cluster = Kubernetes(lab)
    launcher, user = (cluster.let_in(new_user(providers=())) for _ in range(2))
    recipe = jobs.write_training_recipe(tmp_path, tiny_model, ON_KUBERNETES)
    launcher.python = jobs.install_slow_orch(tmp_path, slow_attempts=2)
    launcher.orch("launch", recipe, "--detach")
    launcher.laptop.shut_down()

    jobs.await_steps(lab, "tiny", 1)
    cluster.evict(cluster.my_pods()[1])
    jobs.await_steps(lab, "tiny", 2)
    cluster.run(f"kubectl -n team delete pod {cluster.my_pods()[0]}")
    assert jobs.await_outcome(lab, "tiny", 3)["kind"] == "succeeded"

    unbroken = user.json("launch", recipe, "--name", "unbroken")
    assert [(attempt["ranks"], attempt["to_step"]) for attempt in unbroken["attempts"]] == [(2, jobs.STEPS)]
    until(lambda: not cluster.leftovers(), "Kubernetes to remove the ended job")
    jobs.assert_no_step_was_lost(user.json("status", "tiny"), ["preempted", "preempted", "succeeded"])
    jobs.assert_same_bits(user, tmp_path, "tiny", "unbroken")


def test_real_kubernetes_is_left_clean_after_a_cancel_a_failure_and_a_crash(lab, new_user, tmp_path):
    cluster = Kubernetes(lab)
    user = cluster.let_in(new_user(providers=()))
    is_untouched = cluster.neighbours_pod("theirs", GPUS - 1)
    recipe = jobs.write_counter_recipe(tmp_path, ON_KUBERNETES)
    assert "Ready: kubernetes/company/team." in user.orch("doctor", recipe)
    refusal = user.orch("launch", recipe, "--set", "compute.kubernetes.namespace=default", code=1)
    assert "In the namespace default you may not create jobs" in " ".join(refusal.split())

    cluster.run("kubectl -n team create quota gpus --hard=requests.nvidia.com/gpu=2,limits.memory=1Gi")
    plan = user.orch("plan", recipe, "--set", "compute.gpus=H100:4", code=1)
    assert "fits nothing in your cluster" in plan and "1x H100" in user.orch("plan", recipe)
    cluster.run("kubectl -n team delete quota gpus && kubectl delete clusterrolebinding see-nodes")
    assert "You may not list its nodes" in user.orch("plan", recipe, code=1)
    assert "1x H100" in user.orch("plan", recipe, "--set", "compute.kubernetes.gpu=H100:8")
    cluster.run("kubectl create clusterrolebinding see-nodes --clusterrole=see-nodes --user=me")

    # One run gets the last GPU, one waits for it, and one waits for its queue.
    user.start("launch", recipe, "--name", "a")
    jobs.await_steps(lab, "a", 1)
    for run, sets, reason in (
        ("b", (), "Insufficient nvidia.com/gpu"),
        ("c", ("--set", "compute.kubernetes.queue=batch"), "the queue batch has not admitted it"),
    ):
        launch = user.start("launch", recipe, "--name", run, *sets)
        launch.until(lambda launch=launch, reason=reason: reason in " ".join(launch.output.split()), "the reason")
        assert user.json("status", run)["state"] == "queued"
        assert user.json("cancel", run)["state"] == "cancelled"
    cancelled = user.json("cancel", "a")
    assert cancelled["checkpoint_step"] == cancelled["step"] > 0 and not cluster.leftovers()

    failed = user.json("launch", recipe, "--name", "d", "--set", "command=exit 3", code=1)
    assert failed["state"] == "failed" and not cluster.leftovers()
    failed = user.json("launch", recipe, "--name", "e", "--set", "compute.kubernetes.image=NO/IMAGE", code=1)
    assert "Its pod cannot start" in failed["message"] and not cluster.leftovers()

    # A worker is killed with no time to save, and then the launcher crashes while another of its runs waits.
    crashing = cluster.let_in(new_user(providers=()))
    crashing.orch("launch", recipe, "--name", "f", "--detach")
    jobs.await_steps(lab, "f", 1)
    cluster.run("kill -KILL $(pgrep -f 'trainers.worker.allocatio[n]')")
    jobs.await_steps(lab, "f", 2)
    crashing.orch("launch", recipe, "--name", "g", "--detach")
    crashing.laptop.shut_down()
    until(lambda: user.json("status", "g")["supervisor"] == "dead", "the lease to expire")
    assert "Insufficient nvidia.com/gpu" in user.json("status", "g")["queue_reason"]
    jobs.assert_gc_removes_only_the_orphan(lab, user, "g")
    assert user.json("cancel", "f")["checkpoint_step"] > 0
    assert not cluster.leftovers() and is_untouched()


def test_real_kubernetes_trains_and_serves_from_a_folder_on_a_volume(lab, new_user, tiny_model, tmp_path):
    cluster = Kubernetes(lab, shared=[tmp_path])
    # This test's user is root, whose pods the `restricted` standard would refuse.
    cluster.run("kubectl label --overwrite namespace team pod-security.kubernetes.io/enforce=baseline")
    size = {"accessModes": ["ReadWriteMany"], "storageClassName": "lab"}
    volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(tmp_path)}}
    claim = size | {"resources": {"requests": {"storage": "1Gi"}}}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        cluster.create({"apiVersion": "v1", "kind": kind, "metadata": {"name": "lab"}, "spec": spec})
    user = cluster.let_in(new_user(providers=()))
    user.laptop.env["ORCH_STORE"] = str(tmp_path / "runs")
    settings = {"image": IMAGE, "volumes": {str(tmp_path): "lab"}, "folder": str(tmp_path / "cache")}
    recipe = jobs.write_training_recipe(tmp_path, tiny_model, {"nodes": 1, "kubernetes": settings})
    assert user.json("launch", recipe, "--set", "train.steps=4", "--set", "method=full")["state"] == "succeeded"
    assert (tmp_path / "cache/.orch-guest/home").is_dir() and not lab.objects()

    serve = user.start("serve", "tiny", "--idle-minutes", "0.5", "--json")
    assert count_reply_tokens(user, wait_for_server(serve)) > 0
    assert "at kubernetes/company/team" in serve.finish().output and not cluster.leftovers()
