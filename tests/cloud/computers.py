"""Sets up the two kinds of computer on the test cloud: rented machines, and users' laptops."""

import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.cloud.catalog import CLOUD_NAMES, catalog_files
from tests.cloud.image import interpreter_of
from tests.cloud.network import GATEWAY, Layout

CHECKOUT = Path(__file__).resolve().parents[2]
MACHINE_HOME = "/home/cloud"
RUNPOD_PORT = 80
SITE_CUSTOMIZE = Path(__file__).with_name("sitecustomize.py").read_text()
PYTHON = [sys.prefix, sys.base_prefix]
PATH = f"{sys.prefix}/bin:/etc/test-cloud/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Most of these settings turn off a call that some library would make to the outside.
SETTINGS = {
    "PATH": PATH,
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
    "RUNPOD_API_BASE_URL": f"http://{GATEWAY}:{RUNPOD_PORT}",
    "REQUESTS_CA_BUNDLE": "/etc/test-cloud/certificate.pem",
    "AWS_CA_BUNDLE": "/etc/test-cloud/certificate.pem",
    "SSL_CERT_FILE": "/etc/test-cloud/certificate.pem",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "UV_OFFLINE": "1",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",
    "SKYPILOT_POD_CPU_CORE_LIMIT": "2",
    "SKYPILOT_POD_MEMORY_GB_LIMIT": "4",
}


def boot_machine(network, disk, image, certificate, public_key, gpu, settings, bare=None):
    """Boots a read-only host with sshd.

    It never has the project. It has the project's dependencies, unless `bare` gives the services to install them from.
    """
    if bare:
        settings = bare.settings | {"PATH": PATH.replace(sys.prefix, sys.base_prefix, 1)} | settings
    (runtime_packages,) = image.glob("skypilot-runtime/lib/*/site-packages")
    customize = Path(MACHINE_HOME) / runtime_packages.relative_to(image) / "sitecustomize.py"
    files = _shared_files(MACHINE_HOME, certificate) | {
        str(customize): SITE_CUSTOMIZE,
        f"{MACHINE_HOME}/.ssh/authorized_keys": f"{public_key}\n",
        "/etc/ssh/sshd_config": sshd_config(settings),
        "/run/sshd/.keep": "",
    }
    if gpu:
        files["/etc/test-cloud/bin/nvidia-smi"] = f'#!/bin/sh\n[ "$1" = --query-gpu=name ] && echo {gpu}\n'
    layout = Layout(
        hostname=disk.name,
        disk=str(disk),
        home=MACHINE_HOME,
        home_image=str(image),
        read_only=True,
        hide=["/home", pwd.getpwuid(0).pw_dir, str(CHECKOUT), *([sys.prefix] if bare else [])],
        keep=[*([sys.base_prefix] if bare else PYTHON), str(interpreter_of(image))],
        files=files,
    )
    host = network.add_host(layout, bare and bare.bits_per_s)
    start_sshd(network, host)
    return host


def start_sshd(network, host):
    start = "ssh-keygen -q -t ed25519 -N '' -f /run/sshd/key && /usr/sbin/sshd -E /tmp/sshd.log"
    subprocess.run(host.command(["sh", "-c", start]), env={"PATH": PATH}, stdin=subprocess.DEVNULL, check=True)
    with network.entered():
        wait_for_port(host.address, 22)


class Laptop:
    """A user's computer. It sees this one's files, but has its own home, processes and network."""

    def __init__(self, network, disk, image, certificate, home_files, settings, shared):
        self.home = disk / "home"
        shutil.copytree(image / ".sky/wheels", self.home / ".sky/wheels", copy_function=shutil.copy)
        files = _shared_files(self.home, certificate)
        files |= {f"{self.home}/{name}": text for name, text in home_files.items()}
        files["/etc/test-cloud/sitecustomize.py"] = SITE_CUSTOMIZE
        self.env = SETTINGS | settings | {"PYTHONPATH": "/etc/test-cloud"}
        self.env |= {"HOME": str(self.home), "USER": "root"}
        keep = [*PYTHON, str(CHECKOUT), str(self.home), *map(str, shared)]
        # A laptop mounts an empty /tmp over the real one, so the folders that lie there are mounted into it again.
        keep = [path for path in keep if Path(path).is_relative_to("/tmp")]
        layout = Layout(disk.name, str(disk), str(self.home), keep=keep, files=files)
        self.host = network.add_host(layout)

    def start(self, *argv, cwd=None, env=None, **options):
        command = self.host.command(argv, cwd or self.home)
        env = self.env | (env or {})
        if argv[0] == sys.executable:  # This environment may have been made for another checkout.
            env["PYTHONPATH"] += f":{CHECKOUT}"
        return subprocess.Popen(command, env=env, text=True, **options)

    def run(self, *argv, timeout_s=900, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.start(*argv, **pipes | options)
        stdout, stderr = process.communicate(timeout=timeout_s)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def shut_down(self):
        self.host.power_off()


def wait_for_port(address, port, timeout_s=120):
    for _ in range(timeout_s * 20):
        with socket.socket() as probe:
            if probe.connect_ex((address, port)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on {address}:{port}")


def _shared_files(home, certificate):
    """Returns the files that both machines and laptops get, as text by path."""
    # RunPod and Verda log in as root, and the others as ubuntu; here they are one user.
    users = [f"{name}:x:0:0::{home}:/bin/bash" for name in ("root", "ubuntu")]
    system = [line for line in _lines("/etc/passwd") if not line.startswith(("root:", "ubuntu:"))]
    no_new_version = {"cached_at": time.time() + 10**8, "release_version": None}
    return {
        "/etc/passwd": "\n".join([*users, *system, ""]),
        "/etc/shadow": "root:*:20000::::::\nubuntu:*:20000::::::\n",
        "/etc/profile": "",
        "/etc/bash.bashrc": "",
        "/etc/environment": "",
        "/etc/test-cloud/certificate.pem": certificate.read_text(),
        f"{home}/.bashrc": "",
        f"{home}/.sky/version_cache.json": json.dumps(no_new_version),
        f"{home}/.sky/config.yaml": f"allowed_clouds: [{', '.join(CLOUD_NAMES)}]\n",
    } | {f"{home}/.sky/catalogs/v8/{name}": text for name, text in catalog_files().items()}


def sshd_config(extra_settings):
    settings = SETTINGS | {"ORCH_ALLOW_CPU": "1"} | extra_settings
    return (
        "HostKey /run/sshd/key\nPermitRootLogin yes\nPasswordAuthentication no\nUsePAM no\n"
        "StrictModes no\nMaxSessions 200\nMaxStartups 100\nSubsystem sftp internal-sftp\n"
        f"SetEnv {' '.join(f'{name}={value}' for name, value in settings.items())}\n"
    )


def _lines(path):
    return Path(path).read_text().splitlines()


def missing_tools():
    """Returns the reason why the test cloud cannot run on this computer, or None if it can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the test cloud needs root on Linux"
    tools = ("unshare", "nsenter", "ip", "sshd", "ssh", "rsync", "sudo", "openssl", "minio")
    missing = [tool for tool in tools if not shutil.which(tool)]
    return f"the test cloud needs {', '.join(missing)} on PATH" if missing else None
