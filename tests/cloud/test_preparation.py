"""Tests `orch data --remote` on a spot machine without GPUs, which is preempted."""

import json
import subprocess
import sys
import threading

import pytest

from tests.cloud.cloud import BUCKET, STORE
from tests.cloud.user import WAIT_TIMEOUT_S, until
from tests.data.workspace import jsonl, turns

pytestmark = [pytest.mark.cloud, pytest.mark.slow, pytest.mark.timeout(2 * WAIT_TIMEOUT_S)]

# This script holds the lease of `gc`, during which nobody stores prepared data. So the first machine waits at that
# point, for as long as the test needs.
HOLD_GC_LEASE = f"""\
import select, sys
from orchestrator.runs.lease import Lease
from orchestrator.storage.open import open_store

with Lease(open_store({STORE!r}), "_gc") as lease:
    print("held", flush=True)
    while not select.select([sys.stdin], [], [], 1)[0]:
        lease.renew_if_due()
"""


@pytest.mark.long
def test_a_preempted_preparation_keeps_its_finished_files_and_has_the_local_fingerprint(
    cloud, new_user, tiny_model, tmp_path
):
    user = new_user(providers=("aws",))
    for number in range(4):
        rows = [{"messages": turns(f"Question {number}.{n}", "An answer. " * (n % 9))} for n in range(300)]
        cloud.write(f"corpus/{number}.jsonl", jsonl(rows).encode())
    (tmp_path / "held.jsonl").write_text(jsonl([{"text": "Sent from the laptop."}]))
    data = {"path": f"s3://{BUCKET}/corpus", "eval_path": "held.jsonl", "seq_len": 256}
    recipe = tmp_path / "corpus.yaml"
    recipe.write_text(json.dumps({"model": str(tiny_model), "data": data, "limits": {"budget_usd": 3}}))
    local = user.json("data", recipe)

    def finished_files():
        return [key for key in cloud.objects("runs/data-") if "/parts/" in key]

    lease_is_held, create = threading.Event(), cloud.aws.create
    cloud.aws.create = lambda *order, **more: lease_is_held.wait(WAIT_TIMEOUT_S) and create(*order, **more)
    remote = user.start("data", recipe, "--remote", "--yes", "--json")
    remote.until(lambda: any(key.endswith("/run.json") for key in cloud.objects("runs/data-")), "the run")
    lease_holder = user.laptop.start(sys.executable, "-c", HOLD_GC_LEASE, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert lease_holder.stdout.readline() == "held\n"
    lease_is_held.set()
    remote.until(lambda: len(finished_files()) == 5, "the finished files")
    remote.until(lambda: "Checkpoint at step" in remote.output, "the heartbeat that tells of them")
    for key in finished_files()[2:]:  # This makes it look as if the machine had finished only two files.
        cloud.delete(key)
    (first,) = cloud.listed()
    cloud.preempt(first)
    lease_holder.communicate("", WAIT_TIMEOUT_S)

    assert remote.json() == local
    [run] = user.json("status")["runs"]
    assert [(attempt["spot"], attempt["ended"]) for attempt in run["attempts"]] == [
        (True, "preempted"),
        (True, "succeeded"),
    ]
    assert "2 of 5 files are finished already." in user.orch("logs", run["run"])
    assert "spends at most $3.00" in " ".join(remote.output.split())
    assert [machine.listing.instance_type for machine in cloud.created()] == ["m6i.large"] * 2
    until(lambda: not cloud.listed(), "the machines' end")
    assert cloud.invoice_usd() <= run["spent_usd"] < 0.1
    assert not finished_files()
    assert f"runs/_data/{local['fingerprint']}/info.json" in cloud.objects("runs/_data/")
