"""Tests a mixture of three data sources through the real trainer."""

import json
import re

import numpy as np
import pytest

from orchestrator.runs.journal import load_spec
from tests.data.workspace import jsonl, turns
from tests.support import orch
from tests.trainers.train.test_loop import assert_same_run

pytestmark = pytest.mark.slow

# A source's sequences have one length, so a step's tokens tell how many of each it had.
TOKENS = {"text.jsonl": 3, "chat.jsonl": 25, "ids.jsonl": 120}


@pytest.mark.long
def test_a_mixture_that_is_killed_twice_equals_its_unbroken_run_and_has_the_requested_proportions(runs, tmp_path):
    rows = {
        "text.jsonl": [{"text": f"{n:02d}"} for n in range(30)],
        "chat.jsonl": [{"messages": turns(f"{n:03d}", f"{n * 7:03d}")} for n in range(10)],
        "ids.jsonl": [{"input_ids": [2 + (n * at) % 50 for at in range(120)]} for n in range(1, 6)],
    }
    for name, content in rows.items():
        (tmp_path / name).write_text(jsonl(content))
    mix = [{"path": str(tmp_path / name), "weight": weight} for name, weight in zip(rows, (3, 2, 1), strict=True)]
    sets = [f"data.mix={json.dumps(mix)}", "train.batch_size=6"]
    runs.launch("mixed", *sets)

    status = runs.launch("mixed-killed", *sets, options=["--preempt-at", "3,6"])

    assert [attempt["from_step"] for attempt in status["attempts"]] == [0, 2, 6]
    assert_same_run(runs, "mixed-killed", "mixed", tmp_path)
    metrics = runs.metrics("mixed-killed")
    assert set(metrics.tokens.tolist()) == {3 * TOKENS["text.jsonl"] + 2 * TOKENS["chat.jsonl"] + TOKENS["ids.jsonl"]}
    last = [
        line for line in orch("logs", "mixed", "--store", runs.store.url).stdout.splitlines() if "eval_loss" in line
    ][-1]
    losses = {name: float(loss) for name, loss in re.findall(r"eval_loss/(\S+) (\S+)", last)}
    assert list(losses) == list(rows)
    # Each product is a source's held-out rows times the trained tokens of a row.
    held_out = np.array([6 * 2, 2 * 5, 1 * 119])
    assert load_spec(runs.store, "mixed").data.eval_sequences == 6 + 2 + 1
    assert metrics.eval_loss[-1] == pytest.approx(np.average(list(losses.values()), weights=held_out), rel=1e-4)
