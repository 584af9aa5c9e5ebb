"""One run on two kinds of provider. The cloud's machines are played by a second local provider."""

import json

import pytest

from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.launch.resume import resume_run
from orchestrator.messages.errors import InputError
from orchestrator.providers import registry
from orchestrator.providers.base import Accounts, PriceList
from orchestrator.providers.local import LocalProvider
from orchestrator.recipe.load import load_recipe
from orchestrator.runs.records.offers import RENTED, Offer
from orchestrator.runs.status import read_status
from orchestrator.supervisor.control import supervise
from tests import s3

pytestmark = pytest.mark.slow
# The script saves once and fails. It succeeds wherever it is next started from that save.
SCRIPT = """
if [ -d "$ORCH_CHECKPOINT_DIR/step-1" ]; then exit 0; fi
mkdir "$ORCH_CHECKPOINT_DIR/tmp"; echo 1 > "$ORCH_CHECKPOINT_DIR/tmp/state"
mv "$ORCH_CHECKPOINT_DIR/tmp" "$ORCH_CHECKPOINT_DIR/step-1"
echo "$ERROR_TEXT"; exit 1
"""


class Cloud(LocalProvider):
    capabilities, launched = RENTED, []

    def accounts(self, wanted):
        return Accounts(["lambda"], {})

    def offers(self, names):
        return PriceList([Offer(provider="lambda", gpu="L40S", gpu_count=1, usd_per_hour=1)], [])

    def launch(self, machine, job):
        self.launched.append(machine.offer.provider)
        return super().launch(machine, job)


@pytest.fixture
def launch(tmp_path, s3_url, monkeypatch):
    s3.use_dedicated_key(monkeypatch)  # moto cannot narrow a key.
    monkeypatch.setenv("ORCH_ALLOW_CPU", "1")
    monkeypatch.setitem(registry.PROVIDER_KINDS, "lambda", Cloud)
    monkeypatch.setattr(Cloud, "launched", [])
    (tmp_path / "job.yaml").write_text(json.dumps({"command": SCRIPT, "compute": {"gpus": "L40S", "hours": 1}}))

    def launch(*sets):
        launch_plan = prepare_launch(load_recipe(tmp_path / "job.yaml", sets), LaunchOptions(store=s3_url))
        create_run(launch_plan)
        supervise(launch_plan.store, "job")
        return launch_plan.store

    return launch


def attempts(store):
    return [
        (attempt["provider"], attempt["from_step"], attempt["ended"])
        for attempt in read_status(store, "job").to_json()["attempts"]
    ]


def test_a_run_that_this_computer_cannot_hold_goes_on_in_the_cloud(launch):
    store = launch("compute.providers=local,lambda", "env.ERROR_TEXT=CUDA out of memory")
    assert attempts(store) == [("local", 0, "out_of_memory"), ("lambda", 1, "succeeded")]
    status = read_status(store, "job")
    assert (Cloud.launched, status.state.live_machines) == (["lambda"], [])
    assert 0 < status.spent_usd < status.spec.budget_usd


def test_a_local_run_resumes_in_the_cloud_only_with_a_budget(launch):
    store = launch("compute.providers=local", "env.ERROR_TEXT=no")
    with pytest.raises(InputError, match=r"--set limits\.budget_usd=N"):
        resume_run(store, "job", options=LaunchOptions(provider="lambda"))
    resume_run(store, "job", ["limits.budget_usd=9"], options=LaunchOptions(provider="lambda"))
    supervise(store, "job")
    assert attempts(store) == [("local", 0, "failed"), ("lambda", 1, "succeeded")]


def test_a_deadline_needs_a_speed_that_can_be_planned(launch):
    with pytest.raises(InputError, match="cannot tell this computer's speed"):
        launch("compute.providers=local,lambda", "limits.deadline=9h")
