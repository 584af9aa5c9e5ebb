"""A wait is a sign of life for as long as it makes progress, and no longer."""

import time

import pytest

from orchestrator import __version__
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.layout import attempt_id
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from tests.trainers.worker.rig import LOCAL
from trainers.session import reporter
from trainers.session.checkpoints import Checkpoints
from trainers.session.link import Assignment, Link, Report
from trainers.session.session import Session


class Heard(Link):
    def __init__(self):
        self.pulses = 0

    def send(self, report):
        self.pulses += report == Report()


class SlowSave:
    """Holds training up until two pulses are heard, or until its progress has been asked for 20 times."""

    error = None

    def __init__(self, link, bytes_per_look):
        self.link, self.bytes_per_look, self.looks = link, bytes_per_look, 0

    @property
    def moved_bytes(self):
        self.looks += 1
        return self.looks * self.bytes_per_look

    def wait(self):
        for _ in range(6000):
            if self.link.pulses >= 2 or self.looks >= 20:
                break
            time.sleep(0.005)

    before_update = wait


@pytest.mark.parametrize("wait", [Checkpoints.before_update, Checkpoints.wait_for_save])
@pytest.mark.parametrize("bytes_per_look", [0, 1])
def test_waiting_for_a_save(tmp_path, monkeypatch, wait, bytes_per_look):
    monkeypatch.setattr(reporter, "_KEEP_ALIVE_EVERY_S", 0.005)
    recipe, link = Recipe.model_validate({"name": "job", "command": "true"}), Heard()
    spec = RunSpec(recipe=recipe, created_at=0, orch_version=__version__)
    attempt = AttemptSpec(id=attempt_id(1, "0"), machine="m", candidate=LOCAL, ranks=1, heartbeat_s=1)
    session = Session(Assignment(store_url=str(tmp_path), spec=spec, attempt=attempt, scratch=tmp_path), link)
    session.checkpoints.checkpointer = SlowSave(link, bytes_per_look)
    wait(session.checkpoints)
    assert bool(link.pulses) == bool(bytes_per_look)
