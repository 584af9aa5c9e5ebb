"""Tests the machines of `orch serve`, `eval`, `generate` and `export`, from the plan to their deletion."""

import json
import shutil
import subprocess
import sys
import tempfile

import psutil
import pytest

from orchestrator.storage.folder_sync import checksums_match
from tests.cloud.user import WAIT_TIMEOUT_S, until
from tests.tiny import write_tiny_recipe
from tests.trainers.export.gguf.programs import write_convertible_model
from trainers.export.gguf import install

pytestmark = [pytest.mark.cloud, pytest.mark.long, pytest.mark.timeout(3 * WAIT_TIMEOUT_S)]
CHAT_SCRIPT = """
import sys, openai
client = openai.OpenAI(base_url=sys.argv[1], api_key=sys.argv[2])
chat = [{"role": "user", "content": "Hi"}]
print(client.chat.completions.create(model="tiny", messages=chat, max_tokens=4).usage.completion_tokens)
"""


def wait_for_server(serve):
    """Waits until `orch serve` has printed its JSON, and returns that, with the server's URL and key."""
    serve.until(lambda: '"url"' in serve.output, "the server")
    return json.JSONDecoder().raw_decode(serve.output)[0]


def count_reply_tokens(user, server):
    """Sends the server one chat from the user's laptop, and returns the number of tokens in the reply."""
    reply = user.laptop.start(
        sys.executable, "-c", CHAT_SCRIPT, server["url"], server["api_key"], stdout=subprocess.PIPE
    )
    return int(reply.communicate(timeout=WAIT_TIMEOUT_S)[0])


def test_a_served_model_answers_through_a_tunnel_and_its_idle_machine_deletes_itself_with_the_laptop_off(
    cloud, new_user, tiny_model, tmp_path
):
    user = new_user(providers=("runpod",))
    user.orch("launch", write_tiny_recipe(tmp_path, tiny_model), "--provider", "local", "--set", "method=full")
    serve = user.start("serve", "tiny", "--provider", "runpod", "--idle-minutes", "1", "--yes", "--json")
    server = wait_for_server(serve)
    assert count_reply_tokens(user, server) > 0
    (machine,) = cloud.listed()
    assert machine.request["gpu"]["minCudaVersion"] == "13.0"  # vLLM needs that.
    sockets = subprocess.run(machine.host.command(["ss", "-Hltn"]), capture_output=True, text=True, check=True).stdout
    port = server["url"].rpartition(":")[2].removesuffix("/v1")
    assert [line.split()[3] for line in sockets.splitlines() if f":{port} " in line] == [f"127.0.0.1:{port}"]

    for process in psutil.Process(serve.process.pid).children(recursive=True):
        process.kill()
    until(lambda: not cloud.listed(), "the machine to delete itself")
    assert "Nobody has used the server" in user.orch("logs", server["run"])


def test_a_rented_machine_evaluates_and_is_released(cloud, new_user, tiny_model, tmp_path):
    user = new_user(providers=("runpod",))
    user.orch("launch", write_tiny_recipe(tmp_path, tiny_model), "--provider", "local", "--set", "method=full")
    # The run read its base model from a folder on the laptop, which no other machine can read.
    assert "cannot read" in user.orch("eval", "tiny", "--path", "sums.jsonl", "--provider", "runpod", "--yes", code=2)
    user.orch("launch", tmp_path / "tiny.yaml", "--provider", "local", "--name", "next", "--set", "model=run:tiny")
    evaluation = user.json(
        "eval", "next", "--path", "sums.jsonl", "--set", "eval.max_new_tokens=4", "--provider", "runpod", "--yes"
    )
    assert evaluation["tuned"]["loss"] < evaluation["base"]["loss"] and len(evaluation["samples"]) == 64
    assert len(cloud.created()) == 1 and not cloud.listed()


def test_a_generation_that_is_preempted_twice_equals_the_unbroken_one(cloud, new_user, tiny_model, tmp_path):
    user = new_user(providers=("aws",))
    user.orch(
        "launch",
        write_tiny_recipe(tmp_path, tiny_model),
        "--provider",
        "local",
        "--name",
        "whole",
        "--set",
        "method=full",
    )
    rows = [{"id": number, "prompt": f"What is {number} plus {'1' * (number % 30)}?"} for number in range(5000)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ("generate", "whole", "rows.jsonl", "--temperature", "1", "--max-new-tokens", "32", "--out")
    user.orch(*command, "unbroken.jsonl")
    assert "--yes" in user.orch(*command, "unasked.jsonl", "--provider", "aws", code=2) and not cloud.created()

    def parts():
        return {key for key in cloud.objects("runs/whole-generate-") if "/answers/" in key}

    broken, counts = user.start(*command, "broken.jsonl", "--provider", "aws", "--yes"), [0]
    for _ in range(2):
        broken.until(lambda: len(parts()) > counts[-1] + 2, "new answers")
        (machine,) = cloud.listed()
        cloud.preempt(machine)
        counts.append(len(parts()))
    said = broken.finish().output
    assert (tmp_path / "broken.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
    assert len(cloud.created()) == 3 and not cloud.listed() and not parts()
    assert "spot at aws" in said and " cost $" in said and "/5,000" in said.replace(" of ", "/")


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=900k", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def llama_cpp():
    """A build of llama.cpp in a folder that machines see, since they reach no package index."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        shutil.copytree(install.installed().folder, f"{folder}/{install.COMMIT}")
        yield folder


def test_what_the_laptop_has_no_room_for_is_converted_on_a_rented_machine(
    cloud, small_disk, llama_cpp, new_user, tmp_path
):
    user, model = new_user(providers=("aws",)), write_convertible_model("llama", tmp_path / "model")
    user.orch(
        "launch", write_tiny_recipe(tmp_path, model), "--provider", "local", "--name", "first", "--set", "method=full"
    )
    user.orch("launch", "tiny.yaml", "--provider", "local", "--name", "second", "--set", "model=run:first")
    for_machine = ("--set", f"env.{install.FOLDER_VARIABLE}={llama_cpp}")
    asked = user.orch("export", "second", small_disk / "gguf", "--gguf", "q8_0", *for_machine, code=2)
    assert "on the disk of" in asked and "--yes" in asked and not cloud.created()

    assert "Checked in llama.cpp" in user.orch(
        "export", "second", small_disk / "gguf", "--gguf", "q8_0", *for_machine, "--yes"
    )
    assert checksums_match(small_disk / "gguf") and "Quantisation" in (small_disk / "gguf/README.md").read_text()
    user.orch("export", "second", "here", "--merge")
    user.orch("export", "second", "there", "--merge", "--provider", "aws", "--yes")
    assert (tmp_path / "here/SHA256SUMS").read_text() == (tmp_path / "there/SHA256SUMS").read_text()
    assert [bool(machine.listing.gpu) for machine in cloud.created()] == [False] * 2 and not cloud.listed()
    assert not cloud.objects("runs/second-export-")
