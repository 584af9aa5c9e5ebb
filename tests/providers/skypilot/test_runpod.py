"""Tests RunPod with its GraphQL API retired, through SkyPilot's own provisioning layer."""

import os
import re
import shlex
import signal
import subprocess
import time

import pytest

from orchestrator.providers.bootstrap import watchdog
from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.providers.skypilot import failures, sdk
from orchestrator.providers.skypilot.accounts import ready_providers
from orchestrator.runs.records.offers import Offer
from tests.cloud.catalog import Listing
from tests.providers.skypilot import fake_providers
from tests.providers.skypilot.fake_providers import CLUSTER, NAME

pytestmark = pytest.mark.slow
PUBLIC_KEY = "ssh-ed25519 public"


@pytest.fixture
def runpod(home, monkeypatch):
    with fake_providers.runpod(home, monkeypatch) as account:
        yield account


def rent(runpod, instance_type="1x_L40S_SECURE", cluster=CLUSTER, **settings):
    node = {"InstanceType": instance_type, "DiskSize": 80, "ImageId": "me/image:1", "PublicKey": PUBLIC_KEY}
    node |= {"Preemptible": False, "BidPerGPU": 1}
    record = fake_providers.provision("runpod", "US", node, cluster, availability_zone="US-KS-2,US-TX-3", **settings)
    return next(instance for instance in runpod.instances if instance.id == record.head_instance_id)


def refusal(runpod, *arguments):
    """Tries to rent a pod, which must fail, and returns the failure as orch classifies it."""
    with pytest.raises(Exception, match="RunPod") as raised:
        rent(runpod, *arguments)
    return failures.classify_launch_failure(Offer(provider="runpod"), [f"{raised.typename}: {raised.value}"])


def test_the_key_is_checked_without_graphql(runpod, monkeypatch):
    assert ready_providers(["runpod"]).ready == ["runpod"]
    monkeypatch.setattr("runpod.api_key", "revoked")
    assert "401: Unauthorized" in ready_providers(["runpod"]).problems["runpod"]


@pytest.mark.parametrize("instance_type", ["1x_L40S_SECURE", "cpu3g-4-16"])
def test_a_pod_is_made_described_and_deleted_without_graphql(runpod, monkeypatch, instance_type):
    sky = sdk.load()
    monkeypatch.setattr(sky.authentication, "configure_ssh_info", lambda config: config)
    sky.authentication.setup_runpod_authentication({"cluster_name": CLUSTER})
    monkeypatch.setattr("orchestrator.providers.skypilot.pods._POLL_S", 0.05)
    runpod.boot_s = 0.2
    pod = rent(runpod, instance_type)
    assert (pod.name, pod.host.public_key, pod.request["disk"]) == (f"{CLUSTER}-head", PUBLIC_KEY, 80)
    assert rent(runpod, instance_type) is pod

    info = sky.provision.get_cluster_info("runpod", "US", CLUSTER, provider_config={})
    assert (info.get_feasible_ips(), info.get_ssh_ports()) == (["192.0.2.1"], [22])
    assert info.custom_ray_options == {"num-cpus": "2"}
    assert sky.provision.query_instances("runpod", NAME, CLUSTER, {}) == {pod.id: (sky.ClusterStatus.UP, None)}
    sky.provision.terminate_instances(provider_name="runpod", cluster_name_on_cloud=CLUSTER, provider_config={})
    assert not runpod.listed()


def test_the_users_own_clusters_keep_skypilots_provisioner(runpod):
    runpod.graphql_retired = False
    node = {"InstanceType": "1x_L40S_SECURE", "DiskSize": 80, "ImageId": "me/image:1", "PublicKey": PUBLIC_KEY}
    fake_providers.provision(
        "runpod", "US", node | {"Preemptible": False, "BidPerGPU": 1}, "theirs", availability_zone="US-TX-3"
    )
    assert runpod.instances[0].request["containerDiskInGb"] == 80


@pytest.mark.parametrize(
    ("name", "listed_as", "cuda"),
    [
        ("B200", "B200", "13.0"),
        ("RTX5090", "GeForce RTX 5090", "13.0"),
        ("RTXPRO6000", "RTX PRO 6000 Blackwell Server Edition", "13.0"),
        ("RTX5000-Ada", "RTX 5000 Ada Generation", "12.0"),
        ("H100-SXM", "H100 80GB HBM3", "12.0"),
        ("MI300X", "AMD Instinct MI300X OAM", None),
    ],
)
def test_a_host_whose_driver_is_too_old_for_the_gpu_is_not_rented(runpod, monkeypatch, name, listed_as, cuda):
    monkeypatch.setattr(type(runpod), "listings", [Listing("runpod", name, listed_as, "US", "US-TX-3", 2.0)])
    runpod.cuda_version = "12.8"
    if cuda == "13.0":
        assert refusal(runpod, f"2x_{name}_SECURE").kind == "capacity"
        assert not runpod.instances
        runpod.cuda_version = "13.0"
    gpu_request = rent(runpod, f"2x_{name}_SECURE").request["gpu"]
    assert (gpu_request["count"], gpu_request.get("minCudaVersion")) == (2, cuda)


@pytest.mark.parametrize(
    ("fault", "kind", "unconfirmed"),
    [
        ({"capacity": False}, "capacity", False),
        ({"refusal": "Your account balance is too low to rent a pod."}, "quota", False),
        ({"api_key": "another"}, "credentials", False),
        ({"refusal": "Something broke."}, "unknown", True),
    ],
)
def test_refusals_of_the_rest_api_are_classified(runpod, fault, kind, unconfirmed):
    vars(runpod).update(fault)
    error = refusal(runpod)
    assert (error.kind, error.unconfirmed) == (kind, unconfirmed)


@pytest.mark.parametrize("vanish", [True, False])
def test_a_pod_that_is_lost_while_it_starts_is_not_waited_for(runpod, monkeypatch, vanish):
    monkeypatch.setattr(runpod, "_start", lambda pod, _: monkeypatch.setattr(time, "sleep", lambda _: lose(pod)))

    def lose(pod):
        runpod.preempt(pod, vanish=vanish)

    assert refusal(runpod).kind == "capacity"


def test_a_private_images_login_is_used_and_goes_with_the_pod(runpod):
    pod = rent(runpod, docker_login_config={"username": "me", "password": "word", "server": "registry.test"})
    assert pod.request["image"] == "registry.test/me/image:1"
    assert runpod.registries[pod.request["registry"]]["password"] == "word"
    sdk.load().provision.terminate_instances("runpod", CLUSTER, {})
    assert not runpod.registries


@pytest.mark.parametrize("inherited", [False, True])
def test_least_privilege_a_pod_deletes_itself_with_its_own_key(runpod, home, monkeypatch, inherited):
    own_pod, sibling = (runpod.create(f"{name}-head", runpod.listings[0]) for name in (CLUSTER, "sibling"))
    monkeypatch.setattr("runpod.api_key", None)  # The account's key is not on the machine.
    fake_providers.on_machine(home)
    if inherited:
        for name, value in own_pod.host.settings.items():
            monkeypatch.setenv(name, value)
    else:
        (home / "environ").write_text("".join(f"{name}={value}\0" for name, value in own_pod.host.settings.items()))
        monkeypatch.setattr("orchestrator.providers.bootstrap.identity.FIRST_PROCESS_ENV", home / "environ")
    assert watchdog.self_check_problem("runpod") is None
    api, cluster = watchdog.own_machine("runpod")
    api.delete(cluster)
    assert runpod.listed() == [sibling]


def stub(folder, name, script):
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    ("process", "stays"),
    [("sshd\0-D", False), ("python\0-m\0machine.watchdog", True), ("bash\0/code/bootstrap/in_use.sh\0007", True)],
)
def test_least_privilege_a_pod_with_no_watchdog_and_no_job_still_ends(runpod, tmp_path, process, stays):
    pod = runpod.create(f"{CLUSTER}-head", runpod.listings[0])
    fake_providers.write_key(tmp_path, "proc/7/cmdline", process)
    # This ends the backstop after 15 checks.
    stub(tmp_path, "sleep", 'echo >>looks; [ "$(wc -l <looks)" -le 15 ] || kill $PPID')
    env = os.environ | pod.host.settings | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    backstop = ["bash", MACHINE_FILES / "pod_backstop.sh", tmp_path / "proc"]
    assert subprocess.run(backstop, env=env, cwd=tmp_path, timeout=60).returncode == -signal.SIGTERM
    assert bool(runpod.listed()) == stays


def test_the_start_command_lets_the_key_in_and_then_starts_the_ssh_server(runpod, home, tmp_path):
    shell, flag, script = shlex.split(rent(runpod).request["args"])
    unpack, _ = script.replace("/tmp/", f"{tmp_path}/").rsplit("; ", 1)
    subprocess.run([shell, flag, unpack], check=True)
    assert (tmp_path / "pod_backstop.sh").read_bytes() == (MACHINE_FILES / "pod_backstop.sh").read_bytes()
    # As the user is not root, every step that would change this computer goes to `sudo`.
    stub(tmp_path, "id", "echo 1000")
    stub(tmp_path, "sudo", 'echo "$* $(cat ~/.ssh/authorized_keys 2>/dev/null | xargs)"')
    env = {"HOME": str(home), "PATH": f"{tmp_path}:/usr/bin:/bin", "PUBLIC_KEY": PUBLIC_KEY}
    steps = subprocess.check_output(["bash", tmp_path / "pod_ssh.sh"], env=env, text=True)
    assert re.search(rf"install --yes openssh-server rsync.*service ssh restart {PUBLIC_KEY}\n$", steps, re.DOTALL)
