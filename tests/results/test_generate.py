"""Tests `orch generate` on this computer, with a tiny run and with its base."""

import json
import signal
import subprocess
import tracemalloc

import psutil
import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from orchestrator.evaluation.generation import Answer, Sampling, put_part, stored_parts
from orchestrator.recipe.schema import DataSource
from orchestrator.results.generate import Answerer, Generation
from orchestrator.storage.open import open_store
from tests.support import ORCH, orch, orch_json, wait_until
from tests.tiny import write_tiny_recipe

pytestmark = pytest.mark.slow
SAMPLED = ("--temperature", 1, "--seed", 3, "--max-new-tokens", 24)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


def questions(count):
    return [{"id": number, "prompt": f"What is {number % 8} plus {'1' * (number % 30)}?"} for number in range(count)]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    orch("launch", write_tiny_recipe(folder, tiny_model), "--provider", "local", "--set", "train.steps=60")
    return folder


@pytest.fixture
def store(folder, monkeypatch):
    monkeypatch.setenv("ORCH_STORE", str(folder / "store"))
    return open_store(str(folder / "store"))


def test_rows_get_the_answers_of_plain_transformers_and_can_be_trained_on(folder, store, tmp_path):
    rows = [{"prompt": "What is 1 plus 2?", "id": "a"}, {"prompt": "", "id": "b"}, {"prompt": "x" * 3000, "id": "c"}]
    rows += [{"prompt": "What is 7 plus 7?", "id": "d"}]
    out = tmp_path / "new/out.jsonl"
    done = orch(
        "generate", "tiny", write_rows(tmp_path / "in.jsonl", rows), "--out", out, "--max-new-tokens", 30, "--json"
    )
    assert json.loads(done.stdout) == {"run": "tiny", "path": str(out), "rows": 4}
    assert "null for an answer: 2 of 4" in done.stderr and store.folders("")[-1] == "tiny"

    orch("export", "tiny", tmp_path / "adapter")
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "adapter") for kind in (AutoPeftModelForCausalLM, AutoTokenizer)
    )

    def answer(row):
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True).strip()

    assert read_rows(out) == [row | {"answer": answer(row) if row["id"] in "ad" else None} for row in rows]
    prepared = orch_json("data", folder / "tiny.yaml", "--set", f"data.path={out}")
    assert prepared["trained_tokens"] == sum(len(f" {row['answer']}") + 1 for row in read_rows(out) if row["answer"])


def test_a_killed_and_an_interrupted_generation_go_on_to_the_unbroken_output(store, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", questions(2000))
    orch("generate", "tiny", rows, "--out", tmp_path / "unbroken.jsonl", *SAMPLED)

    def stored():
        return {entry.key: entry.version for entry in store.list("") if "/answers/" in entry.key}

    arguments = ["generate", "tiny", rows, "--out", tmp_path / "broken.jsonl", *SAMPLED]
    with subprocess.Popen([*ORCH, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as command:
        first = wait_until(stored, "the first part")
        for process in psutil.Process(command.pid).children():
            process.kill()
        wait_until(
            lambda: (
                len(store.list(f"{next(iter(first)).partition('/')[0]}/attempts/")) and len(stored()) > len(first) + 3
            ),
            "a second worker",
        )
        command.send_signal(signal.SIGINT)
        said = command.communicate(timeout=100)[1]
    assert command.returncode == 130 and "Attempt 2" in said and not (tmp_path / "broken.jsonl").exists()
    assert first.items() <= stored().items()
    assert "Going on with" in orch(*arguments).stderr
    assert (tmp_path / "broken.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
    answered = read_rows(tmp_path / "broken.jsonl")
    assert [row["id"] for row in answered] == list(range(2000)) and len({row["answer"] for row in answered}) > 200


def test_a_base_without_a_template_continues_each_line(tiny_model, store, tmp_path):
    (tmp_path / "in.txt").write_text("Once\nupon a time\n")
    done = orch("generate", tiny_model, "in.txt", "--out", "out.jsonl", "--max-new-tokens", 5, cwd=tmp_path)
    answered = read_rows(tmp_path / "out.jsonl")
    assert [(row["prompt"], row["finish_reason"]) for row in answered] == [
        ("Once", "length"),
        ("upon a time", "length"),
    ]
    assert "cut off: 2 of 2" in done.stderr and all(row["answer"] for row in answered)


@pytest.mark.parametrize(
    ("file", "out", "message"),
    [
        ("sums.jsonl", "tiny.yaml", "overwrites nothing"),
        ("sums.jsonl", "out.csv", "JSON Lines"),
        ("sums.jsonl", "tiny.yaml/out.jsonl", "Cannot write to"),
        ("sum.jsonl", "out.jsonl", "Did you mean sums.jsonl"),
    ],
)
def test_bad_input_is_refused_before_a_run_is_stored(folder, store, file, out, message):
    assert message in " ".join(orch("generate", "tiny", file, "--out", out, cwd=folder, code=2).stderr.split())
    assert store.folders("")[-1] == "tiny"


def test_of_two_parts_that_begin_at_one_row_only_the_first_counts(tmp_path):
    store = open_store(str(tmp_path))
    for rows in (range(4), range(4, 8), range(2), range(2, 4), range(12, 16)):
        put_part(store, "run", rows, [Answer([], True)] * len(rows))
        wait_until(lambda: store.now() > max(entry.modified_at for entry in store.list("")) + 0.02, "the clock")
    assert list(stored_parts(store, "run")) == [range(4), range(4, 8)]


def test_memory_is_flat_and_a_damaged_part_costs_only_its_own_answers(store, tmp_path):
    answerer, peaks = Answerer.of_run(store, "tiny", None, tmp_path), []
    for count in (200, 200, 2000):
        (scratch := tmp_path / str(len(peaks))).mkdir()
        rows = write_rows(scratch / "in.jsonl", [row | {"notes": "n" * 20_000} for row in questions(count)])
        answers, warnings = open_store(str(scratch / "store")), []
        tracemalloc.start()
        generation = Generation(answerer, DataSource(path=str(rows)), Sampling(max_new_tokens=8), scratch, str, str)
        for start in range(0, count, 100):
            put_part(answers, generation.run, range(start, start + 100), [Answer([70], True)] * 100)
        answers.put(answers.list("")[1].key, b"damaged")
        generation.write(answers, scratch / "out.jsonl", warnings.append)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
    assert [row["id"] for row in read_rows(scratch / "out.jsonl") if row["answer"] is None] == list(range(100, 200))
    assert warnings == ["The answers of rows 101 to 200 are damaged in the store, and are null."]
