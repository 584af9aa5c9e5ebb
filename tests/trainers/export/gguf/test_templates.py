"""Tests that the real llama.cpp and Ollama render each real chat template as training does."""

import shutil

import pytest

from tests.trainers.export.gguf.programs import llama_server, running_ollama
from tests.trainers.export.gguf.test_gguf import export, trained_run
from tests.trainers.inference.chats import (
    CALLING,
    PLAIN_CHATS,
    RESULTS,
    TEMPLATES,
    TOOL_CHATS,
    TOOLS,
    USER,
    chat_format,
)
from trainers.export import modelfile
from trainers.export.gguf import proof
from trainers.export.gguf.server import LlamaServer

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]
# Ollama's own renderers follow other revisions of these templates, which differ by a newline or a heading.
OTHER_REVISIONS = ("gemma4_v2", "gemma4_v6", "qwen3_coder_v2")
NO_TOOLS_IN_LLAMA_CPP = ("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3", "mistral_medium_3_5")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    export(trained_run(folder), folder / "out")
    return next((folder / "out").glob("*.gguf"))


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("needs ollama")
    with running_ollama(tmp_path_factory.mktemp("ollama")) as ollama:
        yield ollama


def ollama_message(turn):
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in turn.calls]
    return proof.openai_message(turn) | {"tool_calls": calls, "thinking": turn.reasoning}


@pytest.mark.parametrize("name", TEMPLATES)
def test_llama_cpp_passes_the_check_of_prompts(model, name, tmp_path, monkeypatch):
    chat = chat_format(name)
    (tmp_path / "template.jinja").write_text(chat.templates(for_llama_cpp=True)["default"], encoding="utf-8")
    monkeypatch.setattr(proof, "_compare_tokens", lambda *given: None)  # The file has another vocabulary.
    with llama_server(model, "--chat-template-file", tmp_path / "template.jinja") as client:
        assert proof.check_prompts(LlamaServer(client), chat) == (name not in NO_TOOLS_IN_LLAMA_CPP)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in OTHER_REVISIONS])
@pytest.mark.parametrize("trained_reasoning", [False, True])
def test_ollama_renders_the_trained_prompts(ollama, model, name, trained_reasoning, tmp_path):
    chat = chat_format(name, trained_reasoning=trained_reasoning)
    (tmp_path / "Modelfile").write_text(
        "\n".join([f"FROM {model}", *modelfile._chat_lines(chat, "")]), encoding="utf-8"
    )
    ollama.create("probe", tmp_path)
    chats = [(turns, []) for turns in PLAIN_CHATS]
    if chat.call_style.ollama_renderer:  # Ollama's own renderers differ in the spaces around calls and their results.
        chats.append(([USER], TOOLS))
    elif modelfile.takes_tools(chat):
        several = chat.dialect().writes_several_calls or not chat.dialect().writes_calls
        chats += [(turns, TOOLS) for turns in TOOL_CHATS[: None if several else -1]]
        chats += [([USER, CALLING._replace(reasoning="Hmm."), RESULTS[0]], TOOLS)] * trained_reasoning
    for turns, tools in chats:
        if expected := chat.prompt(turns, tools):
            reply = ollama.chat("probe", list(map(ollama_message, turns)), tools=tools, _debug_render_only=True)
            assert (reply.get("error") or reply["_debug_info"]["rendered_template"]).replace("<bos>", "<s>") == expected
