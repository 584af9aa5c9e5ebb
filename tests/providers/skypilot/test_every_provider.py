"""Each provider that orch lists is judged by SkyPilot's own code, and by the resolver."""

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
from tests.providers.skypilot.providers import PROVIDERS, STOCK_CATALOGS

pytestmark = pytest.mark.slow
OFFERED = [name for name, cloud in CLOUDS.items() if not cloud.terms.exclusion_reason]


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    judge = [sys.executable, "-m", "tests.providers.skypilot.judge", *PROVIDERS]
    checkout = Path(__file__).parents[3]
    env = {name: value for name, value in os.environ.items() if not name.endswith("_FILE")} | {"HOME": str(home)}
    done = subprocess.run(judge, env=env, cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-600:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def uv_cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("uv"))


@pytest.fixture
def resolve(tmp_path, clean_env, uv_cache):
    """By the script that machines run. Returns the lines that it chose."""

    def resolve(requirements):
        (tmp_path / "ranges.txt").write_text("\n".join(requirements))
        script = ["bash", MACHINE_FILES / "resolve.sh", uv.find_uv_bin(), "ranges.txt", "chosen.txt"]
        env = clean_env | {"UV_CACHE_DIR": uv_cache}
        done = subprocess.run(script, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return set((tmp_path / "chosen.txt").read_text().split())

    return resolve


@pytest.mark.parametrize("name", OFFERED)
def test_a_listed_provider_earns_its_place(judged, resolve, name):
    verdict = judged["verdicts"][name]
    assert verdict["refused"] == {}, "SkyPilot refuses a launch that plans offer"
    assert verdict["dropped"] == [], "the handle lacks settings that SkyPilot's query or delete reads"
    assert verdict["outage"] is None, "an outage reads as an empty listing"
    assert {kind: found for kind, (found, _) in verdict["sorted"].items()} == {
        kind: kind for kind in (*PROVIDERS[name].errors, "rejected")
    }
    assert "Something new." in verdict["sorted"]["rejected"][1]
    assert any(line.startswith("skypilot==") for line in resolve(supervisor_ranges([name])))


@pytest.mark.parametrize("name", STOCK_CATALOGS)
def test_an_offer_that_has_left_a_catalog_of_stock_is_only_sold_out(judged, name):
    assert set(judged["verdicts"][name]["sold_out"]) == {"capacity"}


def test_an_offer_that_has_left_a_full_catalog_is_not_waited_for(judged):
    assert set(judged["verdicts"]["aws"]["sold_out"]) == {"rejected"}


def test_a_launch_at_verda_names_an_image_that_it_has_not_retired(judged):
    assert judged["verdicts"]["verda"]["image"] == "24.04.cuda13.0.docker"


def test_a_worker_resolves_to_its_pins_and_a_supervisor_keeps_them_where_it_can(resolve):
    def names(lines):
        return {line.lower().replace("_", "-").replace("backports.", "backports-") for line in lines}

    assert names(pinned_requirements("train", "trackers")) <= resolve(pinned_requirements("train", "trackers"))
    assert names(pinned_requirements()) <= resolve(supervisor_ranges(["aws", "lambda", "runpod", "verda"]))
    assert resolve(supervisor_ranges(["aws", "azure", "gcp", "nebius", "runpod"]))


def test_what_is_left_out_is_left_out_for_a_reason_that_still_holds(judged):
    assert set(judged["known"]) - set(CLOUDS) == {"ibm", "kubernetes", "slurm", "ssh", "vsphere"}
    assert set(CLOUDS) - set(OFFERED) == {"mithril", "shadeform", "vast"}
    bidding = distribution("skypilot").locate_file("sky/provision/mithril/utils.py").read_text()
    assert "'limit_price': '$32.00'" in bidding
    shadeform = judged["verdicts"]["shadeform"]
    assert "on-demand" in shadeform["refused"]
    assert shadeform["outage"] == []
