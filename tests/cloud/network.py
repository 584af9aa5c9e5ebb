"""Runs hosts in Linux namespaces, on one bridge that has no route out.

SkyPilot's set-up script kills processes by name and edits /etc, and its server stops processes by
name. So all of it runs on these hosts, which see neither this computer's processes nor its network.
"""

import contextlib
import ctypes
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path

GATEWAY = "10.77.0.1"
CLONE_NEWNET = 0x40000000
NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc")
BOOT = Path(__file__).with_name("boot.py")


@dataclass(frozen=True)
class Layout:
    """The file system that a host sees. Its /etc, /var, /tmp and /run are always its own."""

    hostname: str
    disk: str  # This folder outside the host receives what the host writes.
    home: str
    home_image: str = ""  # This folder is shown at `home`, copy on write.
    read_only: bool = False
    hide: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)  # These paths stay visible even inside a hidden folder.
    files: dict[str, str] = field(default_factory=dict)


class Host:
    """A set of namespaces that lasts until it is powered off or this process ends."""

    def __init__(self, layout=None, inside=None, address=GATEWAY):
        self.address, self._power_lock = address, threading.Lock()
        enter = ["nsenter", "-t", str(inside.pid), "--pid", "--"] if inside else []
        self._init = subprocess.Popen(
            [*enter, "unshare", *NAMESPACES, "--kill-child", sys.executable, "-IS", BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        print(json.dumps(layout and asdict(layout)), file=self._init.stdin, flush=True)
        answer = self._init.stdout.readline()
        if not answer:
            raise RuntimeError(f"a test-cloud host did not boot: {self._init.communicate()[1]}")
        self.pid = int(answer)

    @property
    def alive(self):
        return self._init.poll() is None

    def command(self, argv, cwd="/"):
        """Returns the command line that runs `argv` on this host."""
        if not self.alive:
            raise RuntimeError("this host is powered off")
        return ["nsenter", "-t", str(self.pid), *NAMESPACES, "-W", str(cwd), "--", *map(str, argv)]

    def ip(self, *commands):
        """Runs commands of the `ip` program in this host's network."""
        subprocess.run(
            ["nsenter", "-t", str(self.pid), "-n", "ip", "-batch", "-"],
            input="\n".join(commands) + "\n",
            text=True,
            check=True,
        )

    def path(self, inside):
        """Returns the path at which this process finds a file of the host."""
        return Path(f"/proc/{self.pid}/root") / str(inside).lstrip("/")

    @contextlib.contextmanager
    def entered(self):
        """Puts this thread on the host's network. Sockets and threads that are made meanwhile stay there."""
        with open("/proc/thread-self/ns/net") as previous_network, open(f"/proc/{self.pid}/ns/net") as host_network:
            _set_network(host_network)
            try:
                yield
            finally:
                _set_network(previous_network)

    def power_off(self):
        with self._power_lock:  # A machine may be deleting itself as the cloud closes.
            if not self.alive:
                return
            # The link goes first, so that peers get silence and not a polite reset.
            with contextlib.suppress(subprocess.CalledProcessError):
                self.ip("link set group default down")
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._init.communicate()

    def throttle(self, device, bits_per_s):
        """Limits the rate at which this host sends through a network device."""
        limits = ["rate", f"{bits_per_s:.0f}bit", "burst", "2mb", "latency", "50ms"]
        tc = ["tc", "qdisc", "add", "dev", device, "root", "tbf", *limits]
        subprocess.run(["nsenter", "-t", str(self.pid), "-n", *tc], check=True)


class Network:
    """The bridge that joins the hosts. They live inside its process namespace, so closing it ends them all."""

    def __init__(self):
        self.switch = Host()
        self.switch.ip(
            "link set lo up",
            "link add br0 type bridge",
            f"address add {GATEWAY}/24 dev br0",
            # Otherwise the bridge borrows a port's address, and changes it when that host dies.
            "link set br0 address 02:00:00:00:00:01 up",
        )
        self._numbers = itertools.count(2)
        self._hosts = []

    def add_host(self, layout, bits_per_s=None):
        number = next(self._numbers)
        address = f"{GATEWAY.removesuffix('.1')}.{number}"
        layout.files["/etc/hosts"] = f"127.0.0.1 localhost\n{address} {layout.hostname}\n"
        layout.files["/etc/resolv.conf"] = f"nameserver {GATEWAY}\n"
        Path(layout.disk).mkdir(parents=True, exist_ok=True)
        host = Host(layout, self.switch, address)
        self._hosts.append(host)
        self.switch.ip(
            f"link add port{number} type veth peer name eth0 netns {host.pid}",
            f"link set port{number} master br0 up",
        )
        host.ip("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        if bits_per_s:
            self.switch.throttle(f"port{number}", bits_per_s)
            host.throttle("eth0", bits_per_s)
        return host

    def entered(self):
        return self.switch.entered()

    def close(self):
        for host in [*self._hosts, self.switch]:
            host.power_off()


def _set_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot change network namespace")
