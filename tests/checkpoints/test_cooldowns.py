"""Tests which cooldown a run goes on with, and which checkpoints it may then restore and must keep."""

import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.checkpoints.cooldowns import read_cooldown, write_cooldown
from orchestrator.checkpoints.manifest import commit
from orchestrator.checkpoints.ranking import Ranking
from orchestrator.checkpoints.recovery import NoUsableCheckpoint, Recovery
from orchestrator.checkpoints.retention import Retention
from orchestrator.runs.records.cooldown import Cooldown, Descent
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.open import open_store
from tests.checkpoints.saves import FIRST, RUN, SECOND, THIRD, attempts_and_steps, save, truncate
from tests.policy.cases import spec

SPEC = spec(train={"steps": "auto", "schedule": "wsd"})
COOLING = Cooldown(descents=(Descent(after_step=20, last_step=40, cause="budget"),))


@pytest.fixture
def store(tmp_path):
    """Returns a store whose first attempt has cooled down from step 20 to 40."""
    store = open_store(str(tmp_path))
    write_cooldown(store, RUN, FIRST, COOLING)
    for step in (10, 20, 30, 40):
        commit(store, save(store, FIRST, step).replace(cooldown=COOLING.spans if step > 20 else None))
    return store


def restored_step(store, run_spec=SPEC):
    return Recovery(store, RUN, THIRD, pytest.fail, lambda: read_cooldown(store, run_spec)).choose().step


def test_a_run_goes_on_in_its_cooldown_unless_it_was_extended(store):
    assert (read_cooldown(store, SPEC), restored_step(store)) == (COOLING, 40)
    assert restored_step(store, SPEC.replace(extensions=1)) == 20
    assert restored_step(store, spec()) == 40  # Another schedule goes on from the latest checkpoint.


def test_a_worker_that_woke_up_after_it_was_replaced_decides_nothing(store):
    write_cooldown(store, RUN, SECOND, Cooldown())
    assert (read_cooldown(store, SPEC), restored_step(store)) == (Cooldown(), 20)


def test_a_damaged_record_never_puts_the_full_rate_on_cooled_weights(store):
    truncate(store, RunKeys(RUN).attempt(FIRST).cooldown)
    assert restored_step(store) == 20


def test_the_checkpoint_before_the_cooldown_is_kept_until_the_run_has_gone_on_from_it(store):
    Retention(store, RUN, FIRST, keep=1).apply()
    assert attempts_and_steps(store) == [(1, 20), (1, 40)]
    save(store, SECOND, 25, keep=2)
    assert attempts_and_steps(store) == [(1, 20), (2, 25)]
    save(store, SECOND, 30, keep=2)
    assert attempts_and_steps(store) == [(2, 25), (2, 30)]


def test_the_best_step_before_the_cooldown_is_kept_although_the_cooldown_has_a_better_one(store):
    before = Ranking().with_evaluation(10, 2.0).with_evaluation(20, 3.0)
    rankings = {20: before, 40: before.with_evaluation(40, 1.0)}
    for manifest in list_checkpoints(store, RUN):
        commit(store, manifest.replace(ranking=rankings.get(manifest.step)))
    Retention(store, RUN, FIRST, keep=1).apply()
    assert attempts_and_steps(store) == [(1, 10), (1, 20), (1, 40)]


def test_an_extended_run_that_has_only_cooled_checkpoints_does_not_start_again(store):
    store.delete(entry.key for entry in store.list(RunKeys(RUN).checkpoints) if "step-00000040" not in entry.key)
    with pytest.raises(NoUsableCheckpoint, match="from before its cooldown is gone"):
        restored_step(store, SPEC.replace(extensions=1))
