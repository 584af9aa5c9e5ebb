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

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/walkthrough.md").read_text()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_walkthrough_works_as_written(tmp_path):
    folder = shutil.copytree(ROOT / "examples/walkthrough", tmp_path / "work")
    *commands, serve = (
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

    port, (program,) = str(free_port()), re.findall(r"```python\n(.*?)```", PAGE, re.S)
    with running_server(*(word.replace("8000", port) for word in serve[2:]), cwd=folder) as (_, server_info):
        argv, env = (
            [sys.executable, "-c", program.replace("8000", port)],
            os.environ | {"OPENAI_API_KEY": server_info["api_key"]},
        )
        reply = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert reply.stdout.strip() == "H100:12", reply.stderr
