"""Starts a real Slurm on the test cloud: a login node, two compute nodes with imitated GPUs, and a shared disk.

Each node is a host of its own. The users `me` and `neighbour` have no root, and their homes are on the shared disk.
"""

import os
import pwd
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

from tests.cloud.computers import CHECKOUT, PATH, PYTHON, SETTINGS, sshd_config, start_sshd
from tests.cloud.network import Layout
from tests.cloud.user import User, until
from tests.clusters.programs import DEBIAN, run_on

USERS = {"me": 4321, "neighbour": 4322}
NODES = ("n1", "n2")
# A job in `urgent` preempts one in `gpu`. A requeued job is held back for `cred_expire` seconds.
_CONFIG = """\
ClusterName=lab
SlurmctldHost=login({login})
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurmd
SlurmdLogFile=/tmp/slurmd.log
SlurmctldLogFile=/tmp/slurmctld.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=30
MessageTimeout=60
ReturnToService=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
AuthInfo=cred_expire=10
NodeName=n1 NodeAddr={n1} CPUs=4 RealMemory=128000 Gres=gpu:h100:2
NodeName=n2 NodeAddr={n2} CPUs=4 RealMemory=128000 Gres=gpu:h100:2
PartitionName=gpu Nodes=n[1-2] Default=YES PriorityTier=1 GraceTime={grace_s} MaxTime={limit_minutes}
PartitionName=urgent Nodes=n[1-2] PriorityTier=2 PreemptMode=OFF
"""
_START = """
mount -t overlay overlay -o lowerdir={debian}/usr:/usr /usr
mkdir -p /run/munge /run/slurm-state /run/slurmd
mknod /run/gpu0 c 1 3 && mknod /run/gpu1 c 1 5
chmod 600 /etc/munge.key
munged --force --key-file /etc/munge.key --log-file /run/munge/log --seed-file /run/munge/seed
{daemon} </dev/null &>/tmp/started.log || {{ cat /tmp/started.log; exit 1; }}
"""


class Slurm:
    def __init__(self, cloud, limit_minutes=60, grace_s=30):
        self.cloud, self.shared = cloud, cloud.folder / "shared"
        self.home = self.shared / "me"
        for name, uid in USERS.items():
            (self.shared / name).mkdir(parents=True)
            os.chown(self.shared / name, uid, uid)
        self.shared.chmod(0o755)
        self._munge_key = secrets.token_hex(32)
        self.hosts = {name: self._boot(name) for name in ("login", *NODES)}
        self.login = self.hosts["login"]
        addresses = {name: host.address for name, host in self.hosts.items()}
        for name, host in self.hosts.items():
            config = _CONFIG.format(limit_minutes=limit_minutes, grace_s=grace_s, **addresses)
            host.path("/etc/slurm/slurm.conf").write_text(config)
            run_on(host, _START.format(debian=DEBIAN, daemon="slurmctld" if name == "login" else f"slurmd -N {name}"))
        start_sshd(cloud.network, self.login)
        until(lambda: self.run("sinfo -h -p gpu -t idle -o %D").strip() == "2", "Slurm's nodes")

    def _boot(self, name):
        bare = self.cloud.bare
        settings = bare.settings | {"PATH": PATH.replace(sys.prefix, sys.base_prefix, 1)} if bare else {}
        accounts = "".join(f"{user}:x:{uid}:{uid}::{self.shared / user}:/bin/bash\n" for user, uid in USERS.items())
        files = {
            "/etc/passwd": accounts + Path("/etc/passwd").read_text(),
            "/etc/group": "".join(f"{user}:x:{uid}:\n" for user, uid in USERS.items()) + Path("/etc/group").read_text(),
            "/etc/shadow": "me:*:20000::::::\n",
            "/etc/profile": "echo Welcome to the lab\n",
            "/etc/munge.key": self._munge_key,
            "/etc/slurm/gres.conf": "Name=gpu Type=h100 File=/run/gpu[0-1]\n",
            "/etc/ssh/sshd_config": sshd_config(settings),
            "/etc/test-cloud/certificate.pem": self.cloud.certificate.read_text(),
            "/run/sshd/.keep": "",
        }
        # A folder that only root may enter is covered by one that anyone may, with just what is needed put back in it.
        keep = [*([sys.base_prefix] if bare else PYTHON), str(DEBIAN), str(self.shared)]
        root_only = {str(parent) for path in keep for parent in Path(path).parents if not parent.stat().st_mode & 1}
        hide = {"/home", pwd.getpwuid(0).pw_dir, *root_only, *([sys.prefix] if bare else [])}
        if name == "login" and not bare:  # Only the login node has orch itself, for a user who types there.
            keep.append(str(CHECKOUT))
        else:
            hide.add(str(CHECKOUT))
        layout = Layout(name, str(self.cloud.folder / name), "/", hide=sorted(hide), keep=keep, files=files)
        return self.cloud.network.add_host(layout)

    def run(self, script, user=None, check=True):
        """Runs a shell script on the login node, as root unless a user is named, and returns its output."""
        return run_on(self.login, f"cd /; {shlex.join([*_as(user), 'bash', '-ec', script])}", check)

    def let_in(self, user):
        """Gives a user's laptop a key and an entry in ~/.ssh/config for the login node, under the name `slurm`."""
        ssh = user.laptop.home / ".ssh"
        ssh.mkdir(mode=0o700, exist_ok=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ssh / "for-lab"], check=True)
        (self.home / ".ssh").mkdir(exist_ok=True)
        with (self.home / ".ssh/authorized_keys").open("a") as keys:
            keys.write((ssh / "for-lab.pub").read_text())
        address = self.login.address
        (ssh / "config").write_text(f"Host slurm\n  HostName {address}\n  User me\n  IdentityFile ~/.ssh/for-lab\n")
        (ssh / "config").chmod(0o600)
        (ssh / "known_hosts").write_text(f"{address} {self.login.path('/run/sshd/key.pub').read_text()}")
        return user

    def user_at_login_node(self):
        """Returns `me`, typing in their home folder on the login node. They have no bucket and no cloud."""
        return User(_LoginShell(self), self.home)

    def neighbours_job(self, *options, seconds=3000):
        """Submits a job of another user's, and returns its id once it runs."""
        submit = ["sbatch", "--parsable", "--output=/dev/null", *options, f"--wrap=sleep {seconds}"]
        job = self.run(shlex.join(submit), "neighbour").strip()
        until(lambda: self.field(job, "JobState") in ("RUNNING", "COMPLETED"), "the neighbour's job")
        return job

    def field(self, job, name):
        fields = dict(word.partition("=")[::2] for word in self.run(f"scontrol -o show job {job}").split())
        return fields[name]

    def my_jobs(self):
        return self.run("squeue -h -u me -o %A").split()

    def leftovers(self):
        """Returns the jobs, the processes on compute nodes and the files of runs that `me` still has."""
        processes = [run_on(self.hosts[node], "pgrep -a -u me", check=False) for node in NODES]
        files = [path for folder in ("machines", "logs", "t") for path in self.home.glob(f".orch-guest/{folder}/*")]
        return [*self.my_jobs(), *filter(None, processes), *files]


class _LoginShell:
    """Starts commands on the login node, as a laptop does on itself."""

    def __init__(self, slurm):
        self._slurm = slurm
        self.env = SETTINGS | {"HOME": str(slurm.home), "USER": "me", "PYTHONPATH": str(CHECKOUT)}

    def start(self, *argv, cwd, **options):
        command = self._slurm.login.command([*_as("me"), *argv], cwd)
        return subprocess.Popen(command, env=self.env, text=True, **options)


def _as(user):
    return ["setpriv", f"--reuid={USERS[user]}", f"--regid={USERS[user]}", "--clear-groups"] if user else []
