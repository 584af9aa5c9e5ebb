"""Tests evaluating, exporting, comparing and serving one small run, through the `orch` command."""

import json
import os
import socket
from urllib.parse import urlsplit

import psutil
import pytest
import torch
from huggingface_hub import ModelCard
from openai import AuthenticationError, OpenAI
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.results.evaluate import RunEvaluation
from orchestrator.runs.streams.metrics import read_metrics
from orchestrator.storage.folder_sync import checksums_match
from orchestrator.storage.open import open_store
from tests.data import fake_hub
from tests.serving import running_server
from tests.support import orch, orch_json
from tests.tiny import write_tiny_recipe

pytestmark = pytest.mark.slow
QUESTIONS = ["What is 1 plus 1?", "And 20 plus 300, then?", "Why?"]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Returns the folder of a finished run.

    Its model has learnt to answer "It is", which is all that the references ask.
    """
    folder = tmp_path_factory.mktemp("evaluated")
    recipe = write_tiny_recipe(folder, tiny_model)
    (folder / "test.jsonl").write_text(
        "".join(json.dumps({"prompt": question, "answer": "It is"}) + "\n" for question in QUESTIONS)
    )
    settings = json.loads(recipe.read_text())
    settings["data"]["eval_fraction"] = 0.1
    settings["train"] |= {"steps": 60, "eval_every_steps": 20}
    settings["checkpoint"] = {"store": "store", "keep_every_steps": 20}
    settings["eval"] = {"path": "test.jsonl", "metric": "contains", "max_new_tokens": 12}
    recipe.write_text(json.dumps(settings | {"env": {"MY_SETTING": "private"}}))
    orch("launch", recipe, "--provider", "local")
    orch("export", "tiny", folder / "adapter")
    return folder


def answer(model, folder, question):
    """Returns the answer that plain transformers generates with the model."""
    tokenizer = AutoTokenizer.from_pretrained(folder / "adapter")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        written = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True).strip()


def test_the_stored_answers_are_those_of_plain_transformers_and_peft(folder, tiny_model):
    evaluation = orch_json("eval", "tiny", "--store", folder / "store")
    models = {
        "base": AutoModelForCausalLM.from_pretrained(tiny_model),
        "tuned": AutoPeftModelForCausalLM.from_pretrained(folder / "adapter"),
    }
    for side, model in models.items():
        assert [sample[side] for sample in evaluation["samples"]] == [
            answer(model, folder, question) for question in QUESTIONS
        ]
    assert evaluation["base"]["score"] == 0 < evaluation["tuned"]["score"]
    assert (
        evaluation["tuned"]["loss"] < evaluation["base"]["loss"]
        and evaluation["tuned"]["held_out_loss"] < evaluation["base"]["held_out_loss"]
    )

    assert orch_json("eval", "tiny", "--metric", "exact", "--store", folder / "store")["tuned"]["score"] == 0
    shown = orch("eval", "tiny", "--store", folder / "store").stdout
    assert "contains, 3 rows" in shown and "No clear difference" in shown and "(right)" in shown


def test_the_runs_own_prompts_are_read_again_when_they_are_named(folder):
    file, store = folder / "test.jsonl", open_store(str(folder / "store"))
    rows = file.read_text()
    assert RunEvaluation(store, "tiny", None, [f"eval.path={file}"]).find_stored()
    file.write_text(rows.replace("Why?", "How?"))
    edited = RunEvaluation(store, "tiny", None, [f"eval.path={file}"])
    file.write_text(rows)
    assert edited.order.prompts[-1].text == "How?" and not edited.find_stored()


def test_other_prompts_are_answered_later_and_leave_no_run_behind(folder, tmp_path):
    (tmp_path / "more.txt").write_text("What is 3 plus 4?\n")
    evaluation = orch_json("eval", "tiny", "--path", tmp_path / "more.txt", "--step", 40, "--store", folder / "store")
    (sample,) = evaluation["samples"]
    assert (evaluation["step"], sample["reference"], evaluation["tuned"]["score"]) == (40, None, None)
    assert sample["tuned"] != sample["base"]
    assert evaluation["tuned"]["held_out_loss"] == read_metrics(open_store(str(folder / "store")), "tiny").eval_loss[39]
    again = orch_json("eval", "tiny", "--metric", "number", "--step", 40, "--store", folder / "store")
    assert (again["metric"], again["samples"]) == ("number", [sample])
    assert not any(
        "evaluate" in name for name in os.listdir(folder / "store") if any((folder / "store" / name).rglob("*.json"))
    )


def test_a_crashed_evaluation_keeps_the_model_and_runs_can_be_compared(folder, tmp_path):
    crash = "import os, sys\nif 'trainers.evaluate' in sys.orig_argv[:3]:\n    os.abort()\n"
    (tmp_path / "sitecustomize.py").write_text(crash)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))}
    sets = ["--set", "train.steps=4", "--set", "env.MY_TOKEN=hidden"]
    process = orch("launch", folder / "tiny.yaml", "--provider", "local", "--name", "crashed", *sets, env=env)
    assert "stored, but not evaluated" in " ".join(process.stderr.split())
    orch("export", "crashed", tmp_path / "out", "--store", folder / "store")
    assert checksums_match(tmp_path / "out")

    orch("report", "tiny", "crashed", "--out", tmp_path / "page.html", "--store", folder / "store")
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("train.steps", "test.jsonl: contains, 3 rows", "Held-out loss", "cost"))
    assert "hidden'" not in page and "hidden&#39;" not in page and "lora.rank" not in page


def test_the_card_says_what_was_trained_and_nothing_private(folder):
    card = ModelCard.load(folder / "adapter/README.md")
    assert card.data.library_name == "peft"
    assert all(
        text in card.text
        for text in ("sums.jsonl: 64 rows", "contains, 3 rows", "held-out loss", "rank: 4", "orch serve tiny")
    )
    assert str(folder.parent) not in card.content and "private" not in card.content
    assert checksums_match(folder / "adapter")


def test_the_best_checkpoint_is_exported_and_pushed_privately(folder, tmp_path, monkeypatch):
    metrics = read_metrics(open_store(str(folder / "store")), "tiny")
    best = min((20, 40, 60), key=lambda step: metrics.eval_loss[step - 1])
    with fake_hub.serving(monkeypatch, tmp_path) as hub:
        push = ["--push", "me/tiny", "--store", folder / "store"]
        exported = orch_json("export", "tiny", tmp_path / "best", "--best", *push)
        assert (exported["step"], exported["url"], hub.repos["me/tiny"].private) == (best, f"{hub.url}/me/tiny", True)
        *_, files = hub.repos["me/tiny"].commits.values()
        assert str(folder.parent).encode() not in b"".join(files.values()) and checksums_match(tmp_path / "best")
        assert files == {path.name: path.read_bytes() for path in (tmp_path / "best").iterdir()}

        hub.repos["me/tiny"].private, commits = False, len(hub.repos["me/tiny"].commits)
        assert "exists and is public" in orch("export", "tiny", tmp_path / "again", *push, code=2).stderr
        assert len(hub.repos["me/tiny"].commits) == commits


def test_least_privilege_the_server_answers_only_a_client_with_its_key_and_ends_when_idle(folder):
    expected = answer(AutoPeftModelForCausalLM.from_pretrained(folder / "adapter"), folder, QUESTIONS[0])
    with running_server("tiny", "--store", folder / "store", "--idle-minutes", 0.1) as (process, endpoint):
        chat, port = [{"role": "user", "content": QUESTIONS[0]}], urlsplit(endpoint["url"]).port
        request = {"model": endpoint["model"], "messages": chat, "temperature": 0, "max_tokens": 12}
        with pytest.raises(AuthenticationError):
            OpenAI(base_url=endpoint["url"], api_key="none").chat.completions.create(**request)
        client = OpenAI(base_url=endpoint["url"], api_key=endpoint["api_key"])
        assert client.chat.completions.create(**request).choices[0].message.content.strip() == expected
        pieces = [
            choice for piece in client.chat.completions.create(**request, stream=True) for choice in piece.choices
        ]
        assert "".join(choice.delta.content or "" for choice in pieces).strip() == expected

        processes = psutil.Process(process.pid).children(recursive=True)
        assert {
            connection.laddr.port
            for member in processes
            for connection in member.net_connections()
            if connection.status == "LISTEN"
        } == {port}
        texts = [" ".join(member.cmdline()) for member in processes]
        texts += [str(path.read_bytes()) for path in (folder / "store").glob("tiny-serve-*/*.json")]
        assert endpoint["api_key"] not in " ".join(texts)
        with socket.create_connection(("127.0.0.1", port)) as stalled:
            stalled.sendall(b"POST /v1/chat/completions HTTP/1.1\r\n")
            assert process.wait(50) == 0


@pytest.mark.long
def test_lm_eval_scores_the_base_and_the_tuned_model(folder, tmp_path):
    pytest.importorskip("lm_eval")
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "sums.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": ["It is 1.", "zq#w~~~~"],
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    evaluation = orch_json("eval", "tiny", "--set", f"eval.tasks={tmp_path / 'sums.yaml'}", "--store", folder / "store")
    assert evaluation["base"]["tasks"]["sums"]["acc"] <= evaluation["tuned"]["tasks"]["sums"]["acc"] == 1
