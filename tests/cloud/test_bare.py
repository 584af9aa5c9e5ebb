"""Tests machines that have to install and download everything; its first run fetches the wheels that they install."""

import json

import pytest

from tests.cloud.bare import wheelhouse
from tests.cloud.user import WAIT_TIMEOUT_S
from tests.tiny import write_tiny_recipe

pytestmark = [pytest.mark.cloud, pytest.mark.long, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]


def test_a_replacement_machine_installs_only_what_it_needs_and_takes_the_weights_from_a_nearby_bucket(
    cloud, new_user, tiny_model, tmp_path
):
    bare = cloud.make_bare(wheelhouse())
    bare.hub.push("org/tiny", {path.name: path.read_bytes() for path in tiny_model.iterdir()})
    user, recipe = new_user(providers=("aws",), bucket_on_aws=True), write_tiny_recipe(tmp_path, "org/tiny")
    settings = {
        "train": {"steps": 400, "batch_size": 4, "precision": "fp32"},
        "checkpoint": {"every_steps": 20},
        "compute": {"regions": ["us-east-1"], "market": "spot"},
    }
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | settings))
    launch = user.start("launch", recipe, "--yes", "--json")
    launch.until(lambda: "Checkpoint at step" in launch.output, "the first checkpoint")
    bare.hub.status = 503
    cloud.preempt(*cloud.listed())

    status = launch.json()
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
    assert status["attempts"][1]["from_step"] >= 20
    installed = [name.partition("-")[0] for name in bare.fetched]
    assert installed.count("torch") == 2
    assert not {"deepspeed", "matplotlib", "pyarrow"} & set(installed)
    for machine in cloud.created():
        (log,) = cloud.disk_of(machine).glob("home/.orch-machine/jobs/*/fetcher.log")
        assert "Traceback" not in log.read_text()
    user.orch("report", "tiny", "--out", tmp_path / "page.html")
    assert all(word in (tmp_path / "page.html").read_text() for word in ("installing", "restoring", "Goodput"))
