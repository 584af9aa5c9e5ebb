"""Builds the CUDA image once, and gives each test a container of it."""

import pytest

from tests.docker.buildah import Buildah, Container, missing_tools
from tests.docker.stand_in import STAND_IN, add_stand_in

POD_UID = 54321  # The image has no account with this number.


@pytest.fixture(scope="session")
def buildah(tmp_path_factory):
    """Yields a buildah whose storage has the stand-in base, and then removes the gigabytes that were built there."""
    if problem := missing_tools():
        pytest.skip(problem)
    buildah = Buildah(tmp_path_factory.mktemp("buildah"))
    try:
        add_stand_in(buildah)
        yield buildah
    finally:
        buildah.remove_all()


@pytest.fixture(scope="session")
def cuda_image(buildah):
    built = buildah.build("docker/cuda.Dockerfile", STAND_IN, "cuda")
    assert built.returncode == 0, built.stdout
    return "cuda"


@pytest.fixture
def machine(buildah, cuda_image, tmp_path):
    """Yields a container that runs as the image's own user."""
    tmp_path.chmod(0o777)
    name = buildah.output("from", cuda_image)
    yield Container(buildah, name, tmp_path)
    buildah.output("rm", name)


@pytest.fixture
def pod(machine):
    """Returns a container that runs as a restricted pod does: with any user id, an empty home and no capabilities."""
    (machine.job / "home").mkdir()
    (machine.job / "home").chmod(0o777)
    options = [f"--user={POD_UID}:{POD_UID}", "--cap-drop=all", "--env=HOME=/job/home"]
    return Container(machine.buildah, machine.name, machine.job, options)
