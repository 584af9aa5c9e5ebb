"""Runs `orch serve` beside a test."""

import json
import signal
import subprocess
from contextlib import contextmanager

from tests.support import ORCH


@contextmanager
def running_server(*arguments, cwd=None):
    """Yields the `orch serve` process and the JSON that it printed. Afterwards the process gets a Ctrl-C."""
    with subprocess.Popen(
        [*ORCH, "serve", *map(str, arguments), "--json"], cwd=cwd, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            text = ""
            while not text.endswith("}\n"):
                line = process.stdout.readline()
                assert line, text
                text += line
            yield process, json.loads(text)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(300)
