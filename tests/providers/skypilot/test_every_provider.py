"""Tests each provider that orch offers against SkyPilot's own launch code, and against the package resolver."""

import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import uv

from orchestrator.providers.packages import MACHINE_FILES, pinned_requirements, supervisor_ranges
from orchestrator.providers.skypilot.clouds import CLOUDS
from tests.providers.skypilot.provider_samples import PROVIDERS, STOCK_CATALOGS

pytestmark = pytest.mark.slow
OFFERED = [name for name, cloud in CLOUDS.items() if not cloud.terms.exclusion_reason]


@pytest.fixture(scope="module")
def dry_runs(tmp_path_factory):
    """Returns the results of a dry run of every provider's launch, which dry_launch.py makes in another process."""
    home = tmp_path_factory.mktemp("home")
    command = [sys.executable, "-m", "tests.providers.skypilot.dry_launch", *PROVIDERS]
    checkout = Path(__file__).parents[3]
    env = {name: value for name, value in os.environ.items() if not name.endswith("_FILE")} | {"HOME": str(home)}
    result = subprocess.run(command, env=env, cwd=checkout, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-600:]
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def uv_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("uv"))


@pytest.fixture
def resolve(tmp_path, clean_env, uv_cache):
    """Returns a function that resolves requirements with the script that machines run, and returns the pins."""

    def resolve(requirements):
        (tmp_path / "ranges.txt").write_text("\n".join(requirements))
        script = ["bash", MACHINE_FILES / "resolve.sh", uv.find_uv_bin(), "ranges.txt", "chosen.txt"]
        env = clean_env | {"UV_CACHE_DIR": uv_cache}
        result = subprocess.run(script, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return set((tmp_path / "chosen.txt").read_text().split())

    return resolve


@pytest.mark.parametrize("name", OFFERED)
def test_an_offered_provider_launches_classifies_its_errors_and_has_installable_packages(dry_runs, resolve, name):
    report = dry_runs["reports"][name]
    assert report["refused"] == {}, "SkyPilot refuses a launch that plans offer"
    assert report["dropped"] == [], "the handle lacks settings that SkyPilot's query or delete reads"
    assert report["outage"] is None, "an outage reads as an empty listing"
    assert {kind: actual for kind, (actual, _) in report["classified"].items()} == {
        kind: kind for kind in (*PROVIDERS[name].errors, "rejected")
    }
    assert "Something new." in report["classified"]["rejected"][1]
    assert any(line.startswith("skypilot==") for line in resolve(supervisor_ranges([name])))


@pytest.mark.parametrize("name", STOCK_CATALOGS)
def test_an_offer_that_has_left_a_catalog_of_current_stock_counts_as_sold_out(dry_runs, name):
    assert set(dry_runs["reports"][name]["sold_out"]) == {"capacity"}


def test_an_offer_that_has_left_a_full_catalog_is_not_waited_for(dry_runs):
    assert set(dry_runs["reports"]["aws"]["sold_out"]) == {"rejected"}


def test_a_launch_at_verda_names_an_image_that_it_has_not_retired(dry_runs):
    assert dry_runs["reports"]["verda"]["image"] == "24.04.cuda13.0.docker"


def test_a_worker_resolves_to_its_pins_and_a_supervisor_keeps_them_where_it_can(resolve):
    def names(lines):
        return {line.lower().replace("_", "-").replace("backports.", "backports-") for line in lines}

    assert names(pinned_requirements("train", "trackers")) <= resolve(pinned_requirements("train", "trackers"))
    assert names(pinned_requirements()) <= resolve(supervisor_ranges(["aws", "lambda", "runpod", "verda"]))
    assert resolve(supervisor_ranges(["aws", "azure", "gcp", "nebius", "runpod"]))


def test_each_excluded_provider_is_excluded_for_a_reason_that_still_holds(dry_runs):
    assert set(dry_runs["known"]) - set(CLOUDS) == {"ibm", "kubernetes", "slurm", "ssh", "vsphere"}
    assert set(CLOUDS) - set(OFFERED) == {"mithril", "shadeform", "vast"}
    bidding = distribution("skypilot").locate_file("sky/provision/mithril/utils.py").read_text()
    assert "'limit_price': '$32.00'" in bidding
    shadeform = dry_runs["reports"]["shadeform"]
    assert "on-demand" in shadeform["refused"]
    assert shadeform["outage"] == []
