"""The whole path: an installed orch rents spot at AWS, loses it twice, and finishes elsewhere with the same weights."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cloud import leaks
from tests.cloud.computers import CHECKOUT
from tests.cloud.recipes import AWKWARD, write_command_recipe
from tests.cloud.user import PATIENCE_S, has_checkpoint
from tests.slowed import slow_steps
from tests.tiny import write_tiny_recipe

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.timeout(2 * PATIENCE_S)]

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
    """An environment that holds orch itself and borrows its dependencies, but cannot see the checkout."""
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


def test_aws_spot_through_a_notice_a_kill_and_a_zero_quota_ends_elsewhere_with_the_same_weights(
    cloud, new_user, tmp_path
):
    user = new_user(providers=("aws", "verda", "runpod"))
    source = copy_source(tmp_path / "source")
    slow_steps(source / "trainers/train/__init__.py", {1: 6, 2: 1})  # Or the job would end within the notice.
    user.python = install(source, tmp_path / "installed")
    recipe = write_tiny_recipe(tmp_path, real_model(tmp_path / "model"))
    settings = json.loads(recipe.read_text()) | {
        "secrets": ["MY_TOKEN"],
        "data": {"path": "sums.jsonl", "seq_len": 48},
        "train": {"steps": STEPS, "batch_size": 2, "micro_batch_size": 2, "precision": "fp32", "learning_rate": 1e-3},
        "checkpoint": {"every_steps": 3},
        "lora": {"rank": 1, "dropout": 0.1},  # Or the egress of its saves would make Verda cheaper than AWS.
    }
    recipe.write_text(json.dumps(settings))
    user.laptop.env |= {"MY_TOKEN": TOKEN, "OTHER_TOKEN": UNNAMED}
    keys = [TOKEN, cloud.bucket_settings["ORCH_STORE_SECRET_ACCESS_KEY"], *(each.api_key for each in cloud.accounts)]
    cloud.aws.quotas["us-west-2", "L-3819A6DF"] = 0
    cloud.aws.markup = 1.1  # Spot prices move between two catalogs.

    unbroken = user.start("launch", recipe, "--name", "unbroken", "--provider", "local")
    launch = user.start("launch", recipe, "--yes", "--json")
    on_command_lines = set()

    def has_saved(attempt):
        return lambda: (
            on_command_lines.update(leaks.in_command_lines(cloud, keys)) or has_checkpoint(cloud, "tiny", attempt)
        )

    launch.until(has_saved(1), "the first checkpoint")
    (first,) = cloud.listed()
    cloud.aws.give_notice(first)
    environments = b"".join((process / "environ").read_bytes() for process in leaks.workers_on(first))
    launch.until(has_saved(2), "a checkpoint from the second machine")
    _, second = cloud.created()  # The first may be listed until its notice runs out.
    cloud.aws.sold_out = {"us-east-1", "us-east-2"}
    cloud.preempt(second)
    status = launch.json()

    assert (status["state"], status["step"]) == ("succeeded", STEPS)
    noticed, killed, last = status["attempts"]
    assert [(each["provider"], each["region"], each["spot"], each["ended"]) for each in status["attempts"]] == [
        ("aws", "us-east-1", True, "preempted"),  # RunPod's spot and an opt-in region are cheaper, in the catalog.
        ("aws", "us-east-2", True, "preempted"),
        ("verda", "FIN-03", True, "succeeded"),
    ]
    assert 3 < noticed["to_step"] == killed["from_step"] < last["from_step"] < STEPS
    assert noticed["usd_per_hour"] == pytest.approx(0.44)
    assert int(first.request["BlockDeviceMapping.1.Ebs.VolumeSize"]) >= 60
    said = " ".join(launch.output.split())
    notice, end, handed = map(said.index, ("Preparing the next machine", "Attempt 1 was preempted", "prepared ahead"))
    assert notice < end < handed
    assert f"Checkpoint at step {noticed['to_step']}." in said[notice:end]
    assert "Skipping spot G and VT machines at aws/us-west-2" in said
    assert '"All G and VT Spot Instance Requests" (L-3819A6DF)' in said
    assert "aws/us-east-1/use1-az6" in said
    assert "ap-east-1" not in said
    assert len(cloud.created()) == 3
    assert not cloud.listed()
    assert not cloud.verda.disks

    unbroken.finish()
    adapters = []
    for run in ("tiny", "unbroken"):
        user.orch("export", run, tmp_path / run)
        adapters.append((tmp_path / run / "adapter_model.safetensors").read_bytes())
    assert adapters[0] == adapters[1]

    bill = user.json("cost", "tiny")
    machines_usd = bill["total_usd"] - bill["storage_usd"] - bill["transfer_usd"]
    print(f"bill {machines_usd:.5f}, invoice {cloud.invoice_usd():.5f}")
    assert machines_usd == pytest.approx(cloud.invoice_usd(), rel=0.02)

    assert "MY_TOKEN" in launch.output  # The plan says what is sent.
    assert f"MY_TOKEN={TOKEN}\0".encode() in environments
    assert UNNAMED.encode() not in environments
    assert b"PYTHONWARNINGS=" not in environments
    assert not on_command_lines
    assert not leaks.in_bucket(cloud, keys)
    assert not any(key in launch.output + user.orch("logs", "tiny") for key in keys)
    assert not leaks.in_files(user.laptop.home, keys[:2])
    # A machine's disk has no secret but its own provider's key, and at AWS not even that.
    on_disks = [leaks.in_files(cloud.disk_of(instance), keys) for instance in cloud.created()]
    assert on_disks == [[], [], ["home/.verda/config.json"]]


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

    assert [each["ended"] for each in launch.json()["attempts"]] == ["preempted", "succeeded"]
    assert f"resumed from step seven with {AWKWARD}" in user.orch("logs", "own")
    assert not cloud.listed()
