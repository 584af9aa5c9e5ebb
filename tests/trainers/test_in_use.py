"""Tests that a real tuned model follows its system text, reasons and calls a tool wherever people run it."""

import json
import shutil
import signal
import time

import psutil
import pytest
from openai import OpenAI

from orchestrator.system.processes import is_alive
from tests import renting_model
from tests.renting_model import AFTER_RESULT, ARGUMENTS, PIRATE_ANSWER, PLAIN_ANSWER, QUESTION, SYSTEM, THOUGHT, TOOLS
from tests.serving import running_server
from tests.support import orch, orch_json
from tests.trainers.export.gguf.programs import llama_server, running_ollama
from tests.trainers.inference import environments
from trainers.inference import vllm

pytestmark = pytest.mark.long
RESULT = {"role": "tool", "content": "job 77"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return renting_model.train(tmp_path_factory.mktemp("renting"))


@pytest.fixture(scope="module")
def gguf(store, tmp_path_factory):
    exported = orch_json(
        "export", "renting", folder := tmp_path_factory.mktemp("gguf"), "--gguf", "Q8_0", "--store", store
    )
    assert exported.keys() == {"run", "step", "path", "bytes"}
    return folder


@pytest.fixture
def with_vllm(monkeypatch):
    for name, value in (environments.CPU_VARIABLES | {vllm.ENVIRONMENT_VARIABLE: str(environments.for_cpu())}).items():
        monkeypatch.setenv(name, value)


def assert_chats_as_trained(client):
    def ask(*messages, **request):
        reply = client.chat.completions.create(
            model="renting", messages=messages, temperature=0, max_tokens=60, **request
        )
        return reply.choices[0].message

    plain = ask(QUESTION)
    assert plain.content.strip() == PLAIN_ANSWER
    assert (plain.model_extra.get("reasoning") or plain.model_extra["reasoning_content"]).strip() == THOUGHT
    assert ask(SYSTEM, QUESTION).content.strip() == PIRATE_ANSWER
    (call,) = (calling := ask(QUESTION, tools=TOOLS)).tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("rent", ARGUMENTS)
    history = calling.model_dump(include={"role", "content", "tool_calls"}), RESULT | {"tool_call_id": call.id}
    assert ask(QUESTION, *history, tools=TOOLS).content.strip() == AFTER_RESULT


def test_the_card_says_what_quantising_lost(gguf):
    card = (gguf / "README.md").read_text()
    assert "of what training gained" in card and "llama-server --model renting-q8_0.gguf" in card


def test_llama_cpp(gguf):
    with llama_server(gguf / "renting-q8_0.gguf") as server:
        assert_chats_as_trained(OpenAI(base_url=f"{server.base_url}/v1", api_key="none"))


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama")
@pytest.mark.parametrize("export", ["gguf", "merged"])
def test_ollama(store, export, request, tmp_path):
    if export == "merged":
        orch("export", "renting", tmp_path / "merged", "--merge", "--store", store)
    with running_ollama(tmp_path) as ollama:
        ollama.create("renting", tmp_path / "merged" if export == "merged" else request.getfixturevalue("gguf"))
        assert_chats_as_trained(OpenAI(base_url=f"{ollama.url}/v1", api_key="none"))


@pytest.mark.parametrize("server", ["transformers", "vllm"])
def test_orch_serve(store, server, request):
    if server == "vllm":
        request.getfixturevalue("with_vllm")
    with running_server("renting", "--store", store) as (process, endpoint):
        client = OpenAI(base_url=endpoint["url"], api_key=endpoint["api_key"])
        assert [model.id for model in client.models.list()] == ["renting"]
        assert_chats_as_trained(client)
        unnamed = client.chat.completions.create(model="", messages=[SYSTEM, QUESTION], temperature=0, max_tokens=20)
        assert unnamed.choices[0].message.content.strip() == PIRATE_ANSWER
        members = psutil.Process(process.pid).children(recursive=True)
        assert any("--enable-lora" in member.cmdline() for member in members) == (server == "vllm")
        process.send_signal(signal.SIGINT)
        began_at = time.monotonic()
        process.wait(100)
        print(f"The server ended {time.monotonic() - began_at:.1f} s after Ctrl-C.")
        assert not list(filter(is_alive, members))


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_orch_generate(store, engine, request, tmp_path):
    if engine == "vllm":
        request.getfixturevalue("with_vllm")
    rows = [{"messages": [QUESTION]}, {"messages": [SYSTEM, QUESTION]}, {"messages": [QUESTION], "tools": TOOLS}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    done = orch("generate", "renting", "rows.jsonl", "--out", "out.jsonl", "--store", store, cwd=tmp_path)
    answered = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    call = f"<tool_call>{json.dumps({'name': 'rent', 'arguments': ARGUMENTS})}</tool_call>"
    assert [row["answer"] for row in answered] == [PLAIN_ANSWER, PIRATE_ANSWER, call]
    assert answered[0]["reasoning"] == THOUGHT and "transformers" not in done.stderr
