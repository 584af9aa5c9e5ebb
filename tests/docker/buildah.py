"""Builds and runs images with buildah, which needs no daemon, in a storage folder of its own."""

import json
import os
import resource
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# A container gets processes and mounts of its own, and a network that is only loopback. All of it ends with `unshare`.
ISOLATED = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", 'ip link set lo up && "$@"', "-"]
NO_REPORTS = {"ORCH_OFFLINE": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
TIMEOUT_S = 1800


def missing_tools():
    """Returns why images cannot be built on this computer, or None if they can."""
    if missing := [name for name in ("buildah", "debootstrap", "apt-get", "unshare", "ip") if not shutil.which(name)]:
        return f"Building the images needs {', '.join(missing)} on PATH. See tests/docker/README.md."
    return None if os.geteuid() == 0 else "Building the images needs root."


class Buildah:
    def __init__(self, folder):
        self._folder = folder
        # No image is pulled, so there is no signature to check. Only Debian's buildah comes with a policy file.
        (folder / "policy.json").write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        (folder / "tmp").mkdir()

    def command(self, verb, *arguments):
        options = []
        if verb in ("build", "commit", "from"):
            options += ["--signature-policy", self._folder / "policy.json"]
        if verb in ("build", "from"):
            options += ["--pull=never", *_present_limits()]
        settings = ["env", "BUILDAH_ISOLATION=chroot", f"TMPDIR={self._folder / 'tmp'}"]
        storage = ["--root", self._folder / "storage", "--runroot", self._folder / "state"]
        return [*map(str, [*settings, "buildah", *storage, verb, *options, *arguments])]

    def output(self, verb, *arguments):
        return subprocess.check_output(self.command(verb, *arguments), text=True, timeout=TIMEOUT_S).strip()

    def build(self, dockerfile, base, name, *options):
        """Builds the file on another base than its own, and returns the finished process with all that it printed."""
        command = self.command("build", "--from", base, "--file", dockerfile, "--tag", name, *options, CHECKOUT)
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=TIMEOUT_S)

    def remove_all(self):
        self.output("rm", "--all")
        self.output("rmi", "--all", "--force")
        shutil.rmtree(self._folder)


def _present_limits():
    """Returns options that keep this process's limits, since not every root may raise them to buildah's defaults."""
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    return ["--ulimit={}={}:{}".format(name, *resource.getrlimit(limit)) for name, limit in limits.items()]


@dataclass
class Container:
    """A container that sees the folder `job` as /job. Its files last from one command to the next."""

    buildah: Buildah
    name: str
    job: Path
    options: list[str] = field(default_factory=list)

    def start(self, *command, **variables):
        settings = [f"--env={name}={value}" for name, value in (NO_REPORTS | variables).items()]
        options = [f"--volume={self.job}:/job", *self.options, *settings]
        return subprocess.Popen(
            [*ISOLATED, *self.buildah.command("run", *options, self.name, "--", *command)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *command, **variables):
        """Runs the command, checks that it succeeds, and returns its standard output."""
        return finish(self.start(*command, **variables))


def finish(process):
    """Waits for a container's command, checks that it succeeded, and returns its standard output."""
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
    finally:
        process.kill()
    assert process.returncode == 0, f"{shlex.join(process.args)} exited {process.returncode}:\n{stdout}\n{stderr}"
    return stdout.strip()
