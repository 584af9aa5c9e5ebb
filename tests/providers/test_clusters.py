"""Reads what Slurm and Kubernetes say of their GPUs, in forms that the real test clusters do not have.

The samples are model-written, after the programs' documentation.
"""

import getpass
import math
import subprocess

import pytest

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.providers.base import ProviderError
from orchestrator.providers.clusters.kubernetes import manifests
from orchestrator.providers.clusters.kubernetes.nodes import GpuKind, gpu_nodes, parse_quantity
from orchestrator.providers.clusters.provider import ClusterRefusal
from orchestrator.providers.clusters.sizes import offers_of
from orchestrator.providers.clusters.slurm import login_node
from orchestrator.providers.clusters.slurm.partitions import parse_survey, parse_time_s
from orchestrator.providers.registry import Providers
from orchestrator.recipe.cluster_settings import Kubernetes
from orchestrator.recipe.load import override
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Offer, Queue

TEMPLATE = Offer(provider="slurm", region="lab", queue=Queue(address=""))
SURVEY = """me
orch:next
ClusterName             = big
KillWait                = 45 sec
orch:next
PartitionName=gpu Default=NO QoS=part GraceTime=0 MaxNodes=4 MaxTime=2-00:00:00 PriorityTier=1 State=UP
PartitionName=old Default=NO QoS=N/A GraceTime=120 MaxNodes=UNLIMITED MaxTime=UNLIMITED PriorityTier=1 State=DOWN
orch:next
gpu   |mix   |64 |512000|gpu:a100_80gb:4(S:0-1),tmp:9|gpu:a100_80gb:3(IDX:0-2),tmp:0|ib|
gpu   |alloc |64 |512000|gpu:a100_80gb:4(S:0-1)|gpu:a100_80gb:1(IDX:0)|ib|
gpu   |drain |64 |512000|gpu:a100_80gb:4(S:0-1)|gpu:a100_80gb:0(IDX:N/A)|ib|
gpu   |idle* |64 |512000|gpu:a100_80gb:4(S:0-1)|gpu:a100_80gb:0(IDX:N/A)|ib|
gpu   |idle~ |32 |1     |gpu:8|gpu:(null):2(IDX:0-1)|avx512,v100,v100-32gb|
gpu   |idle  |32 |256000|gpu:a100_1g.10gb:7|gpu:a100_1g.10gb:0|a100|
gpu   |idle  |32 |256000|gpu:2|gpu:0|(null)|
gpu   |idle  |32 |256000|(null)|(null)|(null)|
old   |idle  |32 |256000|gpu:t4:2|gpu:t4:0|(null)|
orch:next
part|1-00:00:00||||
normal|12:00:00||||cpu=16,gres/gpu=2,mem=1.50T
long||gres/gpu:a100_80gb=6|gres/gpu=3||
orch:next
lab|||normal||||
other|gpu|long|long,normal|04:00:00|||node=1
"""


def test_slurms_gpus_are_named_by_their_type_or_their_nodes_features_and_dead_nodes_are_left_out():
    cluster = parse_survey(SURVEY, None)
    (partition,) = cluster.partitions.values()
    assert (cluster.name, cluster.user, partition.grace_s, partition.max_nodes) == ("big", "me", 45, 4)
    assert {
        (kind.model, kind.gres, kind.constraint): [node[:4] for node in nodes]
        for kind, nodes in partition.nodes.items()
    } == {
        ("A100-80GB-SXM", "gpu:a100_80gb", ""): [(4, 1, 64, 500), (4, 0, 64, 500)],
        ("V100-32GB", "gpu", "v100-32gb"): [(8, 6, 32, None)],
        (None, "gpu:a100_1g.10gb", ""): [(7, 7, 32, 250)],
        (None, "gpu", ""): [(2, 2, 32, 250)],
    }
    assert "L40S" in {kind.model for kind in parse_survey(SURVEY, "l40s").partitions["gpu"].nodes}


@pytest.mark.parametrize(
    ("account", "qos", "hours", "sizes"),
    [
        ("lab", None, 12, {1: (8, 2), 2: (16, 1)}),
        ("lab", "long", 24, {1: (16, 2), 2: (32, 2), 3: (48, 2)}),
        ("other", None, 4, {1: (16, 1), 2: (32, 1), 3: (48, 1)}),
    ],
)
def test_no_offer_passes_a_limit_of_the_partition_the_qos_or_the_account(account, qos, hours, sizes):
    cluster = parse_survey(SURVEY, None)
    kind, nodes = next(iter((partition := cluster.partitions["gpu"]).nodes.items()))
    limits = cluster.limits(partition, kind, account, qos)
    offers = offers_of(TEMPLATE, nodes, limits.per_job, limits.per_node)
    assert limits.time_s == hours * 3600
    assert {offer.gpu_count: (offer.vcpus, offer.queue.nodes) for offer in offers} == sizes


def test_a_job_is_not_taken_for_gone_while_slurm_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".bash_profile").write_text(
        "scontrol() { echo ClusterName = lab; }; squeue() { echo Unable to contact slurm controller >&2; return 1; }"
    )
    (bundle := tmp_path / ".orch-guest/machines/orch-aaaaaa-bbbbbb").mkdir(parents=True)
    offer = TEMPLATE.replace(queue=Queue(address="", user=getpass.getuser(), folder="~"))
    with pytest.raises(ProviderError, match="Unable to contact"):
        Providers().named("slurm").remove(Machine(name=bundle.name, offer=offer, requested_at=0))
    assert bundle.exists()


def test_times_and_quantities():
    assert list(map(parse_time_s, ("1-02:03:04", "30:00", "UNLIMITED", ""))) == [93784, 1800, math.inf, math.inf]
    assert list(map(parse_quantity, ("500m", "2", "1Ki", "3G", "1e3", None))) == [0.5, 2, 1024, 3e9, 1000, 0]


def test_a_script_gets_any_bytes_and_its_failure_is_told_from_an_outage(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".bash_profile").write_text("echo Welcome; echo Quota low >&2; export SQUEUE_STATES=R")
    text = "a 'b' $(c) é\norch:end 1\n"
    assert (
        login_node.run_script("", f"{login_node.print_bytes(text.encode())}; echo ${{SQUEUE_STATES:-}}") == f"{text}\n"
    )
    with pytest.raises(ClusterRefusal, match=r"^Invalid account$"):
        login_node.run_script("", "echo Invalid account >&2; false; echo not reached")
    with pytest.raises(ProviderError) as outage:
        login_node.run_script("", "echo Unable to contact slurm controller >&2; false")
    assert not isinstance(outage.value, ClusterRefusal)
    prefix = login_node.shell_prefix("", 'exec "$@"', terminal=False)
    assert subprocess.check_output([*prefix, "printf '%s|' 'a b' c"], text=True).endswith("a b|c|")


def node(name, labels, taints=(), ready="True", resource="nvidia.com/gpu"):
    status = {"allocatable": {resource: "4", "cpu": "32", "memory": "256Gi"}}
    status["conditions"] = [{"type": "Ready", "status": ready}]
    spec = {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]}
    return {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def test_kubernetes_gpus_are_named_by_their_labels_and_other_peoples_nodes_are_left_out():
    product, gke = "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"
    nodes = [
        node("a", {product: "NVIDIA-A100-SXM4-80GB"}, ["nvidia.com/gpu"]),
        node("b", {gke: "nvidia-tesla-t4"}),
        node("c", {product: "NVIDIA-L4"}, ["team-x"]),
        node("d", {product: "NVIDIA-L4"}, ready="False"),
        node("e", {product: "Tesla-T4-SHARED", gke: "nvidia-tesla-t4"}),
        node("f", {}),
        node("g", {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}, resource="amd.com/gpu"),
    ]
    pods = [{"spec": {"nodeName": "a", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "3"}}}, {}]}}]
    by_kind, problems = gpu_nodes(nodes, pods, Kubernetes())
    assert {kind.model: [found.free_gpus for found in nodes] for kind, nodes in by_kind.items()} == {
        "A100-80GB-SXM": [1],
        "T4": [4],
        "MI300X": [4],
    }
    assert len(problems) == 3
    by_kind, _ = gpu_nodes(nodes, pods, Kubernetes(tolerations=["team-x"], gpu="H100:4"))
    assert {GpuKind("L4", product, "NVIDIA-L4"), GpuKind("H100-SXM")} <= by_kind.keys()


def test_a_large_bundle_is_split_into_secrets_that_kubernetes_accepts():
    archive = bytes(range(256)) * 9000
    files = [files for name, files in manifests.secret_contents("m", b"", archive).items() if name != "m"]
    assert all(sum(map(len, piece.values())) < 2**20 for piece in files)
    assert b"".join(content for _, content in sorted(item for piece in files for item in piece.items())) == archive


def chosen(*sets):
    compute = override(Recipe(name="run", command="true", compute={"gpus": ["H100"], "hours": 1}), sets).compute
    return list(Providers().chosen(compute))


def test_a_clusters_settings_name_it_unless_other_providers_are_named():
    assert chosen("compute.slurm.partition=a,b")[0].name == "slurm"
    assert not any(provider.capabilities.queued for provider in chosen("compute.slurm.qos=a", "compute.providers=aws"))
    with pytest.raises(InputError, match="Did you mean partition"):
        chosen("compute.slurm.partiton=a")
    with pytest.raises(InputError, match="must be long options"):
        chosen("compute.slurm.options=[script.sh]")


def test_pods_need_a_volume_for_a_folder(tmp_path):
    (provider,) = chosen("compute.providers=kubernetes", f"compute.kubernetes.volumes.{tmp_path}=claim")
    provider.check_folder_store(tmp_path / "runs")
    with pytest.raises(OrchError, match="Pods cannot see"):
        provider.check_folder_store(tmp_path.parent / "runs")
    with pytest.raises(InputError, match="in none of"):
        chosen("compute.kubernetes.folder=/data")
