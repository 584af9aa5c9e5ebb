"""Tests how vLLM is set up for a trained model. The long tests ask the pinned vLLM's own parsers."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.messages.errors import OrchError
from orchestrator.models.footprint import LEAST_CONVERSATIONS
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP
from tests.conformance.checkpoints import write_checkpoint
from tests.data.real_templates import RealTemplate
from tests.trainers.inference import environments
from tests.trainers.inference.chats import CALLS, TEMPLATES, TOOLS, chat_format
from tests.trainers.train.builders import recipe_for
from trainers.inference import vllm
from trainers.inference.loading import ModelFiles
from trainers.serve.__main__ import vllm_command, write_chat_format

SPEC = SimpleNamespace(recipe=recipe_for("lora"), setup=DEFAULT_SETUP)
# vLLM parses the answers of gpt-oss with a vocabulary that it downloads.
UNCHECKED = ("gptoss",)


def with_adapter(model, folder, **settings):
    (folder / "adapter_config.json").write_text(json.dumps({"r": 24, "target_modules": ["q_proj"]} | settings))
    return ModelFiles(SPEC, str(model), folder)


def server_flags(files, chat=None):
    command = vllm_command(vllm.Vllm(Path("env")), files, chat, Namespace(run="sft", max_tokens=8192), "private/server")
    return command[2:]


@pytest.mark.parametrize(("cuda_version", "is_enough"), [((13, 0), True), ((12, 8), False), (None, False)])
def test_a_driver_that_cannot_run_vllm_is_named(monkeypatch, cuda_version, is_enough):
    monkeypatch.setattr(vllm, "find_gpus", lambda: SimpleNamespace(cuda_version=cuda_version))
    if is_enough:
        vllm.check_driver()
    else:
        with pytest.raises(OrchError, match="driver 580"):
            vllm.check_driver()


def test_vllm_is_set_up_again_on_a_retry_and_sends_no_usage_statistics(monkeypatch, tmp_path):
    run, path = subprocess.run, f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    monkeypatch.setattr(os, "environ", {"PATH": path, "VLLM_USE_FLASHINFER_SAMPLER": "1"})
    monkeypatch.setattr(subprocess, "run", lambda argv, **options: argv[1] == "venv" and run(argv, **options))
    first, second = (vllm.install(tmp_path) for _ in range(2))
    assert first == second and (first.folder / "bin/python").exists()
    assert (first.variables()["VLLM_NO_USAGE_STATS"], first.variables()["VLLM_USE_FLASHINFER_SAMPLER"]) == ("1", "1")


def test_an_adapter_is_served_unmerged_under_the_runs_name_on_no_port(tiny_model, tmp_path):
    flags = server_flags(files := with_adapter(tiny_model, tmp_path))
    assert vllm.takes(files) and flags[0] == str(tiny_model) and not any(flag.startswith("--port") for flag in flags)
    expected = {"--max-lora-rank=32", "--served-model-name=sft-base", "--uds=private/server", "--max-model-len=2048"}
    assert expected | {f"--generation-config={tmp_path}", f"--tokenizer={tmp_path}"} <= set(flags)


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"trainable_token_indices": [3]}, {"r": 1024}, {"target_modules": ["lm_head"]}],
)
def test_an_adapter_that_vllm_would_refuse_or_ignore_is_merged(tiny_model, tmp_path, settings):
    assert not vllm.takes(with_adapter(tiny_model, tmp_path, **settings))


@pytest.mark.slow
def test_a_hybrid_model_is_merged_and_has_few_conversations(tmp_path):
    model = write_checkpoint("qwen3_5", tmp_path / "model")
    assert not vllm.takes(with_adapter(model, tmp_path))
    assert f"--max-num-seqs={LEAST_CONVERSATIONS}" in server_flags(ModelFiles(SPEC, str(model)))


def test_if_vllm_does_not_start_transformers_answers_with_a_warning(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").touch()
    (tmp_path / "bin/python").symlink_to("/bin/false")
    monkeypatch.setenv(vllm.ENVIRONMENT_VARIABLE, str(tmp_path))
    assert vllm.start_engine(ModelFiles(SPEC, str(tiny_model)), 64, tmp_path, (warnings := []).append) is None
    assert warnings == ["Generating with transformers, which is slower. vLLM failed, and its own words are in the log."]


def parsed_by_the_pinned_vllm(cases, folder):
    (folder / "cases.json").write_text(json.dumps(cases))
    pinned = environments.pinned()
    command = [
        pinned.folder / "bin/python",
        "-I",
        Path(__file__).with_name("parse_with_vllm.py"),
        folder / "cases.json",
    ]
    result = subprocess.run(command, env=pinned.variables(), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.long
def test_the_pinned_vllm_takes_the_flags(tiny_model, tmp_path):
    hybrid = ModelFiles(SPEC, str(write_checkpoint("qwen3_5", tmp_path / "model")))
    flags = server_flags(with_adapter(tiny_model, tmp_path), chat_format("qwen3")), server_flags(hybrid)
    extra = [
        "--skip-tokenizer-init",
        "--generation-config=vllm",
        "--language-model-only",
        "--gpu-memory-utilization=0.9",
    ]
    parsed = parsed_by_the_pinned_vllm([{"flags": flags[0]}, {"flags": [*flags[1], *extra]}], tmp_path)
    assert parsed == [{"adapters": [["sft", str(tmp_path)]]}, {"adapters": []}]


@pytest.mark.long
def test_the_pinned_vllm_parses_what_each_real_template_trains(tmp_path):
    cases, expected = {}, {}
    for name in (name for name in TEMPLATES if chat_format(name).call_style.vllm_tools and name not in UNCHECKED):
        template = RealTemplate(name)
        for reasoning in ("", "Let me think."):
            chat, folder = chat_format(name, trained_reasoning=bool(reasoning)), tmp_path / f"{name}-{len(reasoning)}"
            flags = vllm.chat_flags(chat)
            if reasoning and not any(flag.startswith("--reasoning-parser") for flag in flags):
                continue
            folder.mkdir()
            for file, content in template.tokenizer.files.items():
                (folder / file).write_bytes(content)
            write_chat_format(folder, chat)
            for calls in ([], [CALLS[0][:2]]):
                content, called = (
                    "" if calls else "Hello.",
                    [{"name": tool, "arguments": given} for tool, given in calls],
                )
                answer = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": called}
                ((prompt, text),), _, _ = template.trained_answers(
                    {"tools": TOOLS, "messages": [{"role": "user", "content": "Hi"}, answer]}
                )
                for stop in template.tokenizer.renderer(tools=True).stops:
                    text = text.removesuffix(stop)
                key = name, reasoning, bool(calls)
                cases[key] = {
                    "flags": flags,
                    "tokenizer": str(folder),
                    "prompt": prompt,
                    "answer": text,
                    "tools": TOOLS,
                    # The stand-in tokenizer makes every mark special. In DeepSeek's own, these are ordinary tokens.
                    "marks_are_special": not name.startswith("deepseek"),
                }
                expected[key] = {"reasoning": reasoning, "content": content, "calls": list(map(list, calls))}
    parsed = dict(zip(cases, parsed_by_the_pinned_vllm(list(cases.values()), tmp_path), strict=True))
    wrong = [f"{key}: {parsed[key]}" for key in cases if parsed[key] != expected[key]]
    assert len(parsed) > 300 and not wrong, "\n".join(wrong)
