"""Tests that an installed orch detaches, loses three machines, and finishes with the weights of an unbroken run."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from orchestrator.runs.records.machines import Timeouts
from orchestrator.storage import temporary_keys
from tests.cloud import leaks
from tests.cloud.aws_iam import USER_KEY_ID
from tests.cloud.computers import CHECKOUT
from tests.cloud.recipes import AWKWARD, write_command_recipe
from tests.cloud.user import WAIT_TIMEOUT_S, has_checkpoint, until
from tests.slow_training import slow_steps
from tests.tiny import write_tiny_recipe

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]

STEPS = 36
TOKEN = "token-'$(for)-this-run"
UNNAMED = "a-secret-that-the-recipe-does-not-name"


def copy_source(target):
    for name in ("orch", "orchestrator", "recipes", "trainers"):
        shutil.copytree(CHECKOUT / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt", "README.md"):
        shutil.copy(CHECKOUT / name, target)
    return target


def install(source, folder):
    """Installs orch in a new environment and returns its Python.

    The environment borrows this one's dependencies, but cannot see the checkout.
    """
    venv.create(folder)
    python = folder / "bin/python"
    (packages,) = folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    wheel = [*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", folder, source]
    subprocess.run(wheel, check=True)
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--target", packages, *folder.glob("*.whl")], check=True
    )
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output(
        [python, "-I", "-c", "import orchestrator; print(orchestrator.__file__)"], text=True
    )
    assert Path(where.strip()).is_relative_to(folder)
    return python


def real_model(folder):
    from huggingface_hub import snapshot_download

    return shutil.copytree(
        snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.*"]), folder
    )


@pytest.mark.long
def test_detached_with_least_privilege_a_run_survives_a_notice_a_shutdown_and_a_kill_with_the_same_weights(
    cloud, new_user, tmp_path
):
    user = new_user(providers=("aws", "verda", "runpod"))
    source = copy_source(tmp_path / "source")
    # Without these pauses, the job would end within the notice.
    slow_steps(source / "trainers/train/__init__.py", {1: 6, 2: 1, 3: 1})
    user.python = install(source, tmp_path / "installed")
    recipe = write_tiny_recipe(tmp_path, real_model(tmp_path / "model"))
    settings = json.loads(recipe.read_text()) | {
        "secrets": ["MY_TOKEN"],
        "data": {"path": "sums.jsonl", "seq_len": 48},
        "train": {"steps": STEPS, "batch_size": 2, "micro_batch_size": 2, "precision": "fp32", "learning_rate": 1e-3},
        "checkpoint": {"every_steps": 3},
        # With a higher rank, the egress of the checkpoints would make Verda cheaper than AWS.
        "lora": {"rank": 1, "dropout": 0.1},
    }
    recipe.write_text(json.dumps(settings))
    user.laptop.env |= {"MY_TOKEN": TOKEN, "OTHER_TOKEN": UNNAMED}
    bucket_key = cloud.bucket_settings["ORCH_STORE_SECRET_ACCESS_KEY"]
    provider_keys = [account.api_key for account in cloud.accounts]
    keys = [TOKEN, bucket_key, *provider_keys]
    cloud.aws.quotas["us-west-2", "L-3819A6DF"] = 0  # This is the quota of spot G and VT machines.
    cloud.aws.markup = 1.1  # The real spot price is a tenth above the one in SkyPilot's catalog.
    cloud.aws.iam.user_policy = json.loads(user.laptop.run(*user.program, "doctor", "--policy").stdout)

    unbroken = user.start("launch", recipe, "--name", "unbroken", "--provider", "local")
    launch_output = user.orch("launch", recipe, "--yes", "--detach")
    unbroken.finish()
    on_laptop = leaks.in_files(user.laptop.home, [TOKEN, bucket_key])
    user.laptop.shut_down()
    laptops_calls = sum(count for (key_id, *_), count in cloud.aws.calls.items() if key_id == USER_KEY_ID)
    on_command_lines = set()

    def worker_that_has_saved(attempt):
        def has_saved():
            on_command_lines.update(leaks.in_command_lines(cloud, keys))
            assert cloud.listed(), "The run has ended too soon."
            return has_checkpoint(cloud, "tiny", attempt)

        until(has_saved, f"a checkpoint of attempt {attempt}")
        return cloud.created()[attempt]

    first = worker_that_has_saved(1)
    cloud.aws.give_notice(first)
    environment = leaks.environment_of_worker(first)
    second = worker_that_has_saved(2)
    cloud.shut_down(second)
    third = worker_that_has_saved(3)
    cloud.aws.sold_out = {"us-east-1", "us-east-2"}
    cloud.preempt(third)
    until(lambda: not cloud.listed(), "every machine to be gone, including the supervisor's, which deletes itself")
    assert sum(count for (key_id, *_), count in cloud.aws.calls.items() if key_id == USER_KEY_ID) == laptops_calls

    user = new_user(providers=("aws", "verda", "runpod"))
    status = user.json("status", "tiny")
    assert (status["state"], status["step"]) == ("succeeded", STEPS)
    noticed, shut_down, killed, last = status["attempts"]
    assert [(attempt["provider"], attempt["spot"], attempt["ended"]) for attempt in status["attempts"]] == [
        *[("aws", True, "preempted")] * 3,  # The catalog's cheaper offers cannot really be rented.
        ("verda", True, "succeeded"),
    ]
    assert [attempt["region"] for attempt in (noticed, shut_down, last)] == ["us-east-1", "us-east-2", "FIN-03"]
    assert 3 < noticed["to_step"] == shut_down["from_step"] < shut_down["to_step"] == killed["from_step"]
    assert killed["from_step"] < last["from_step"] < STEPS
    assert first.usd_per_hour == pytest.approx(0.44)
    assert first.usd_per_hour <= first.max_usd_per_hour < first.listing.usd_per_hour
    assert int(first.request["BlockDeviceMapping.1.Ebs.VolumeSize"]) >= 60
    logs = user.orch("logs", "tiny")
    # After the notice and the shutdown, the worker saved and reported its stop.
    assert logs.count("Ended: stopped (") == 2
    events = (json.loads(cloud.read(key)) for key in cloud.objects("runs/tiny/events/"))
    event_text = " ".join(event.get("text", "") for event in events)
    notice, end, promotion = map(
        event_text.index, ("Preparing the next machine", "Attempt 1 was preempted", "prepared ahead")
    )
    assert notice < end < promotion
    assert f"Checkpoint at step {noticed['to_step']}." in event_text[notice:end]
    assert "Skipping spot G and VT machines at aws/us-west-2" in event_text
    assert '"All G and VT Spot Instance Requests" (L-3819A6DF)' in event_text
    assert "aws/us-east-1/use1-az6" in event_text
    assert "ap-east-1" not in event_text + launch_output
    assert len(cloud.created()) == 5
    assert not cloud.verda.disks

    adapters = []
    for run in ("tiny", "unbroken"):
        user.orch("export", run, tmp_path / run)
        adapters.append((tmp_path / run / "adapter_model.safetensors").read_bytes())
    assert adapters[0] == adapters[1]

    bill = user.json("cost", "tiny")
    machines_usd = bill["total_usd"] - bill["storage_usd"] - bill["transfer_usd"]
    print(f"bill {machines_usd:.5f}, invoice {cloud.invoice_usd():.5f}")
    # A machine that dies silently is billed until half a heartbeat interval after its last heartbeat, so the bill may
    # be off by that much either way.
    unknowable_usd = Timeouts().heartbeat_s / 2 / 3600 * third.usd_per_hour
    assert abs(machines_usd - cloud.invoice_usd()) <= 0.02 * cloud.invoice_usd() + unknowable_usd

    assert "MY_TOKEN" in launch_output  # The plan says what is sent.
    assert environment["MY_TOKEN"] == TOKEN
    assert not [secret for secret in (UNNAMED, bucket_key, *provider_keys) if secret in str(environment)]
    assert "PYTHONWARNINGS" not in environment  # SkyPilot sets it, and it would hide the job's warnings.
    assert not on_command_lines
    assert not leaks.in_bucket(cloud, keys)
    assert not any(key in launch_output + logs for key in keys)
    assert not on_laptop
    # A worker's disk has no secret but its own provider's key, and at AWS not even that.
    on_supervisor, *on_workers = (leaks.in_files(cloud.disk_of(instance), keys) for instance in cloud.created())
    assert on_workers == [[], [], [], ["home/.verda/config.json"]]
    assert not leaks.in_files(cloud.disk_of(cloud.created()[0]), [cloud.aws.api_key, cloud.lambda_.api_key])
    assert "home/.runpod/config.toml" in on_supervisor

    (key,) = temporary_keys.newest_keys(environment[temporary_keys.KEYS_VARIABLE], "").keys
    assert key.secret_key == environment["ORCH_STORE_SECRET_ACCESS_KEY"]
    assert not cloud.refuses(key, "get_object", Key="runs/tiny/run.json")
    assert cloud.refuses(key, "get_object", Key="runs/unbroken/run.json")
    assert cloud.refuses(key, "put_object", Key="runs/unbroken/cancel.json")
    assert cloud.refuses(key, "delete_object", Key="runs/unbroken/run.json")
    assert cloud.refuses(key, "list_objects_v2", Prefix="runs/")


@pytest.mark.long
def test_an_install_from_git_ships_itself_and_a_command_survives_a_preemption(cloud, user, tmp_path):
    source = copy_source(tmp_path / "source")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *arguments], check=True)
    user.python = install(f"git+{source.as_uri()}", tmp_path / "installed")

    launch = user.start("launch", write_command_recipe(tmp_path), "--yes", "--json")
    launch.until(lambda: has_checkpoint(cloud, "own"), "the script's save")
    cloud.preempt(cloud.listed()[0])

    assert [attempt["ended"] for attempt in launch.json()["attempts"]] == ["preempted", "succeeded"]
    assert f"resumed from step seven with {AWKWARD}" in user.orch("logs", "own")
    assert not cloud.listed()
