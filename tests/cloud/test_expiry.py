"""Keys that really expire, at MinIO and at AWS, while the laptop is off."""

import json

import pytest

from orchestrator.storage import temporary_keys
from tests.cloud import leaks
from tests.cloud.recipes import write_command_recipe
from tests.cloud.user import PATIENCE_S, has_checkpoint, until

pytestmark = [pytest.mark.cloud, pytest.mark.long, pytest.mark.timeout(4 * PATIENCE_S)]


@pytest.mark.parametrize("cloud", [{"MINIO_STS_DURATION": "15m"}], indirect=True)  # MinIO allows no less.
def test_least_privilege_a_detached_run_outlives_three_expiries_of_its_key(cloud, new_user, tmp_path):
    user = new_user(providers=("aws",))
    cloud.aws.iam.longest_session_s = 1200  # So the supervisor's first session is over too, when it must rent again.
    user.orch("launch", write_command_recipe(tmp_path), "--yes", "--detach")
    user.laptop.shut_down()
    until(lambda: has_checkpoint(cloud, "own"), "the script's save")
    _, worker = cloud.created()
    variable = leaks.environment_of_worker(worker)[temporary_keys.KEYS_VARIABLE]
    (record,) = cloud.objects("runs/own/keys/")
    seen = {}

    def is_over(number):
        keys = temporary_keys.newest_keys(variable, json.loads(cloud.read(record))["encrypted"])
        seen.setdefault(keys.minted_at, keys.keys[0])
        assert worker.state == "running"
        ordered = [seen[at] for at in sorted(seen)]
        return len(ordered) > number and cloud.refuses(ordered[number], "get_object", Key="runs/own/run.json")

    for number in range(3):
        until(lambda number=number: is_over(number), "MinIO to refuse an expired key")
    (heartbeat,) = (key for key in cloud.objects("runs/own/attempts/") if key.endswith("heartbeat.json"))
    last_beat = cloud.read(heartbeat)
    until(lambda: cloud.read(heartbeat) != last_beat, "the worker to go on writing")
    cloud.preempt(worker)
    until(lambda: not cloud.listed(), "every machine to be gone")

    status = new_user(providers=("aws",)).json("status", "own")
    assert [each["ended"] for each in status["attempts"]] == ["preempted", "succeeded"]
