"""Tests that ranks which share their rows of tokens train as one process does."""

import numpy as np
import pytest
import torch

from tests.support import orch, orch_json
from tests.trainers.train.builders import assert_same_gradients, torchrun
from tests.trainers.train.parallel import shared_rows
from tests.trainers.train.parallel.shared_rows import CASES, RANKS, first_step
from tests.trainers.train.test_architectures import small_base
from tests.trainers.train.test_loop import assert_same_run

pytestmark = pytest.mark.slow
# The frequencies change past 12 tokens, which some examples exceed and some ranks' stretches do not.
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Returns a folder with a model of each family, and with the results of training them on four ranks."""
    folder = tmp_path_factory.mktemp("context")
    for kind in {case.model for case in CASES.values()}:
        base = small_base(kind)
        if kind == "phi3":
            base.settings.update(rope_parameters=LONG_ROPE, original_max_position_embeddings=12)
        base.load(torch.float32, torch.device("cpu")).save_pretrained(folder / kind)
    torchrun(RANKS, shared_rows, folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_four_ranks_give_the_loss_and_the_gradients_of_one(folder, name):
    (gradients, *figures), (expected, *expected_figures) = (
        torch.load(folder / "results.pt")[name],
        first_step(folder, name),
    )
    assert_same_gradients(gradients, expected, CASES[name].precision)
    for figure, expected_figure in zip(figures, expected_figures, strict=True):
        assert figure == pytest.approx(expected_figure, rel=1e-4 if CASES[name].precision == "fp32" else 0.03)


LONG_CONTEXT = ["train.context_parallel=2", "train.tiled_mlp=true", "train.activation_offload=true"]


@pytest.mark.parametrize(
    "sets",
    [
        pytest.param(["method=lora"], id="lora"),
        pytest.param(["method=full", "train.zero_stage=3", "train.precision=bf16"], id="zero3", marks=pytest.mark.long),
    ],
)
def test_a_killed_run_has_the_same_bits_on_the_same_layout(runs, sets, tmp_path, request):
    name = f"context-{request.node.callspec.id}"
    runs.launch(name, *sets, *LONG_CONTEXT, options=["--ranks", "2"])
    status = runs.launch(f"{name}-killed", *sets, *LONG_CONTEXT, options=["--ranks", "2", "--preempt-at", "5"])

    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 4]
    assert_same_run(runs, f"{name}-killed", name, tmp_path)


@pytest.mark.long
def test_a_run_goes_on_under_other_layouts_with_the_losses_of_one_process(runs):
    """Two ranks share each row under ZeRO-3, then four in two groups, and then two ranks share none under ZeRO-2."""
    whole = ["method=full", "train.schedule=constant"]
    runs.launch("context-one", *whole)
    first = [*whole, "train.zero_stage=3", "train.steps=6", *LONG_CONTEXT]
    runs.launch("context-moved", *first, options=["--ranks", "2,4", "--preempt-at", "3"])
    changes = ["train.steps=10", "train.context_parallel=1", "train.zero_stage=2", "train.tiled_mlp=false"]
    sets = [f"--set={change}" for change in changes]
    status = orch_json("resume", "context-moved", "--store", runs.store.url, "--ranks", "2", *sets)

    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 2, 6]
    np.testing.assert_allclose(runs.metrics("context-moved").loss, runs.metrics("context-one").loss, rtol=1e-4)


def test_a_number_of_ranks_that_the_groups_do_not_divide_is_refused_before_the_run(runs):
    arguments = ["--provider=local", "--name=context-odd", "--set=train.context_parallel=2", "--ranks=2,3"]
    refusal = orch("launch", runs.folder / "counting.yaml", *arguments, code=2)
    assert "train.context_parallel 2 does not divide 3 ranks" in refusal.stderr
    assert not runs.store.list("context-odd/")
