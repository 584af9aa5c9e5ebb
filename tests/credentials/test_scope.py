"""Tests what a worker's key opens, as MinIO enforces it."""

import os

import pytest

from orchestrator.credentials import worker_keys
from orchestrator.credentials.worker_keys import WorkerKeys
from orchestrator.data.remote import REQUEST_FILE, PreparationRequest
from orchestrator.messages.errors import OrchError
from orchestrator.runs import shared_folders
from orchestrator.runs.jobs.base import CpuWork, SourceResult
from orchestrator.runs.jobs.kinds import JOB_KINDS
from orchestrator.runs.jobs.prepare import PrepareJob
from orchestrator.runs.records import codec
from orchestrator.storage import s3, temporary_keys
from orchestrator.storage.access import key_env
from orchestrator.storage.base import Missing, StoreDenied
from orchestrator.storage.open import open_store
from tests.credentials.key_rights import ATTEMPT, as_worker, on_machine, rights, stored_run


def test_least_privilege_a_worker_opens_its_own_run_and_reads_only_what_that_starts_from(minio_url):
    store, bucket = open_store(minio_url), "s3://orch"
    models = f"{minio_url}-models".removeprefix(f"{bucket}/")
    spec = stored_run(store, "mine", recipe={"model": f"{bucket}/{models}/base"}, uploads={"workdir": "_uploads/aa/"})
    stored_run(store, "mine-2")
    expected = {
        "mine/checkpoints/000001-a/step-00000001-a/rank0.bin": "rwl",
        f"mine/attempts/{ATTEMPT}/heartbeat.json": "rwl",
        **dict.fromkeys(("mine/run.json", "mine/run.spare.json", "mine/events/1.json", "mine/leases/1"), "rl"),
        f"mine/keys/{ATTEMPT}.json": "rl",
        "_uploads/aa/train.py": "rl",
        "_summaries/mine.json": "r",
        **dict.fromkeys(
            ("mine-2/run.json", "_uploads/bb/x", "_data/cc/x", "_summaries/mine-2.json", "_index.json"), ""
        ),
    }
    with as_worker(store, spec):
        assert {key: rights(minio_url, key) for key in expected} == expected
        assert [rights(bucket, f"{models}/{name}/config.json") for name in ("base", "base-2")] == ["rl", ""]
        with pytest.raises(StoreDenied):
            open_store(minio_url).delete(["mine-2/run.json"])
        with pytest.raises(Missing):
            open_store(minio_url).get("mine/never-written")


def test_least_privilege_a_student_reads_its_teacher_and_not_that_ones_teacher(minio_url):
    store = open_store(minio_url)
    stored_run(store, "first")
    stored_run(store, "teacher", recipe={"distill": {"teacher": "a/b", "weights": "run:first@4"}})
    distill = {"teacher": f"{minio_url}/_uploads/aa", "adapter": "run:teacher@8"}
    with as_worker(store, stored_run(store, "student", recipe={"distill": distill})):
        keys = "_uploads/aa/config.json", "teacher/checkpoints/x", "first/checkpoints/x"
        assert [rights(minio_url, key) for key in keys] == ["rl", "rl", ""]


def test_least_privilege_the_users_own_key_is_not_sent(minio_url):
    store = open_store(minio_url)
    spec = stored_run(store, "mine")
    env = WorkerKeys(store, spec, ATTEMPT).env()
    sent = [
        *env.values(),
        *(key.secret_key for key in temporary_keys.newest_keys(env[temporary_keys.KEYS_VARIABLE], "").keys),
    ]
    assert not [value for value in sent if os.environ["AWS_SECRET_ACCESS_KEY"] in value]
    assert "writes only its run's part of the bucket" in worker_keys.describe_key(store, spec)
    assert not store.list("_probes/")


def test_least_privilege_a_large_file_and_a_batch_of_deletions_work_with_the_key(minio_url, tmp_path, monkeypatch):
    store = open_store(minio_url)
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (tmp_path / "large").write_bytes(content := os.urandom(6 << 20))
    with as_worker(store, stored_run(store, "mine")):
        worker_store, keys = open_store(minio_url), [f"mine/checkpoints/{number}" for number in range(12)]
        worker_store.put_file("mine/checkpoints/large", tmp_path / "large")
        assert worker_store.get("mine/checkpoints/large") == content
        for key in keys:
            worker_store.put(key, b"")
        worker_store.delete([*keys, "mine/checkpoints/large"])
    assert not store.list("mine/checkpoints/")


def test_least_privilege_a_long_chain_of_earlier_runs_is_read_through_several_keys(minio_url):
    store, names = open_store(minio_url), [f"generation-{number}-{'x' * 40}" for number in range(8)]
    for name, before in zip(names, [None, *names], strict=False):
        start = {"weights": f"run:{before}@4"} if before else {}
        spec = stored_run(store, name, recipe={"start": start}, uploads={"model": f"_uploads/{name[11]}/"})
    with as_worker(store, spec):
        assert len(temporary_keys.held_keys().keys) > 1
        assert [rights(minio_url, f"{name}/checkpoints/x") for name in names] == ["rl"] * 7 + ["rwl"]
        assert [rights(minio_url, f"_uploads/{number}/x") for number in (0, 7, 8)] == ["rl", "rl", ""]


@pytest.mark.parametrize(("job_kind", "in_evaluations"), [("evaluate", "rwl"), ("serve", "rl")])
def test_least_privilege_using_a_result_reads_its_run_and_at_most_adds_an_evaluation(
    minio_url, job_kind, in_evaluations
):
    store = open_store(minio_url)
    stored_run(store, "trained")
    spec = stored_run(store, "inference", job=JOB_KINDS[job_kind](model=SourceResult(run="trained")))
    with as_worker(store, spec):
        assert rights(minio_url, "trained/checkpoints/x") == "rl"
        assert rights(minio_url, "trained/evaluations/4-a.json") == in_evaluations


def test_least_privilege_a_wildcard_in_a_stores_name_never_widens_a_key(minio_url):
    """The name is escaped as AWS reads it. MinIO then matches nothing, where the bare name would match other stores."""
    store = open_store(f"{minio_url}/r*")
    with pytest.raises(OrchError, match="refuses the keys that are minted"):
        as_worker(store, stored_run(store, "mine"))


def test_least_privilege_a_preparation_reads_its_sources_and_writes_only_the_data_that_it_has_named(minio_url):
    store, sources = open_store(minio_url), open_store(f"{minio_url}-sources")
    expected = {"corpus/a.jsonl": "rl", "corpus-2/a.jsonl": "", "held.jsonl": "r", "held.jsonl.old": ""}
    for key in expected:
        sources.put(key, b"{}")
    data = {"path": f"{sources.url}/corpus", "eval_path": f"{sources.url}/held.jsonl"}
    codec.write(
        store, f"_uploads/aa/{REQUEST_FILE}", PreparationRequest(data=data, uploaded={}, elsewhere="", tokenizer="")
    )
    work = CpuWork(tokens=1, core_s=1, download_bytes=1, stored_bytes=1)
    spec = stored_run(store, "data-1", job=PrepareJob(work=work), uploads={"workdir": "_uploads/aa/"})
    with as_worker(store, spec):
        assert {key: rights(sources.url, key) for key in expected} == expected
        assert rights(minio_url, "_data/cafe/shard") == ""
    private_key, public_key = temporary_keys.new_key_pair()
    widened, _ = worker_keys.renew(store, spec, public_key, fingerprint="cafe")
    with on_machine(
        {**key_env(widened.keys[0]), temporary_keys.KEYS_VARIABLE: temporary_keys.as_variable(widened, private_key)}
    ):
        worker_store = open_store(minio_url, 0)
        shared_folders.upload_protected(
            worker_store, ["_data/cafe/"], lambda: worker_store.put("_data/cafe/shard", b"")
        )
        assert rights(minio_url, "_data/beef/shard") == ""
