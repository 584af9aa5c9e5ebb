"""Tests bootstrap/install.sh, with scripts in place of the GPU's driver, the installers and the compiler."""

import shutil
import subprocess
import sys

import pytest

from orchestrator.providers.job_bundle import planned_execution
from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.providers.skypilot import failures
from orchestrator.providers.skypilot.bundle import write_bundle
from orchestrator.providers.skypilot.secrets import Secrets
from orchestrator.runs.jobs.base import CpuWork
from orchestrator.runs.jobs.prepare import PrepareJob
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.offers import Candidate, ExecutionConfig
from orchestrator.runs.records.training_inputs import ModelSetup
from orchestrator.storage.open import open_store

# This fake uv makes a Python that has no headers until apt has installed them.
UV = """\
echo "uv $*" >>"$HOME/calls"
if [ "$1" = venv ]; then
    mkdir -p "$HOME/env/bin"
    printf '#!/bin/sh\\n[ "$2" = -c ] && echo 3.11 "$HOME/include"\\n' >"$HOME/env/bin/python"
    chmod +x "$HOME/env/bin/python"
fi
"""
APT = """\
echo "apt $*" >>"$HOME/calls"
case $* in *g++*) for name in gcc g++; do cp "$HOME/bin/uv" "$HOME/bin/$name"; done ;; esac
case $* in *python3.11-dev*) mkdir -p "$HOME/include" && : >"$HOME/include/Python.h" ;; esac
"""


class Host:
    """A fake machine, whose PATH has only a few real tools and the scripts that a test gives it."""

    def __init__(self, home):
        self.home = home
        (home / "bin").mkdir()
        for name in ("bash", "chmod", "cp", "dirname", "env", "grep", "mkdir", "timeout"):
            (home / "bin" / name).symlink_to(shutil.which(name))
        self.add_program("uv", UV).add_program("apt-get", APT).add_program("sudo", 'shift; exec "$@"')
        (home / "requirements.txt").write_text("torch==2.13.0\n")
        (home / "kernels.txt").write_text("liger-kernel==1\n")

    def add_program(self, name, script):
        """Puts a shell script on the host's PATH as the program `name`, and returns the host."""
        (self.home / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.home / "bin" / name).chmod(0o755)
        return self

    def with_gpus(self, capability="9.0", driver="580.65.06"):
        line = f"echo {capability}, {driver}"
        return self.add_program("nvidia-smi", f'[ "$1" = --query-gpu=compute_cap,driver_version ] && {line} && {line}')

    def install(self, **settings):
        command = ["bash", MACHINE_FILES / "install.sh", self.home / "requirements.txt", self.home / "env"]
        env = {"HOME": str(self.home), "PATH": str(self.home / "bin")} | settings
        return subprocess.run(command, env=env, cwd=self.home, capture_output=True, text=True)

    def calls(self, start):
        """Returns the recorded calls of uv and apt that begin with `start`."""
        return [line for line in (self.home / "calls").read_text().splitlines() if line.startswith(start)]


@pytest.fixture
def host(home):
    return Host(home)


@pytest.mark.parametrize(
    ("capability", "driver", "build"),
    [
        ("7.0", "580.65.06", "cu126"),  # V100
        ("7.5", "580.65.06", ""),  # T4
        ("8.9", "550.127.05", "cu126"),  # L40S
        ("9.0", "525.60.13", "cu126"),  # H100
        ("9.0", "595.45.04", ""),
        ("10.0", "580.65.06", ""),  # B200
        ("12.0", "590.48.01", ""),  # RTX 5090
    ],
)
def test_the_build_of_torch_suits_both_the_gpu_and_its_driver(host, capability, driver, build):
    assert host.with_gpus(capability, driver).install().stdout == f"{host.home}/env/bin/python\n"
    (call,) = host.calls("uv pip install")
    assert call.partition("--torch-backend ")[2] == build
    assert not host.calls("apt")


@pytest.mark.parametrize(("capability", "driver"), [("12.0", "575.57.08"), ("10.0", "570.86.15"), ("8.0", "470.82")])
def test_a_driver_that_no_build_suits_makes_a_bad_host_before_anything_is_installed(host, capability, driver):
    result = host.with_gpus(capability, driver).install()
    assert result.returncode
    assert failures.classify_setup_failure(result.stderr).kind == "bad_host"
    assert not (host.home / "calls").exists()


@pytest.mark.parametrize("settings", [{"needs_compiler": "1"}, {"kernels": "kernels.txt"}], ids=["compile", "fused"])
def test_a_compiler_and_headers_are_installed_only_where_wanted_and_missing(host, settings):
    for _ in range(2):
        assert host.with_gpus().install(**settings).returncode == 0
    assert [call.split()[-2:] for call in host.calls("apt") if "install" in call] == [["g++", "python3.11-dev"]]
    assert any("kernels.txt" in call for call in host.calls("uv")) == ("kernels" in settings)


def test_a_missing_compiler_fails_the_install_unless_only_fused_kernels_want_it(host):
    host.with_gpus().add_program("apt-get", "exit 100").add_program(
        "uv", UV + "case $* in *kernels.txt*) exit 1 ;; esac"
    )
    assert host.install(kernels="kernels.txt").returncode == 0
    result = host.install(kernels="kernels.txt", needs_compiler="1")
    assert result.returncode
    assert "lacks g++ python3.11-dev" in result.stderr


def test_on_an_own_host_nothing_is_installed_as_root_and_the_jobs_own_gpu_chooses_the_build(host):
    host.add_program("nvidia-smi", 'if [ "$3 $4" = "-i 1" ]; then echo 12.0, 580.65.06; else echo 6.1, 580.65.06; fi')
    result = host.install(needs_compiler="1", ORCH_GUEST="orch-a-b", CUDA_VISIBLE_DEVICES="1,2")
    assert result.returncode == 1 and "Install that there" in result.stderr
    assert not host.calls("apt") and "cu126" not in str(host.calls("uv pip install"))


def test_a_machine_without_a_gpu_gets_no_kernels(host):
    assert (
        host.add_program("nvidia-smi", "echo NVIDIA-SMI has failed; exit 9").install(kernels="kernels.txt").returncode
        == 0
    )
    assert (len(host.calls("uv pip install")), host.calls("apt")) == (1, [])


class TestWhatAJobAsksFor:
    @pytest.fixture
    def packages_for(self, tmp_path_factory, machine, make_job):
        """Returns a function that gives the packages in a job's bundle, with "compiler" if the job needs one."""

        def packages_for(execution=None, spec=None, **recipe):
            job, folder = make_job(**recipe), tmp_path_factory.mktemp("job") / "bundle"
            write_bundle(
                folder,
                machine,
                type(job)(job.store_url, job.spec.replace(**spec or {}), job.attempt),
                Secrets(),
                execution,
            )
            names = {line.split("==")[0] for path in folder.glob("*.txt") for line in path.read_text().split()}
            return names | ({"compiler"} if "needs_compiler=1" in (folder / "settings.sh").read_text() else set())

        return packages_for

    def test_a_job_gets_only_the_packages_that_its_features_need(self, packages_for):
        optional = {"torch", "deepspeed", "pyarrow", "liger-kernel", "flash-linear-attention", "compiler"}
        plain, preparation = {"fused_kernels": False}, CpuWork(tokens=1, core_s=1, download_bytes=1, stored_bytes=0)
        assert packages_for(ExecutionConfig()) & optional == {"torch", "liger-kernel"}
        assert packages_for(ExecutionConfig(zero_stage=2), train=plain) & optional == {"torch", "deepspeed"}
        assert packages_for(ExecutionConfig(), train={"compile": True}) & optional == {"torch", "compiler"}
        linear = {"setup": ModelSetup(linear_attention=True)}
        assert packages_for(ExecutionConfig(), linear, train=plain) & optional == {
            "torch",
            "flash-linear-attention",
            "compiler",
        }
        assert packages_for(ExecutionConfig(), {"job": PrepareJob(work=preparation)}, command="prepare") & optional == {
            "pyarrow"
        }
        assert "bitsandbytes" in packages_for(ExecutionConfig(), train={"optimizer": "adamw8bit"})

    def test_a_standby_machine_installs_for_its_planned_execution_config(self, tmp_path, machine, make_job):
        job, store, candidate = make_job(), open_store(str(tmp_path)), Candidate(offer=machine.offer)
        assert planned_execution(job, store) is None
        standby = AttemptSpec(id=job.attempt, machine="m", candidate=candidate, ranks=1, heartbeat_s=1, standby=True)
        codec.write(store, AttemptKeys("run", job.attempt).standby, standby)
        assert planned_execution(job, store) == candidate.execution

    @pytest.mark.slow
    def test_the_trainer_imports_no_package_that_its_bundle_leaves_out(self, packages_for):
        left_out = packages_for(command="true") - packages_for(ExecutionConfig())
        assert left_out == {"ftfy", "deepspeed", "matplotlib", "openpyxl", "pyarrow"}
        hide = f"import sys; sys.modules |= dict.fromkeys({left_out})"
        subprocess.run(
            [sys.executable, "-c", f"{hide}; import trainers.worker.__main__, trainers.train.loop"], check=True
        )
