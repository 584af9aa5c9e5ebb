"""Installs and uses orch outside the checkout, in a clean environment, as a new user would."""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from packaging.specifiers import SpecifierSet

from tests.test_docs import ROOT, code_lines


@pytest.mark.parametrize("python", ["3.11.0", "3.12.0"])
def test_every_pin_installs_on_the_first_release_of_each_python(python):
    """A pin must not need a late patch release of Python, since Debian 12 stays on 3.11.2."""
    demands = {
        package.name: package.metadata.get("Requires-Python", "") for package in importlib.metadata.distributions()
    }
    assert "torch" in demands
    assert {name: demand for name, demand in demands.items() if python not in SpecifierSet(demand)} == {}


class NewUser:
    """An empty home folder, a new virtual environment, and a copy of the source to install from."""

    def __init__(self, folder, python=sys.executable):
        self.home, self.bin = folder / "home", folder / "env" / "bin"
        self.home.mkdir()
        subprocess.run([python, "-m", "venv", self.bin.parent], check=True)
        self.source = shutil.copytree(
            ROOT,
            folder / "source",
            symlinks=True,
            ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "orch-runs", "__pycache__"),
        )

    def wheel(self):
        self.run("python", "-m", "pip", "wheel", "--no-deps", self.source)
        return next(self.home.glob("orch-*.whl")).as_uri()

    def git_url(self):
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *step.split()], cwd=self.source, check=True, capture_output=True)
        return f"git+{self.source.as_uri()}"

    def install(self, url):
        self.run("python", "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", url)

    def run(self, program, *args, code=0):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            [self.bin / program, *map(str, args)], cwd=self.home, env=env, capture_output=True, text=True
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result


def plan_with_the_base_install_then_add_the_extra_as_told(user):
    user.run("python", "-c", "import importlib.util as u; assert not (u.find_spec('torch') or u.find_spec('sky'))")
    user.run("orch", "init", "--from", "llama7b_lora")
    plan = user.run("orch", "plan", "llama7b_lora.yaml", "--set", "train.steps=200", "--json")
    assert json.loads(plan.stdout)["options"]
    stderr = user.run("orch", "launch", "llama7b_lora.yaml", "--provider", "local", code=1).stderr
    assert "`train` extra" in stderr
    user.run(*shlex.split(stderr.partition("Run: ")[2].splitlines()[0]), "--no-compile")


def follow_the_readme(user):
    section = re.search(
        r"^## Try it on this computer\n(.*?)^## ", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE
    )
    commands = [shlex.split(line, comments=True) for line in code_lines(section[1]) if line.startswith("orch ")]
    printed = {command[1]: user.run(*command).stdout for command in commands}
    assert "preempted" in printed["launch"] and "quickstart: succeeded" in printed["launch"]
    assert (user.home / "adapter" / "adapter_model.safetensors").exists()
    assert list(user.home.glob("*.html"))
    answer = user.run("python", "-c", re.search(r"```python\n(.*?)```", section[1], re.DOTALL)[1]).stdout
    assert json.loads(answer)["gpu"] == "H100"


@pytest.mark.long
@pytest.mark.end_to_end
def test_a_wheel_plans_without_torch_and_follows_the_readme_with_it(tmp_path):
    user = NewUser(tmp_path)
    user.install(user.wheel())
    plan_with_the_base_install_then_add_the_extra_as_told(user)
    follow_the_readme(user)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_an_install_from_a_git_url_plans_and_follows_the_readme_on_python_3_12(tmp_path):
    python = shutil.which("python3.12")
    if python is None:
        pytest.skip("needs python3.12 on PATH")
    user = NewUser(tmp_path, python)
    user.install(user.git_url())
    plan_with_the_base_install_then_add_the_extra_as_told(user)
    follow_the_readme(user)
