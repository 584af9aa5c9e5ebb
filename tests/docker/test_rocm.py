"""Builds docker/rocm.Dockerfile as far as this computer's package sources allow."""

import re
import subprocess
import warnings

import pytest
import uv

from tests.docker.buildah import CHECKOUT, Container
from tests.docker.stand_in import STAND_IN

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

DOCKERFILE = "docker/rocm.Dockerfile"


def test_the_build_passes_or_fails_only_for_want_of_the_index_of_rocm_builds(buildah, tmp_path):
    # With layers, each step that passes leaves an image and prints its id, so a failed build can be examined too.
    built = buildah.build(DOCKERFILE, STAND_IN, "rocm", "--layers")
    layers = re.findall(r"^--> ([0-9a-f]+)$", built.stdout, re.MULTILINE)
    assert layers, built.stdout
    container = Container(buildah, buildah.output("from", layers[-1]), tmp_path)
    if built.returncode == 0:
        assert container.run("python", "-c", "import torch; print(torch.version.hip)").startswith("7.2")
    else:
        last_step = re.split(r"^STEP \d+/\d+: ", built.stdout, flags=re.MULTILINE)[-1]
        assert last_step.startswith("RUN bash source/docker/install.sh"), built.stdout
        assert re.search(r"Failed to fetch: \S+/whl/rocm7\.2/", last_step), last_step
        warnings.warn("PyTorch's index of ROCm builds is out of reach, so the image was not finished.", stacklevel=1)

    assert container.run("id", "--name", "--user") == "orch"
    # These groups own the devices of AMD's GPU driver.
    assert {"video", "render"} <= set(container.run("id", "--name", "--groups").split())
    assert container.run("sudo", "-n", "id", "-u") == "0"
    assert container.run("stat", "--format=%a", "/home/orch") == "755"


def test_the_extras_resolve_for_the_real_bases_python_and_only_torch_brings_a_triton():
    """A second package that required Triton would overwrite the build for ROCm, which has another name."""
    extras = re.search(r"/opt/orch-env ([\w,-]+) ", (CHECKOUT / DOCKERFILE).read_text())[1].split(",")
    target = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_39"]
    sources = ["--constraint=constraints.txt", *(f"--extra={extra}" for extra in extras), "pyproject.toml"]
    command = [uv.find_uv_bin(), "pip", "compile", "--no-config", "--annotation-style=line", *target, *sources]
    resolved = subprocess.check_output(command, cwd=CHECKOUT, text=True)
    assert re.findall(r"^triton==\S+ +# via (.+)$", resolved, re.MULTILINE) == ["torch"]
