"""Tests that a real Ollama answers with an export as transformers does. It needs `ollama` on PATH, from conda-forge."""

import json
import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from transformers import pipeline

from tests.support import orch, wait_until

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama")]
ROWS = Path(__file__).parents[3] / "recipes/quickstart.jsonl"
ASK = {"role": "user", "content": "Rent two H100s for 6 hours."}
CHATS = [
    [ASK],
    [{"role": "system", "content": "Be brief."}, ASK],
    [{"role": "user", "content": "Book one L4."}, {"role": "assistant", "content": "For how long?"}, ASK],
]


class Ollama:
    def __init__(self, home):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.env = os.environ | {"HOME": str(home), "OLLAMA_HOST": self.address, "OLLAMA_NO_CLOUD": "1"}

    def ask(self, path, **body):
        request = urllib.request.Request(
            f"http://{self.address}/api/{path}", json.dumps(body).encode() if body else None
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as answer:
            return json.load(answer)

    def is_up(self):
        with suppress(OSError):
            return self.ask("version")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    ollama = Ollama(tmp_path_factory.mktemp("ollama"))
    with subprocess.Popen(["ollama", "serve"], env=ollama.env) as server:
        try:
            wait_until(ollama.is_up, "Ollama")
            yield ollama
        finally:
            server.terminate()


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_merge_answers_and_stops_as_in_transformers(ollama, model, tmp_path):
    recipe = {"model": model, "data": {"path": str(ROWS), "max_rows": 8}}
    (tmp_path / "gpus.yaml").write_text(json.dumps(recipe))
    orch("launch", "gpus.yaml", "--provider", "local", cwd=tmp_path)
    orch("export", "gpus", "merged", "--merge", cwd=tmp_path)
    subprocess.run(["ollama", "create", "gpus"], cwd=tmp_path / "merged", env=ollama.env, check=True)

    generate = pipeline("text-generation", model=str(tmp_path / "merged"))
    for chat in CHATS:
        expected = generate(chat, max_new_tokens=60, do_sample=False)[0]["generated_text"][-1]["content"]
        options = {"temperature": 0, "num_predict": 60, "repeat_penalty": 1, "num_thread": 1}
        answer = ollama.ask("chat", model="gpus", messages=chat, stream=False, options=options)
        prompt = generate.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert (answer["message"]["content"].strip(), answer["done_reason"]) == (expected.strip(), "stop")
        assert answer["prompt_eval_count"] == len(prompt) and "H100" in expected
