"""Runs the commands and the code in docs/walkthrough.md as they are written, on the real model."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.system.ports import free_port
from tests.serving import running_server
from tests.support import orch, orch_json
from tests.trainers.export.gguf.programs import llama_server, running_ollama

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/walkthrough.md").read_text()


def answer_at(port, key="none"):
    """Returns what the page's Python program prints when it asks the server at this port."""
    (program,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    command, env = [sys.executable, "-c", program.replace("8000", str(port))], os.environ | {"OPENAI_API_KEY": key}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama")
@pytest.mark.timeout(1800)
def test_the_walkthrough_works_as_written(tmp_path):
    folder = shutil.copytree(ROOT / "examples/walkthrough", tmp_path / "work")
    *commands, serve, export_gguf, llama_cpp, create = (
        shlex.split(line) for block in re.findall(r"```sh\n(.*?)```", PAGE, re.S) for line in block.splitlines()
    )
    for program, *arguments in commands:
        if program == "orch":
            print(orch(*arguments, cwd=folder).stdout)
        else:
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True)

    for run in ("sft", "dpo"):
        scores = orch_json("eval", run, cwd=folder)
        assert scores["base"]["score_range"][1] < scores["tuned"]["score_range"][0]
    orch("launch", "dpo.yaml", "--provider", "local", "--name", "unbroken", "--set", "eval=", cwd=folder)
    orch("export", "unbroken", "unbroken", cwd=folder)
    assert (folder / "adapter/SHA256SUMS").read_text() == (folder / "unbroken/SHA256SUMS").read_text()

    port = free_port()
    with running_server(*(word.replace("8000", str(port)) for word in serve[2:]), cwd=folder) as (_, server_info):
        assert answer_at(port, server_info["api_key"]) == "H100:12"
    assert "of what training gained" in " ".join(orch(*export_gguf[1:], cwd=folder).stdout.split())
    with llama_server(folder / llama_cpp[llama_cpp.index("--model") + 1]) as server:
        assert answer_at(server.base_url.port) == "H100:12"
    with running_ollama(tmp_path) as ollama:
        ollama.run(create, folder)
        assert answer_at(ollama.url.port) == "H100:12"
