"""Provides a user's own GPU box on the test cloud, with an account without root and its owner's files and job."""

import hashlib
import os
import pwd
import subprocess
import sys
from pathlib import Path

from tests import fake_gpus
from tests.cloud.computers import CHECKOUT, PATH, PYTHON, sshd_config, start_sshd
from tests.cloud.network import Layout

HOME, UID = "/home/me", 4321
OWNERS_FILES = {
    ".aws/credentials": "[default]\naws_access_key_id = OWNERS\naws_secret_access_key = owners-own-key\n",
    ".runpod/config.toml": '[default]\napi_key = "owners"\n',
    ".config/gcloud/credentials.db": "owner's",
    ".cache/huggingface/token": "hf_owners",
    ".ssh/id_ed25519": "the owner's private key",
    ".bashrc": "echo Welcome to the box\nexport HF_HOME=~/.cache/huggingface\n",
    "thesis/draft.txt": "Years of work.",
}
# The owner's job is named like one of orch's workers, as the owner's own local run would be.
OWNERS_JOB = "exec -a 'python -m trainers.worker --run own' sleep 3000"


class OwnHost:
    """An own host with an sshd, which the user's laptop knows as `box` through ~/.ssh/config."""

    def __init__(self, cloud, user, gpus):
        self.disk, self._ssh, bare = cloud.folder / "box", user.laptop.home / ".ssh", cloud.bare
        self._ssh.mkdir(mode=0o700, exist_ok=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._ssh / "for-box"], check=True)
        image = cloud.folder / "box-home"
        for name, text in (OWNERS_FILES | {".ssh/authorized_keys": (self._ssh / "for-box.pub").read_text()}).items():
            (image / name).parent.mkdir(parents=True, exist_ok=True)
            (image / name).write_text(text)
        settings = bare.settings | {"PATH": PATH.replace(sys.prefix, sys.base_prefix, 1)} if bare else {}
        files = {
            "/etc/passwd": f"me:x:{UID}:{UID}::{HOME}:/bin/bash\n{Path('/etc/passwd').read_text()}",
            "/etc/shadow": "me:*:20000::::::\n",
            "/etc/ssh/sshd_config": sshd_config(settings),
            "/etc/test-cloud/bin/nvidia-smi": fake_gpus.program("/etc/test-cloud/gpus"),
            "/etc/test-cloud/gpus": fake_gpus.table(gpus),
            "/etc/test-cloud/certificate.pem": cloud.certificate.read_text(),
            "/run/sshd/.keep": "",
        }
        # A folder that only root may enter is covered by one that `me` may, with just Python put back in it.
        root_only = [str(parent) for path in PYTHON for parent in Path(path).parents if not parent.stat().st_mode & 1]
        hide = ["/home", pwd.getpwuid(0).pw_dir, str(CHECKOUT), *root_only, *([sys.prefix] if bare else [])]
        keep = [sys.base_prefix] if bare else PYTHON
        layout = Layout("box", str(self.disk), HOME, str(image), read_only=True, hide=hide, keep=keep, files=files)
        self.host = cloud.network.add_host(layout)
        self.run("chown", "-R", f"{UID}:{UID}", HOME)
        start_sshd(cloud.network, self.host)
        as_owner = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups", "bash", "-c", OWNERS_JOB]
        self.run("setsid", "--fork", *as_owner)
        (self._ssh / "config").write_text(f"Host box\n  HostName {self.host.address}\n  IdentityFile ~/.ssh/for-box\n")
        (self._ssh / "config").chmod(0o600)

    def run(self, *argv):
        """Runs a command on the host as root."""
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(self.host.command(argv), env={"PATH": PATH}, check=True, **quiet)

    def add_to_known_hosts(self):
        (self._ssh / "known_hosts").write_text(f"{self.host.address} {self.host.path('/run/sshd/key.pub').read_text()}")

    def set_gpus(self, gpus):
        """Sets the GPUs that the host's `nvidia-smi` reports."""
        self.host.path("/etc/test-cloud/gpus").write_text(fake_gpus.table(gpus))

    def files(self):
        """Returns the state of every file and folder that the user `me` could have changed, outside orch's folder."""
        states = {}
        # The host's /var, and a checkout under /tmp, show this computer's files, which other programs write to. So only
        # the files that the host itself wrote there are compared.
        for top in (*map(self.host.path, (HOME, "/dev/shm")), self.disk / "tmp", self.disk / "var/tmp"):
            for folder, folders, names in os.walk(top):
                folders[:] = [name for name in folders if (folder, name) != (str(self.host.path(HOME)), ".orch-guest")]
                states |= {str(Path(folder, name)): "folder" for name in folders}
                for path in (Path(folder, name) for name in names if name != "sshd.log"):
                    stat = path.stat()
                    states[str(path)] = hashlib.sha256(path.read_bytes()).hexdigest(), stat.st_mode, stat.st_mtime_ns
        return states

    def processes(self):
        """Returns the command lines of the processes of the user `me` by id, without the logins that come and go."""
        command_lines = {}
        for process in self.host.path("/proc").glob("[0-9]*"):
            try:
                line = (process / "cmdline").read_bytes().replace(b"\0", b" ").decode()
                if process.stat().st_uid == UID and line and not line.startswith("sshd"):
                    command_lines[int(process.name)] = line
            except OSError:
                continue
        return command_lines

    def allocations(self):
        """Returns the names of orch's allocations on the host."""
        return sorted(path.name for path in self.host.path(f"{HOME}/.orch-guest/machines").glob("*"))
