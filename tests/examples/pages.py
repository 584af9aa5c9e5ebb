"""Runs the commands of a manual page as they are written, in a copy of its example."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import orch

ROOT = Path(__file__).parents[2]


def copy_example(name, parent):
    folder = shutil.copytree(ROOT / "examples" / name, parent / name)
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    return folder


def run_block(page, index, folder):
    block = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[index]
    for program, *arguments in map(shlex.split, block.splitlines()):
        if program == "orch":
            print(orch(*arguments, cwd=folder, timeout_s=3000).stdout)
