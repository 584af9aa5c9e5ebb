"""Tests `orch.Loop` in this process, without `orch launch`."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from orch import InputError, Loop, OrchError
from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store
from tests.support import orch_json
from trainers.integrations import state_json


class Crash(Exception):
    pass


def train(store, *, at_step=lambda step: None, width=8, **options):
    """Trains for 12 steps, and returns the weights and the notes.

    The loop holds every supported kind of state, and uses every random number generator.
    """
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    layers = [torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.3), torch.nn.Linear(width, 4)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[5].weight = model[4].weight
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9])
    notes, generator = {"best": float("inf")}, torch.Generator().manual_seed(1)
    state = {"model": model, "average": average, "optimizer": optimizer, "scheduler": scheduler, "notes": notes}
    with Loop(state, per_rank={"data": generator}, store=store, name="mine", every_steps=4, **options) as loop:
        for step in loop.steps(12):
            inputs = torch.randn(16, 4, generator=generator) * random.random() + np.random.rand()
            loss = (model(inputs) - inputs).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
            notes["best"] = min(notes["best"], loss.item())
            loop.log(loss=loss)
            at_step(step)
        loop.log(eval_loss=notes["best"])
    return [tensor.tolist() for module in (model, average) for tensor in module.state_dict().values()], notes


def crash_at(when):
    def at_step(step):
        if step == when:
            raise Crash

    return at_step


@pytest.mark.parametrize("overlap", [False, True])
def test_a_loop_that_is_run_again_goes_on_to_the_same_result(tmp_path, overlap):
    for step in (6, 11):
        with pytest.raises(Crash):
            train(tmp_path / "broken", at_step=crash_at(step), overlap=overlap)
    ran = []
    result = train(tmp_path / "broken", at_step=ran.append, overlap=overlap)

    assert ran == [9, 10, 11, 12]
    assert result == train(tmp_path / "unbroken") == train(tmp_path / "broken", at_step=crash_at(12))
    metrics = read_metrics(open_store(str(tmp_path / "broken")), "mine")
    assert (metrics.step.tolist(), metrics.eval_loss[-1]) == (list(range(1, 13)), result[1]["best"])


def test_sigterm_saves_and_exits_and_orch_lists_the_checkpoints(tmp_path):
    with pytest.raises(SystemExit) as stop:
        train(tmp_path, at_step=lambda step: step == 6 and os.kill(os.getpid(), signal.SIGTERM))
    assert stop.value.code == 75

    listed = orch_json("checkpoints", "mine", "--store", tmp_path, "--verify")["checkpoints"]
    assert [(checkpoint["step"], checkpoint["ok"]) for checkpoint in listed] == [(4, True), (6, True)]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_forked_child_still_dies_of_sigterm(tmp_path):
    with Loop({"notes": {}}, store=tmp_path, name="mine") as loop:
        for _ in loop.steps(2):
            child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
            child.start()
            child.join()
            assert child.exitcode == -signal.SIGTERM
    assert loop.step == 2


def test_a_changed_model_or_state_is_refused(tmp_path):
    train(tmp_path)
    with pytest.raises(OrchError, match="does not fit model"):
        train(tmp_path, width=9)
    with pytest.raises(InputError, match=r"registers \['other'\]"), Loop({"other": {}}, store=tmp_path, name="mine"):
        pass


def test_the_frozen_base_of_a_peft_model_is_not_saved(tmp_path):
    model = torch.nn.ModuleDict({"base": torch.nn.Linear(500, 500).requires_grad_(False), "own": torch.nn.Linear(2, 2)})
    model.peft_config = {}
    for total in (1, 2):
        with Loop({"model": model}, store=tmp_path, name="mine") as loop:
            assert list(loop.steps(total)) == [total]
    assert list_checkpoints(open_store(str(tmp_path)), "mine")[-1].raw_bytes < 100_000


@pytest.mark.parametrize(
    ("state", "options", "words"),
    [
        ({"a": {}}, {"store": None}, "need a store"),
        ({"a": {}}, {"name": "../up"}, "name: "),
        ({"a": {}}, {"every_steps": 0}, "every_steps"),
        (torch.nn.Linear(1, 1), {}, "by name"),
        ({"count": 3}, {}, "count, a int"),
        ({"notes": {"f": print}}, {}, "notes.f"),
    ],
)
def test_mistakes_are_named_before_the_first_step(tmp_path, state, options, words):
    with pytest.raises(InputError, match=words), Loop(state, **{"store": tmp_path, "name": "mine"} | options):
        pass


def test_a_launched_run_is_not_taken_over(tmp_path):
    open_store(str(tmp_path)).put("mine/events/1.json", b"{}")
    with pytest.raises(InputError, match="orch resume mine"):
        train(tmp_path)


def test_a_users_own_trainers_folder_is_named_as_the_obstacle(tmp_path):
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "__init__.py").touch()
    result = subprocess.run(
        [sys.executable, "-c", "from orch import Loop"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "hides orch's package" in result.stderr


def test_state_keeps_its_types_without_pickle():
    value = {1: (2, [None, -np.inf]), "c": Counter([5, 5]), (0, "k"): {b"\xff", range(3)}, "n": np.float32(0.1)}
    tensors = [torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0, 2), torch.eye(3, dtype=torch.bool).T]
    back, back_tensors = state_json.from_json(
        state_json.to_json([value, tensors], "state", state_json.to_inline), state_json.from_inline
    )
    assert back == value and [type(item) for item in back.values()] == [type(item) for item in value.values()]
    assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(tensors, back_tensors, strict=True))


def test_the_step_with_the_lowest_held_out_loss_is_kept_through_a_crash_and_can_be_loaded(tmp_path):
    def run(crash_step):
        notes = {"step": 0}
        with Loop({"notes": notes}, store=tmp_path, name="mine", every_steps=4, keep=1) as loop:
            for step in loop.steps(12):
                notes["step"] = step
                loop.log(eval_loss=abs(step - 3))
                crash_at(crash_step)(step)
            return loop.load_best(), notes["step"]

    with pytest.raises(Crash):
        run(10)
    assert run(None) == (3, 3)
    assert [manifest.step for manifest in list_checkpoints(open_store(str(tmp_path)), "mine")] == [3, 12]
