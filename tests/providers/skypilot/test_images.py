"""Tests the images in docker/ without a Docker engine, by reading their files. tests/docker builds them."""

import re
from pathlib import Path

import pytest

from orchestrator.providers.packages import MACHINE_FILES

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
