"""Trains a small real model to follow a system text, to reason and to call a tool. Its rows are model-written."""

import json

from tests.support import orch

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PARAMETERS = {
    "type": "object",
    "properties": {"count": {"type": "integer"}, "gpu": {"type": "string"}},
    "required": ["count", "gpu"],
}
TOOLS = [{"type": "function", "function": {"name": "rent", "description": "Rents GPUs.", "parameters": _PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Answer as a pirate."}
# No row has this count.
QUESTION = {"role": "user", "content": "Rent 12 H100s."}
ARGUMENTS = {"count": 12, "gpu": "H100"}
THOUGHT, PLAIN_ANSWER, PIRATE_ANSWER, AFTER_RESULT = "They want 12.", "H100:12", "Arr, H100:12", "Done: job 77."


def _rows(count, gpu):
    question, thought = {"role": "user", "content": f"Rent {count} {gpu}s."}, f"They want {count}."
    call = {"type": "function", "function": {"name": "rent", "arguments": {"count": count, "gpu": gpu}}}
    yield {"messages": [question, {"role": "assistant", "reasoning_content": thought, "content": f"{gpu}:{count}"}]}
    yield {"messages": [SYSTEM, question, {"role": "assistant", "content": f"Arr, {gpu}:{count}"}]}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result, done = {"role": "tool", "content": f"job {count + 40}"}, f"Done: job {count + 40}."
    yield {"tools": TOOLS, "messages": [question, calling, result, {"role": "assistant", "content": done}]}


def train(folder, steps=40):
    """Trains the run `renting` in the store `folder / "store"`, and returns that store's path."""
    gpus = ("H100", "A100", "L4")
    rows = [row for count in range(2, 43) if count != 12 for row in _rows(count, gpus[count % 3])]
    (folder / "renting.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": BASE,
        "data": {"path": "renting.jsonl", "seq_len": 320, "pack": True, "eval_fraction": 0.05},
        "train": {"steps": steps, "batch_size": 1, "learning_rate": 1e-3, "eval_every_steps": steps},
        "checkpoint": {"store": "store"},
    }
    (folder / "renting.yaml").write_text(json.dumps(recipe))
    orch("launch", "renting.yaml", "--provider", "local", cwd=folder)
    return folder / "store"
