"""A kind of job is one class and one line in a table, and `status` shows each kind as what it is."""

import json

import pytest

from orchestrator.cli import summary
from orchestrator.cli.status import status as show_status
from orchestrator.launch.create import create_run
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.placement import JobDefinition
from orchestrator.launch.prepare import plan_job
from orchestrator.launch.resume import resume_run
from orchestrator.providers.packages import for_kernels, for_worker
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.jobs.base import Checkpointing, CpuWork, Job, Packages, ResultKind, SourceResult
from orchestrator.runs.jobs.inference import EvaluateJob, ServeJob
from orchestrator.runs.jobs.kinds import JOB_KINDS
from orchestrator.runs.jobs.prepare import PrepareJob
from orchestrator.runs.journal import Journal, load_spec
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.codec import NewerFormat
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, Event
from orchestrator.runs.status import list_statuses, read_status
from orchestrator.storage.open import open_store
from orchestrator.supervisor.control import cancel

MODEL = SourceResult(run="tuned", step=1200)
WORK = CpuWork(tokens=1, core_s=1, download_bytes=1, stored_bytes=0)


class CountJob(Job):
    kind: str = "count"
    up_to: int

    activity = "counting"
    checkpointing = Checkpointing.NONE
    result = ResultKind.NOTHING

    def packages(self, recipe, setup, *, sharded):
        return Packages(omitted=frozenset({"pyarrow"}))


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"))


def create_job(store, job, command="true"):
    recipe = Recipe(name="job", command=command, compute={"providers": ["local"]})
    return create_run(plan_job(JobDefinition(recipe, job), store, LaunchOptions()))


def create_running_job(store, job):
    candidate = create_job(store, job).candidates[0]
    machine = Machine(name="m", offer=candidate.offer, requested_at=0)
    heartbeat = Heartbeat(count=1, at=store.now(), started_at=0, phase="training")
    attempt = Attempt(id="000001-a", machine="m", candidate=candidate, started_at=0, heartbeat=heartbeat)
    with Lease(store, "job") as lease:
        Journal(lease).record(Event(state="running", attempt=attempt, machine=machine))


def test_every_kind_is_in_the_table_under_its_own_name():
    assert {name: kind.model_fields["kind"].default for name, kind in JOB_KINDS.items()} == {n: n for n in JOB_KINDS}


def test_a_new_kind_needs_only_its_line_in_the_table(store, monkeypatch):
    monkeypatch.setitem(JOB_KINDS, "count", CountJob)
    create_job(store, CountJob(up_to=3), command="seq 3")
    spec = load_spec(store, "job")
    assert spec.job == CountJob(up_to=3)
    assert not any(line.startswith(("torch", "pyarrow")) for line in for_worker(spec, None))
    assert read_status(store, "job").to_json()["job"] == "count"


def test_a_kind_from_a_later_version_is_shown_and_cancelled_but_not_resumed(store):
    create_job(store, CountJob(up_to=3))
    assert json.loads(codec.encode(load_spec(store, "job")))["job"] == {"kind": "count", "up_to": 3}
    assert read_status(store, "job").to_json()["job"] == "count"
    with pytest.raises(NewerFormat, match="a job of the kind count"):
        resume_run(store, "job")
    assert cancel(store, "job").state == "cancelled"


@pytest.mark.parametrize(
    ("job", "activity", "purpose", "in_the_list"),
    [
        (ServeJob(model=MODEL), "serving", "serves tuned at step 1,200, spent", "serving tuned"),
        (EvaluateJob(model=MODEL), "evaluating", "evaluates tuned at step 1,200, spent", "evaluating tuned"),
        (PrepareJob(work=WORK), "preparing data", "prepares data, step 0, spent", "preparing data"),
    ],
    ids=["serve", "evaluate", "prepare"],
)
def test_status_shows_a_run_as_what_it_is(store, capsys, monkeypatch, job, activity, purpose, in_the_list):
    monkeypatch.setattr("orchestrator.launch.create.check_sources", lambda *args, **options: None)
    monkeypatch.setattr("orchestrator.launch.create.mark_dependencies", lambda *args: None)
    create_running_job(store, job)
    summary.show_status(store, read_status(store, "job"))
    printed = capsys.readouterr().out
    assert f"job: running ({activity} on this computer)" in printed and purpose in printed and "training" not in printed
    show_status(store=store.url)
    assert in_the_list in " ".join(capsys.readouterr().out.split())
    assert [row["job"] for row in list_statuses(store)] == [job.kind]


@pytest.mark.parametrize("runs_benchmarks", [False, True])
def test_only_an_evaluation_with_benchmarks_installs_their_harness(runs_benchmarks):
    job = EvaluateJob(model=MODEL, runs_benchmarks=runs_benchmarks)
    spec = RunSpec(recipe=Recipe(name="job", command="true"), job=job, created_at=0, orch_version="0")
    assert any(line.startswith("lm-eval") for line in for_kernels(spec)) == runs_benchmarks
