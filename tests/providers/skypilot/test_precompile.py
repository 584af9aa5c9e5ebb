"""Tests that a new machine compiles ahead the libraries that a trainer imports, and only on spare cores."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from orchestrator.providers.packages import MACHINE_FILES

SCRIPT = MACHINE_FILES / "precompile.sh"


@pytest.mark.parametrize(("cores", "expected"), [(1, set()), (2, {"tuner", "guards"}), (64, {"tuner", "guards"})])
def test_only_what_a_trainer_imports_is_compiled_despite_a_broken_file_and_missing_folders(tmp_path, cores, expected):
    env, packages = tmp_path / "my env", tmp_path / "my env/lib/python3.11/site-packages"
    names = ("peft/tuner", "peft/broken", "torch/_dynamo/guards", "sympy/core/tests/test", "transformers/models/bert")
    for name in names:
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / f"{name}.py").write_text("(" if "broken" in name else "raise SystemExit")
    (env / "bin").mkdir()
    (env / "bin/python").symlink_to(sys.executable)
    (env / "bin/nproc").write_text(f"#!/bin/sh\necho {cores}\n")
    (env / "bin/nproc").chmod(0o755)

    subprocess.run(["bash", SCRIPT, env], env={"PATH": f"{env}/bin:{os.environ['PATH']}"})
    assert {path.name.partition(".")[0] for path in packages.rglob("*.pyc")} == expected


def test_the_pinned_libraries_have_every_folder_that_is_compiled():
    assignment = SCRIPT.read_text().partition("folders=(")[2].partition(")")[0]
    folders = subprocess.check_output(["bash", "-c", f'folders=({assignment}); echo "${{folders[@]}}"'], text=True)
    assert "torch/_dynamo" in folders.split()
    assert [name for name in folders.split() if not Path(sysconfig.get_path("purelib"), name).is_dir()] == []
