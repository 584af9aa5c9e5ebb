"""Tests that a command's machine gets a compiler where it can, and goes on without one where it cannot."""

import pytest

from orchestrator.providers import packages
from tests.providers.skypilot.test_install import Host


@pytest.fixture
def host(home, make_job):
    host = Host(home).with_gpus()
    (home / "requirements.txt").write_text("\n".join(packages.for_worker(make_job(command="true").spec, None)))
    return host


def test_a_command_on_a_gpu_gets_a_compiler(host):
    assert host.install().returncode == 0
    assert any("g++" in call for call in host.calls("apt"))


def test_a_command_goes_on_where_no_compiler_can_be_installed(host):
    result = host.add_program("apt-get", "exit 100").install()
    assert (result.returncode, result.stdout) == (0, f"{host.home}/env/bin/python\n")
