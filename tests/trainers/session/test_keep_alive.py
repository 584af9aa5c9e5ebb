"""Tests that a job that waits for a save sends keep-alive reports only while the save makes progress."""

import time

import pytest

from orchestrator import __version__
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.layout import attempt_id
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from tests.trainers.worker.harness import LOCAL
from trainers.session import reporter
from trainers.session.checkpoints import Checkpoints
from trainers.session.link import Assignment, Link, Report
from trainers.session.session import Session


class CountingLink(Link):
    """Counts the empty reports, which are the keep-alives."""

    def __init__(self):
        self.keep_alives = 0

    def send(self, report):
        self.keep_alives += report == Report()


class SlowSave:
    """Stands in for the checkpointer, and blocks until two keep-alives are sent or its progress is polled 20 times."""

    error = None

    def __init__(self, link, bytes_per_poll):
        self.link, self.bytes_per_poll, self.polls = link, bytes_per_poll, 0

    @property
    def moved_bytes(self):
        self.polls += 1
        return self.polls * self.bytes_per_poll

    def wait(self):
        for _ in range(6000):
            if self.link.keep_alives >= 2 or self.polls >= 20:
                break
            time.sleep(0.005)

    before_update = wait


@pytest.mark.parametrize("wait", [Checkpoints.before_update, Checkpoints.wait_for_save])
@pytest.mark.parametrize("bytes_per_poll", [0, 1])
def test_waiting_for_a_save_sends_keep_alives_only_while_bytes_move(tmp_path, monkeypatch, wait, bytes_per_poll):
    monkeypatch.setattr(reporter, "_KEEP_ALIVE_EVERY_S", 0.005)
    recipe, link = Recipe.model_validate({"name": "job", "command": "true"}), CountingLink()
    spec = RunSpec(recipe=recipe, created_at=0, orch_version=__version__)
    attempt = AttemptSpec(id=attempt_id(1, "0"), machine="m", candidate=LOCAL, ranks=1, heartbeat_s=1)
    session = Session(Assignment(store_url=str(tmp_path), spec=spec, attempt=attempt, scratch=tmp_path), link)
    session.checkpoints.checkpointer = SlowSave(link, bytes_per_poll)
    wait(session.checkpoints)
    assert bool(link.keep_alives) == bool(bytes_per_poll)
