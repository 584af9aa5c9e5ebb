"""Tests the machines of `orch serve` and `orch eval`, from the plan to their deletion."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.cloud.user import WAIT_TIMEOUT_S, until
from tests.tiny import write_tiny_recipe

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
