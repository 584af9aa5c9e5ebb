"""Records in the form that earlier versions stored are read correctly (tests/stores/ has whole stores of them)."""

import json

import pytest

from orchestrator.messages.notices import Notice, warning
from orchestrator.runs.jobs.base import CpuWork, SourceResult
from orchestrator.runs.jobs.command import CommandJob
from orchestrator.runs.jobs.inference import EvaluateJob, ServeJob
from orchestrator.runs.jobs.prepare import PrepareJob
from orchestrator.runs.records import codec
from orchestrator.runs.records.offers import RENTED, THIS_COMPUTER
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event, RunState

SOURCE = {"errand_of": "tuned", "errand_life": "5f3a", "errand_step": 12}
MODEL = SourceResult(run="tuned", run_uid="5f3a", step=12)
WORK = {"tokens": 9, "core_s": 8.0, "download_bytes": 7, "stored_bytes": 6}


def read(kind, /, **fields):
    return codec.decode(kind, json.dumps({"format": 1, **fields}).encode(), "a test's record")


def read_spec(command, **fields):
    return read(RunSpec, recipe={"name": "job", "command": command}, created_at=1, orch_version="0.1.0", **fields)


@pytest.mark.parametrize(
    ("command", "fields", "job"),
    [
        ("python train.py", {}, CommandJob()),
        ("python -m trainers.prepare", {"preparation": WORK}, PrepareJob(work=CpuWork(**WORK))),
        ("python -m trainers.evaluate --run=tuned", SOURCE, EvaluateJob(model=MODEL)),
        ("python -m trainers.serve --run=tuned", SOURCE, ServeJob(model=MODEL)),
    ],
    ids=["command", "prepare", "evaluate", "serve"],
)
def test_a_spec_without_a_kind_gets_one_and_keeps_it_when_it_is_stored_again(command, fields, job):
    spec = read_spec(command, setup={}, **fields)
    assert spec.job == job
    assert codec.decode(RunSpec, codec.encode(spec), "again") == spec


def test_a_spec_of_the_first_release_is_marked_and_stays_on_this_computer():
    spec = read_spec("true", local=True, options=[{"offer": {"provider": "local"}}, {"offer": {"provider": "aws"}}])
    assert spec.setup.first_release and spec.recipe.compute.providers == ("local",)
    assert [candidate.offer.capabilities for candidate in spec.candidates] == [THIS_COMPUTER, RENTED]
    assert not read_spec("true", setup={}).setup.first_release


def test_a_local_trial_of_the_first_release_that_a_later_one_stored_again_stays_on_this_computer():
    spec = read_spec("true", local=True, setup={"first_release": True}, options=[{"offer": {"provider": "local"}}])
    assert spec.recipe.compute.providers == ("local",)


def test_a_warning_that_only_its_text_marked_is_a_warning():
    assert read(Event, text="Warning: The disk is full.").notice == warning("The disk is full.")
    assert read(Event, text="Started.").notice == Notice("Started.")


def test_renamed_fields_are_read_and_written_under_their_stored_keys():
    offer = {"provider": "host", "traits": {"billed": False, "owned": True, "remote": True, "queued": False}}
    offer["lodging"] = {"folder": "~", "gpu_uuids": ["a"], "gpu_gib": 1.0, "capability": 8.0, "disk_gb": 1.0}
    heartbeat = {"format": 1, "beat": 7, "at": 1.0, "started_at": 0.0, "shape": {"zero_stage": 3}}
    attempt = {"id": "000001-a", "machine": "m", "option": {"offer": offer}, "started_at": 0.0, "beat": heartbeat}
    machine = {"name": "m", "offer": offer, "requested_at": 0.0, "doubt_until": 5.0}
    fields = {"run": "job", "life": "5f3a", "spares": [attempt | {"spare": True}], "machines": [machine]}
    state = read(RunState, **fields)
    assert (state.run_uid, state.standby.heartbeat.count, state.machines[0].unconfirmed_until) == ("5f3a", 7, 5.0)
    assert is_within(fields, json.loads(codec.encode(state)))


def is_within(part, whole):
    """Returns whether `whole` has everything that `part` has, at any depth."""
    if isinstance(part, dict):
        return all(key in whole and is_within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(is_within, part, whole))
    return part == whole
