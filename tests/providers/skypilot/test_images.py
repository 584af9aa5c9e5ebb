"""Tests the images in docker/ without a Docker engine, by reading their files and running the install step alone."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from orchestrator.providers.packages import MACHINE_FILES, pinned_requirements

CHECKOUT = Path(__file__).resolve().parents[3]
DOCKERFILES = [CHECKOUT / "docker/cuda.Dockerfile", CHECKOUT / "docker/rocm.Dockerfile"]


def copied_by(dockerfile):
    lines = re.findall(r"^COPY --chown=orch (.+)$", dockerfile.read_text(), re.MULTILINE)
    return [name for line in lines for name in line.split()[:-1]]


@pytest.mark.parametrize("dockerfile", DOCKERFILES, ids=lambda path: path.stem)
def test_images_are_pinned_not_root_and_installed_where_set_up_looks(dockerfile):
    text = dockerfile.read_text()
    assert re.search(r"^FROM \S+:\d+\.\d+\.\d+", text, re.MULTILINE)
    assert re.findall(r"^USER (\w+)", text, re.MULTILINE) == ["orch"]
    assert all((CHECKOUT / name).exists() for name in copied_by(dockerfile))
    folder = re.search(r"install\.sh \S+ (/\S+)", text)[1]
    assert f"{folder}/bin/python" in (MACHINE_FILES / "install.sh").read_text()


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_install_step_gives_an_environment_that_set_up_accepts(tmp_path, clean_env):
    source = tmp_path / "source"
    (source / "docker").mkdir(parents=True)
    for name in copied_by(DOCKERFILES[0]):
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, source / name)
    extras = re.search(r"/opt/orch-env ([\w,-]+) ", DOCKERFILES[0].read_text())[1]
    subprocess.run(["bash", source / "docker/install.sh", source, tmp_path / "env", extras], env=clean_env, check=True)

    (tmp_path / "requirements.txt").write_text("\n".join(pinned_requirements("train", "trackers")))
    check = [tmp_path / "env/bin/python", "-I", MACHINE_FILES / "has_pins.py", tmp_path / "requirements.txt"]
    assert subprocess.run(check).returncode == 0
