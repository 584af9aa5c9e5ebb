"""Run the real `orch` command, and wait for things without hanging."""

import json
import os
import re
import subprocess
import sys
import time

ORCH = [sys.executable, "-m", "orchestrator"]
# A failed job's traceback is shown on purpose. One that passes through the command line is a crash of `orch` itself.
_OWN_TRACEBACK = re.compile(r'File ".*orchestrator/(?:cli/app|system/threads)\.py"|^Exception in thread', re.MULTILINE)


def orch(*args, code=0, env=None, cwd=None, timeout_s=800, program=ORCH):
    """Run `orch` as a user would, check its exit status and that it left no traceback of its own."""
    command = [*program, *map(str, args)]
    result = subprocess.run(
        command,
        env=os.environ | ({"TESTS_FORK_THE_COMMAND": "1"} if program is ORCH else {}) | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    assert result.returncode == code, f"{command} exited {result.returncode}:\n{result.stdout}\n{result.stderr}"
    assert not _OWN_TRACEBACK.search(result.stderr), f"{command} crashed:\n{result.stderr}"
    return result


def orch_json(*args, **options):
    return json.loads(orch(*args, "--json", **options).stdout)


def wait_until(condition, what, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(0.1)
    return result
