"""Tests own hosts with a fake `ssh` that runs its command on this computer; the test cloud has the real one."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from orch import api
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.planning.history.measurements import Measurement, save_measurement
from orchestrator.planning.job import describe_job
from orchestrator.planning.market.offers import open_market
from orchestrator.providers.base import ProviderError
from orchestrator.providers.hosts import connection, guest
from orchestrator.providers.hosts.provider import offers_at
from orchestrator.providers.registry import with_provider
from orchestrator.recipe.load import load_recipe
from orchestrator.recipe.schema import Compute
from orchestrator.storage.open import open_store
from tests import fake_gpus, s3
from tests.cli.script_run import ScriptRun
from tests.fake_gpus import gpu
from tests.support import orch, orch_json, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a host runs Linux")

SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
[ "$2" = me@box ] || { echo "ssh: Could not resolve hostname $2: Name or service not known" >&2; exit 255; }
cd 'FOLDER' && exec env -i HOME="$PWD" PATH="$PATH" ORCH_ALLOW_CPU=1 AWS_EC2_METADATA_DISABLED=true sh -c "$3"
"""
PRICES = "provider,gpu,gpu_count,on_demand_usd_h,spot_usd_h\nverda,H100,1,3.0,1.5\n"


class Box:
    """The fake host `me@box`, which is a home folder with a fake `ssh` and `nvidia-smi`."""

    def __init__(self, folder):
        self.home, self._table, self.tools = folder / "home", folder / "gpus", folder / "bin"
        for directory in (self.home, self.tools):
            directory.mkdir()
        for name, text in (
            ("ssh", SSH.replace("FOLDER", str(self.home))),
            ("nvidia-smi", fake_gpus.program(self._table)),
        ):
            (self.tools / name).write_text(text)
            (self.tools / name).chmod(0o755)
        self.set_gpus(gpu())

    def set_gpus(self, *gpus):
        """Sets the GPUs that the host's `nvidia-smi` reports."""
        self._table.write_text(fake_gpus.table(gpus))


@pytest.fixture
def box(tmp_path, monkeypatch):
    fake_host = Box(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([str(fake_host.tools), os.path.dirname(sys.executable), os.defpath]))
    monkeypatch.setenv("HOME", str(tmp_path))
    return fake_host


@pytest.fixture
def plan(box, tmp_path):
    """Returns a function that plans a 7B job for the box and for Verda, with its arguments applied as `--set` would."""
    (tmp_path / "prices.csv").write_text(PRICES)
    (tmp_path / "rows.jsonl").write_text((json.dumps({"text": "word " * 400}) + "\n") * 20)
    recipe = {"model": "meta-llama/Llama-2-7b-hf", "data": {"path": "rows.jsonl"}, "train": {"steps": 1000}}
    (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"compute": {"hosts": ["me@box"], "providers": ["verda"]}}))
    return lambda *sets, **more: api.plan(tmp_path / "r.yaml", sets=sets, prices=tmp_path / "prices.csv", **more)


def places(planned):
    """Returns the provider, the GPU and the GPU count of each candidate in a plan, best first."""
    return [(candidate["provider"], candidate["gpu"], candidate["gpu_count"]) for candidate in planned["options"]]


def test_a_host_is_planned_before_the_clouds_offers_and_the_survey_writes_nothing(plan, box):
    best, *others = plan()["options"]
    assert (best["region"], best["gpu"], best["usd_per_hour"], best["why"]) == (
        "me@box",
        "RTX4090",
        0,
        "your own machine",
    )
    assert {candidate["provider"] for candidate in others} == {"verda"}
    assert places(plan(provider="host")) == [("host", "RTX4090", 1)]
    assert {place[0] for place in places(plan(provider="verda"))} == {"verda"}
    assert not list(box.home.iterdir())


def test_only_a_hosts_free_gpus_are_planned(plan, box):
    box.set_gpus(gpu(), gpu(used=9000), gpu(percent=99), gpu(used=900))
    assert [place[2] for place in places(plan(provider="host"))] == [2, 1]
    assert [
        place[2] for place in places(plan("compute.hosts=[{address: me@box, devices: [1, 3]}]", provider="host"))
    ] == [1]
    box.set_gpus(gpu(used=9000))
    assert places(plan())[0][0] == "verda" and "The GPUs of me@box are busy now." in plan()["notes"]
    assert "The run waits for them" in " ".join(plan(provider="host")["notes"])


def test_a_card_that_no_cloud_rents_is_planned_by_its_memory(plan, box):
    box.set_gpus(gpu("NVIDIA GeForce RTX 3060", 12288, capability=8.6))
    assert any(note.startswith("Left out me@box: on 1x RTX3060 the job needs") for note in plan()["notes"])
    assert "--set method=qlora: fits 1x RTX3060" in plan(provider="host")["error"]
    assert places(plan("method=qlora", "compute.gpus=RTX3060,H100"))[0] == ("host", "RTX3060", 1)
    box.set_gpus(gpu("NVIDIA GeForce RTX 2080 Ti", 11264, capability=7.5))
    assert plan("method=qlora")["options"][0]["settings"]["precision"] == "fp16"


@pytest.mark.parametrize(
    ("setting", "note"),
    [
        ("compute.hosts=me@bax", "Left out me@bax: ssh: Could not resolve hostname me@bax"),
        ("compute.hosts=[{address: me@box, devices: [3]}]", "`devices` names GPU 3, but it has only 0."),
        (
            "compute.hosts=[{address: me@box, folder: /no/such}]",
            "/no/such is not a folder that this user can write in.",
        ),
        ("compute.gpus=H100", "compute.gpus does not name its GPUs. To use them, add RTX4090 there."),
    ],
)
def test_a_host_that_is_left_out_is_named_with_the_reason(plan, setting, note):
    planned = plan(setting)
    assert note in " ".join(planned["notes"]) and places(planned)[0][0] == "verda"


@pytest.mark.parametrize(
    ("card", "note"),
    [
        (gpu(driver="470.256.02"), "Its NVIDIA driver is 470.256.02, and torch needs 525 or later."),
        (gpu("NVIDIA A100-SXM4-80GB", 81920, percent="[N/A]", mig="Enabled"), "outside MIG mode"),
        (gpu("NVIDIA GB10", "[N/A]", "[N/A]"), "with memory of its own"),
    ],
)
def test_a_gpu_that_a_job_could_not_use_is_found_before_the_launch(plan, box, card, note):
    box.set_gpus(card)
    assert note in " ".join(plan()["notes"])


def test_a_driver_that_is_too_old_only_for_vllm_is_found_before_a_server_is_launched(plan, box):
    box.set_gpus(gpu(driver="570.86.15"))
    compute = Compute(providers=["host"], hosts=["me@box"])
    assert open_market(compute, None, to_rent=True).host_offers
    with pytest.raises(OrchError, match="me@box: its NVIDIA driver is 570, and vLLM needs 580 or later"):
        open_market(compute, None, to_rent=True, needs_cuda_13=True)


def test_a_host_that_cannot_install_packages_is_found_before_the_launch(plan, box, monkeypatch):
    (box.tools / "python3").write_text(f'#!/bin/sh\nexec {os.path.realpath(sys.executable)} -S "$@"\n')
    for name in ("sh", "env", "awk"):
        (box.tools / name).symlink_to(shutil.which(name))
    (box.tools / "python3").chmod(0o755)
    monkeypatch.setenv("PATH", str(box.tools))
    assert "neither uv nor pip" in " ".join(plan()["notes"])
    (box.home / ".local/bin").mkdir(parents=True)
    (box.home / ".local/bin/uv").symlink_to(box.tools / "sh")
    assert places(plan())[0][0] == "host"
    assert "the job needs g++" in " ".join(plan("train.compile=true")["notes"])


def test_a_workstation_card_is_known_by_its_full_name(plan, box):
    box.set_gpus(gpu("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 97887, capability=12.0))
    assert places(plan())[0] == ("host", "RTXPRO6000", 1)


def test_a_hosts_measured_speed_counts_for_that_host_alone(plan, box, tmp_path):
    box.set_gpus(gpu("NVIDIA H100 80GB HBM3", 81559, capability=9.0))
    store, recipe = open_store(str(tmp_path / "store")), load_recipe(tmp_path / "r.yaml")
    before = {candidate["provider"]: candidate["tokens_per_second"] for candidate in plan(store=store.url)["options"]}
    (offer,) = offers_at(recipe.compute.hosts[0])
    as_launched = describe_job(recipe, None).recipe
    save_measurement(store, as_launched, Measurement(offer=offer, run="earlier", tokens_per_second=100.0))
    after = {candidate["provider"]: candidate["tokens_per_second"] for candidate in plan(store=store.url)["options"]}
    assert after == {"host": pytest.approx(100), "verda": before["verda"]}


def test_the_files_of_another_host_in_a_shared_home_are_never_cleared(tmp_path):
    for name, host in (("orch-a-000001", socket.gethostname()), ("orch-a-000002", "another")):
        (bundle := tmp_path / "machines" / name).mkdir(parents=True)
        (bundle / "host").write_text(host)
        os.utime(bundle, (0, 0))
    guest._clear_left_behind(tmp_path / "machines")
    assert os.listdir(tmp_path / "machines") == ["orch-a-000002"]


def test_a_deadline_that_the_host_would_miss_sends_the_job_to_the_cloud(plan):
    hours = plan()["options"][0]["hours"]
    assert places(plan(f"limits.deadline={1.1 * hours:.3f}h"))[0][0] == "host"
    hurried = plan(f"limits.deadline={0.9 * hours:.3f}h")
    assert places(hurried)[0][0] == "verda" and "me@box is too slow for limits.deadline." in hurried["notes"]


def test_a_price_that_the_user_gives_is_weighed_against_the_clouds(plan):
    assert places(plan("compute.hosts=[{address: me@box, usd_per_hour: $0.05}]"))[0][0] == "host"
    assert places(plan("compute.hosts=[{address: me@box, usd_per_hour: 2}]"))[0][0] == "verda"


@pytest.mark.parametrize("address", ["-oProxyCommand=x", "me@box; ls", "$(x)@box", "me@-box", "ssh me@box", "box:0"])
def test_an_address_is_never_an_option_or_a_command(plan, address):
    with pytest.raises(InputError, match="must be HOST, USER@HOST or USER@HOST:PORT"):
        plan(f"compute.hosts={json.dumps([address])}")
    with pytest.raises(ProviderError):
        connection.ssh(address)


@pytest.mark.parametrize(
    ("address", "user", "name", "port"),
    [
        ("me@box", "me", "box", 22),
        ("a.b@10.0.0.7:2222", "a.b", "10.0.0.7", 2222),
        ("ssh://me@[::1]:23", "me", "::1", 23),
    ],
)
def test_the_real_ssh_reads_an_address_as_it_was_meant(address, user, name, port):
    config_lines = subprocess.check_output(
        connection.unattended_ssh(address, "-G", "-F", os.devnull), text=True
    ).splitlines()
    assert {f"user {user}", f"hostname {name}", f"port {port}", "stricthostkeychecking ask"} <= set(config_lines)


def test_mistakes_in_the_recipe_are_named(plan, tmp_path):
    with pytest.raises(InputError, match="Did you mean usd_per_hour"):
        plan("compute.hosts=[{address: me@box, usd_per_hours: 1}]")
    with pytest.raises(InputError, match="names none"):
        plan("compute.hosts=null", provider="host")
    assert not with_provider(load_recipe(tmp_path / "r.yaml"), "local").compute.hosts


@pytest.mark.slow
def test_a_priced_host_needs_confirmation_and_is_billed(box, tmp_path, s3_url, monkeypatch):
    s3.use_dedicated_key(monkeypatch)
    run = ScriptRun(tmp_path, s3_url)
    compute = {"hosts": [{"address": "me@box", "usd_per_hour": 3.6}], "gpus": ["RTX4090"], "hours": 0.1}
    launch = ["launch", run.recipe, "--set", f"compute={json.dumps(compute)}"]
    assert "Refusing to rent" in orch(*launch, code=2).stderr
    assert "devices" in orch(*launch, "--yes", "--set", "env.CUDA_VISIBLE_DEVICES=0", code=2).stderr
    try:
        orch(*launch, "--yes", "--detach")
        run.wait_at_gate()
        assert orch_json("cost", "--store", s3_url)["usd_per_hour_now"] == 3.6
        orch("ssh", "job", "--store", s3_url, "--", "sh", "-c", 'touch "$GATE"')
        wait_until(lambda: run.status()["state"] == "succeeded", "the end")
    finally:
        orch("cancel", "job", "--store", s3_url, "--now")
        run.close()
    assert 0 < orch_json("cost", "job", "--store", s3_url)["total_usd"] < 1
    assert not list((box.home / ".orch-guest/machines").iterdir())


@pytest.mark.long
def test_the_trials_of_a_sweep_take_turns_on_a_hosts_one_gpu(box, tmp_path, s3_url, monkeypatch):
    s3.use_dedicated_key(monkeypatch)
    alone = 'mkdir "$HOME/turn" && sleep 1 && rmdir "$HOME/turn"'
    recipe = {
        "command": alone + r""" && echo "{\"step\": 1, \"eval_loss\": $LOSS}" >> "$ORCH_METRICS_FILE" """,
        "compute": {"hosts": ["me@box"], "gpus": ["RTX4090"], "hours": 0.1},
        "sweep": {"parameters": {"env.LOSS": [2, 1]}, "parallel": 2},
    }
    (tmp_path / "work").mkdir()
    (tmp_path / "work/turns.yaml").write_text(json.dumps(recipe))
    sweep = orch_json("sweep", tmp_path / "work/turns.yaml", "--store", s3_url, "--provider", "host")
    assert [(trial["state"], trial["eval_loss"]) for trial in sweep["trials"]] == [("succeeded", 1), ("succeeded", 2)]
