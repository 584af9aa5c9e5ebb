"""Tests the bundle that a rented machine is sent, and the installation of the packages that it names."""

import json
import subprocess
import sys

import pytest

from orchestrator.providers.packages import MACHINE_FILES, pinned_requirements
from orchestrator.providers.skypilot.bundle import write_bundle
from orchestrator.providers.skypilot.secrets import Secrets
from orchestrator.providers.skypilot.task import task_config
from tests.cloud.catalog import catalog_files

AWKWARD = 'it\'s "$(touch injected)" `touch injected`;\n\\ é *'


def test_values_stay_text_in_the_shell_and_secrets_are_in_one_private_file(tmp_path, machine, make_job):
    bundle = tmp_path / "bundle"
    job = make_job(store_url=f"s3://bucket/{AWKWARD}")
    write_bundle(bundle, machine, job, Secrets({"TOKEN": f"hush{AWKWARD}"}))

    show = 'source settings.sh; source secrets.sh; printf "%s\\0" "$TOKEN" "$expires_at" "${arguments[@]}"'
    token, expires_at, *arguments = subprocess.check_output(["bash", "-c", show], cwd=bundle, text=True).split("\0")
    assert (token, expires_at) == (f"hush{AWKWARD}", "1000")
    assert arguments[:6] == ["-m", "trainers.worker", "--store", job.store_url, "--run", "run"]
    assert not (bundle / "injected").exists()
    assert [path.name for path in bundle.rglob("*") if path.is_file() and b"hush" in path.read_bytes()] == [
        "secrets.sh"
    ]
    assert (bundle / "secrets.sh").stat().st_mode & 0o077 == 0


def test_every_dependency_of_a_worker_is_pinned():
    requirements = pinned_requirements("train", "trackers", "fp8", "linear-attention")
    assert all("==" in line for line in requirements)
    assert {"torch", "deepspeed", "nvidia-ml-py", "wandb", "boto3"} <= {line.split("==")[0] for line in requirements}
    assert "flash-linear-attention==0.6.2" in requirements
    assert not any(line.startswith(("torch=", "skypilot")) for line in pinned_requirements())


def has_pins(python, requirements):
    return subprocess.run([python, MACHINE_FILES / "has_pins.py", requirements], capture_output=True).returncode == 0


@pytest.mark.parametrize(("extra", "reused"), [("", True), ("pytest==0.1", False), ("not-installed==1", False)])
def test_an_environment_is_reused_only_with_exactly_the_pinned_versions(tmp_path, extra, reused):
    (tmp_path / "requirements.txt").write_text("\n".join([*pinned_requirements(), extra]))
    assert has_pins(sys.executable, tmp_path / "requirements.txt") == reused


@pytest.mark.slow
def test_skypilot_accepts_the_task_with_its_image_and_disk(tmp_path, machine, make_job):
    config = task_config(machine, make_job(compute={"image": "example.com/team/orch:1"}), tmp_path)
    show = (
        "import json, sys, sky\n"
        "(r,) = sky.Task.from_yaml_config(json.load(sys.stdin)).resources\n"
        "image = r.extract_docker_image()\n"
        "print(json.dumps([r.region, r.zone, r.use_spot, image, r.disk_size]))"
    )

    for name, text in catalog_files().items():
        path = tmp_path / "home/.sky/catalogs/v8" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    output = subprocess.check_output([sys.executable, "-c", show], input=json.dumps(config), text=True)
    assert json.loads(output) == ["NO", None, False, "example.com/team/orch:1", 190]


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_worker_installs_in_an_empty_environment(tmp_path, machine, make_job, clean_env):
    write_bundle(tmp_path / "bundle", machine, make_job(), Secrets())
    install = ["bash", MACHINE_FILES / "install.sh", tmp_path / "bundle/requirements.txt", tmp_path / "env"]

    python = subprocess.check_output(install, env=clean_env, text=True).strip()
    assert python == str(tmp_path / "env/bin/python")
    assert has_pins(python, tmp_path / "bundle/requirements.txt")
    uses_code = clean_env | {"PYTHONPATH": str(tmp_path / "bundle/code")}
    imports = "import trainers.worker.__main__, trainers.train.__main__, orch, deepspeed, peft, bitsandbytes"
    subprocess.run([python, "-c", imports], env=uses_code, cwd=tmp_path, check=True)
    assert "already has" in subprocess.run(install, env=clean_env, capture_output=True, text=True).stderr


@pytest.mark.long
def test_a_supervisor_for_aws_installs_in_an_empty_environment(tmp_path, machine, make_job, clean_env):
    write_bundle(
        tmp_path / "bundle",
        machine.replace(offer=machine.offer.replace(provider="aws")),
        make_job(attempt=None),
        Secrets(),
    )
    files = [tmp_path / "bundle/requirements.txt", tmp_path / "env", tmp_path / "bundle/ranges.txt"]
    python = subprocess.check_output(["bash", MACHINE_FILES / "install.sh", *files], env=clean_env, text=True).strip()
    uses_code = clean_env | {"PYTHONPATH": str(tmp_path / "bundle/code"), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    imports = "import orchestrator.supervisor.__main__, sky, awscli, runpod"
    subprocess.run([python, "-c", imports], env=uses_code, cwd=tmp_path, check=True)
