"""Tests exporting, evaluating, serving and going on from one tiny run that trained on images."""

import base64
import json

import pytest
import torch
from openai import BadRequestError, OpenAI
from peft import PeftModel
from PIL import Image

from orchestrator.runs.journal import load_spec
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.open import open_store
from tests.conformance.stages import load_with_transformers
from tests.data.workspace import jsonl
from tests.serving import running_server
from tests.support import orch, orch_json
from tests.vision import as_file, message, own_inputs, own_processor, write_vision_model

pytestmark = pytest.mark.slow
COLOURS, QUESTION, MAX_PIXELS = ("red", "blue"), "Colour?", 8192


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Returns the folder of a run whose model names an image's colour."""
    folder = tmp_path_factory.mktemp("colours")
    write_vision_model("qwen3_vl", folder / "base")
    for name, count in (("train", 32), ("test", 4)):
        rows = [{"image": f"{name}{n}.png", "question": QUESTION, "answer": COLOURS[n % 2]} for n in range(count)]
        for number, row in enumerate(rows):
            Image.new("RGB", (150 + 9 * number + count, 120), row["answer"]).save(folder / row["image"])
        (folder / f"{name}.jsonl").write_text(jsonl(rows))
    recipe = {
        "model": "./base",
        "data": {"path": "train.jsonl", "max_image_pixels": MAX_PIXELS},
        "train": {"steps": 60, "batch_size": 4, "learning_rate": 0.01},
        "eval": {"path": "test.jsonl", "metric": "exact", "max_new_tokens": 8},
        "checkpoint": {"store": "store"},
    }
    (folder / "colours.yaml").write_text(json.dumps(recipe))
    orch("launch", "colours.yaml", "--provider", "local", cwd=folder)
    return folder


@pytest.fixture(autouse=True)
def store(folder, monkeypatch):
    monkeypatch.setenv("ORCH_STORE", str(folder / "store"))
    return open_store(str(folder / "store"))


def test_an_evaluation_shows_each_row_its_own_image(folder):
    scores = orch_json("eval", "colours")
    assert (scores["base"]["score"], scores["tuned"]["score"]) == (0, 1)


@pytest.mark.parametrize("merge", [False, True])
def test_an_export_has_the_processor_that_trained_it(folder, tmp_path, merge):
    orch("export", "colours", out := tmp_path / "out", *["--merge"] * merge)
    model = load_with_transformers(out if merge else folder / "base")
    model, processor = model if merge else PeftModel.from_pretrained(model, out), own_processor(out, "qwen3_vl")
    for colour in COLOURS:
        images = [Image.new("RGB", (900, 700), colour)]
        inputs = own_inputs(processor, [message("user", None, QUESTION)], images, is_prompt=True)
        assert len(inputs["pixel_values"]) * 16 * 16 <= MAX_PIXELS
        with torch.no_grad():
            written = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(written, skip_special_tokens=True).strip() == colour
    assert 'pipeline("image-text-to-text"' in (out / "README.md").read_text()


def test_a_format_that_would_lose_the_tower_is_refused(tmp_path):
    assert "images" in orch("export", "colours", tmp_path / "out", "--gguf", "q8_0", code=2).stderr
    assert not (tmp_path / "out").exists()


def test_generated_rows_keep_their_images_and_can_be_trained_on(folder, tmp_path):
    rows = [{"prompt": QUESTION, "image": "test1.png"}, {"prompt": "None?"}, {"prompt": QUESTION, "image": "test0.png"}]
    (folder / "asked.jsonl").write_text(jsonl(rows))
    orch("generate", "colours", "asked.jsonl", "--out", "answers.jsonl", "--max-new-tokens", 8, cwd=folder)
    answered = list(map(json.loads, (folder / "answers.jsonl").read_text().splitlines()))
    assert [(row["image"], row["answer"]) for row in answered[::2]] == [("test1.png", "blue"), ("test0.png", "red")]
    prepared = orch_json("data", "colours.yaml", "--set", "data.path=answers.jsonl", "--set", "eval=", cwd=folder)
    assert prepared["images"]["shown"] == 2


def test_rows_that_are_written_to_another_folder_still_name_their_own_images(folder, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "test1.png")
    orch("generate", "colours", folder / "test.jsonl", "--out", out := tmp_path / "out.jsonl", "--max-new-tokens", 8)
    recipe = [folder / "colours.yaml", "--set", "eval=", "--set"]
    written, original = (orch_json("data", *recipe, f"data.path={path}") for path in (out, folder / "test.jsonl"))
    assert written["fingerprint"] == original["fingerprint"] and not [w for w in written["warnings"] if "image" in w]


def test_least_privilege_stored_images_are_as_private_as_their_files(folder, tmp_path):
    (tmp_path / "pics").mkdir()
    for name, colour in zip(("train", "test"), COLOURS, strict=True):
        Image.new("RGB", (64, 64), colour).save(path := tmp_path / f"pics/{name}.png")
        path.chmod(0o600)
        (tmp_path / f"{name}.jsonl").write_text(jsonl([{"image": str(path), "question": QUESTION, "answer": colour}]))
    sets = [f"data.path={tmp_path}/train.jsonl", f"eval.path={tmp_path}/test.jsonl", "train.steps=1"]
    orch(
        "launch",
        folder / "colours.yaml",
        "--provider=local",
        f"--store={tmp_path}/store",
        *(f"--set={s}" for s in sets),
    )
    stored = list((tmp_path / "store").rglob("image*"))
    assert len(stored) == 2 and {path.stat().st_mode & 0o077 for path in stored} == {0}


def test_a_run_from_an_exported_adapter_scales_images_as_that_was_trained(folder, tmp_path):
    orch("export", "colours", tmp_path / "adapter")
    (tmp_path / "more.yaml").write_text(json.dumps({"model": "./adapter", "data": {"path": f"{folder}/train.jsonl"}}))
    assert orch_json("data", tmp_path / "more.yaml")["images"] == orch_json("data", folder / "colours.yaml")["images"]


def test_a_run_that_goes_on_scales_images_as_its_parent_did(folder, store):
    recipe = {"model": "run:colours", "data": {"path": "train.jsonl"}, "train": {"steps": 1, "batch_size": 4}}
    (folder / "more.yaml").write_text(json.dumps(recipe))
    orch("launch", "more.yaml", "--provider", "local", cwd=folder)
    assert read_metrics(store, "more").loss[0] < 0.5 * read_metrics(store, "colours").loss[0]
    assert load_spec(store, "more").setup.image_processor == load_spec(store, "colours").setup.image_processor


def test_the_server_answers_about_an_image_and_fetches_none():
    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
        answer = client.chat.completions.create(
            model="colours", messages=[{"role": "user", "content": content}], max_tokens=8, temperature=0
        )
        return answer.choices[0].message.content.strip()

    with running_server("colours") as (_, endpoint):
        client = OpenAI(base_url=endpoint["url"], api_key=endpoint["api_key"], max_retries=0)
        for colour in COLOURS:
            content = base64.b64encode(as_file(Image.new("RGB", (900, 700), colour), "JPEG")).decode()
            assert ask(f"data:image/jpeg;base64,{content}") == colour
        with pytest.raises(BadRequestError, match="is no data URL"):
            ask(f"{endpoint['url']}/models")
