"""Tests a detached run whose keys really expire, at MinIO and at AWS, while the laptop is off."""

import json

import pytest

from orchestrator.storage import temporary_keys
from tests.cloud import leaks
from tests.cloud.recipes import write_command_recipe
from tests.cloud.user import WAIT_TIMEOUT_S, has_checkpoint, until

pytestmark = [pytest.mark.cloud, pytest.mark.long, pytest.mark.timeout(4 * WAIT_TIMEOUT_S)]


@pytest.mark.parametrize("cloud", [{"MINIO_STS_DURATION": "15m"}], indirect=True)  # MinIO allows no shorter lifetime.
def test_least_privilege_a_detached_run_outlives_three_expiries_of_its_key(cloud, new_user, tmp_path):
    user = new_user(providers=("aws",))
    # This makes the supervisor's first session expire too, before it must rent again.
    cloud.aws.iam.longest_session_s = 1200
    user.orch("launch", write_command_recipe(tmp_path), "--yes", "--detach")
    user.laptop.shut_down()
    until(lambda: has_checkpoint(cloud, "own"), "the script's save")
    _, worker = cloud.created()
    variable = leaks.environment_of_worker(worker)[temporary_keys.KEYS_VARIABLE]
    (record,) = cloud.objects("runs/own/keys/")
    keys_by_minted_at = {}

    def has_expired(number):
        keys = temporary_keys.newest_keys(variable, json.loads(cloud.read(record))["encrypted"])
        keys_by_minted_at.setdefault(keys.minted_at, keys.keys[0])
        assert worker.state == "running"
        ordered = [keys_by_minted_at[at] for at in sorted(keys_by_minted_at)]
        return len(ordered) > number and cloud.refuses(ordered[number], "get_object", Key="runs/own/run.json")

    for number in range(3):
        until(lambda number=number: has_expired(number), "MinIO to refuse an expired key")
    (heartbeat_key,) = (key for key in cloud.objects("runs/own/attempts/") if key.endswith("heartbeat.json"))
    last_heartbeat = cloud.read(heartbeat_key)
    until(lambda: cloud.read(heartbeat_key) != last_heartbeat, "the worker to go on writing")
    cloud.preempt(worker)
    until(lambda: not cloud.listed(), "every machine to be gone")

    status = new_user(providers=("aws",)).json("status", "own")
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
