"""Every shipped recipe that uses the built-in trainer runs with `--smoke`, here with no hub to reach."""

import base64
import json
from pathlib import Path

import pytest

from orchestrator.recipe.load import load_recipe
from tests.support import orch, orch_json
from tests.vision import as_file, picture, write_vision_model

RECIPES = [path for path in sorted(Path(__file__).parents[1].glob("recipes/*.yaml")) if not load_recipe(path).command]
IN_CI = ("quickstart", "llama70b_zero3")
# Each function makes a row with the columns of that public data set.
ROWS = {
    "yahma/alpaca-cleaned": lambda n: {"instruction": "Double this.", "input": str(n), "output": str(2 * n)},
    "HuggingFaceH4/ultrachat_200k": lambda n: {
        "prompt": f"Double {n}.",
        "prompt_id": f"{n:064x}",
        "messages": [{"content": f"Double {n}.", "role": "user"}, {"content": str(2 * n), "role": "assistant"}],
    },
    "HuggingFaceH4/Multilingual-Thinking": lambda n: {
        "reasoning_language": "French",
        "developer": "Calculate.",
        "user": f"Double {n}.",
        "analysis": f"Deux fois {n}.",
        "final": str(2 * n),
        "messages": [
            {"content": "Calculate.", "role": "system", "thinking": None},
            {"content": f"Double {n}.", "role": "user", "thinking": None},
            {"content": str(2 * n), "role": "assistant", "thinking": f"Deux fois {n}."},
        ],
    },
    "trl-lib/llava-instruct-mix": lambda n: {
        "images": [base64.b64encode(as_file(picture(n))).decode()],
        "prompt": [{"content": "What is this?", "role": "user"}],
        "completion": [{"content": f"Picture {n}.", "role": "assistant"}],
    },
    "openai/gsm8k": lambda n: {"question": f"What is twice {n}?", "answer": f"Double it.\n#### {2 * n}"},
    "HuggingFaceFW/fineweb-edu": lambda n: {"text": f"Twice {n} is {2 * n}. " * 5, "id": str(n), "score": 3.0},
}
pytestmark = pytest.mark.slow


@pytest.fixture
def offline(tmp_path):
    return {"env": {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}, "cwd": tmp_path}


@pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.stem, marks=() if path.stem in IN_CI else pytest.mark.long) for path in RECIPES]
)
def test_a_shipped_recipe_passes_its_smoke_test(path, tiny_model, tmp_path, offline):
    recipe, sets = load_recipe(path), ["--set", f"tokenizer={tiny_model}"]
    if recipe.data.max_image_pixels:  # The processor is that of the model, and not of a tokenizer.
        sets = ["--set", f"model={write_vision_model('idefics3', tmp_path / 'model')}"]
    if row := ROWS.get(recipe.data.path):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row(n)) + "\n" for n in range(200)))
        sets += ["--set", "data.path=rows.jsonl", "--set", "data.subset="]

    status = orch_json("launch", path, "--smoke", *sets, **offline)

    assert status["state"] == "succeeded"
    assert [attempt["ended"] for attempt in status["attempts"]] == ["preempted", "succeeded"]
    assert status["attempts"][1]["from_step"] > 0
    orch("export", status["run"], "out", **offline)
    weights = "adapter_model.safetensors" if "lora" in recipe.method else "model.safetensors"
    assert 10_000 < (tmp_path / "out" / weights).stat().st_size < 1_000_000


def test_a_smoke_test_with_no_access_names_the_substitutes(offline):
    path = next(path for path in RECIPES if path.stem == "llama7b_lora")
    message = orch("launch", path, "--smoke", code=1, **offline).stderr
    assert "--set tokenizer=" in message
    assert "--set data.path=" in message
