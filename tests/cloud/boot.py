"""Lays out a test-cloud host's private file system as its first process, and then idles as init.

This runs as a script inside fresh namespaces, on the standard library alone. It reads its layout from
one line of stdin and answers with its process id as the outside sees it. It ends, and takes the
whole host with it, when stdin closes.
"""

import ctypes
import json
import os
import socket
import sys
from pathlib import Path

READ_ONLY, REMOUNT, BIND, RECURSIVE = 1, 32, 4096, 16384
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    names = (os.fsencode(part) for part in (source, target, kind))
    if libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options)):
        raise OSError(ctypes.get_errno(), f"cannot mount {source} on {target}")


def freeze_all_but(disk):
    """Makes every mount read-only on this host, except `disk`, /proc and /dev."""
    points = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    mount(disk, disk, flags=BIND)
    for point in points:
        if not point.startswith(("/proc", "/dev")) and os.path.isdir(point):
            # With BIND this changes only this host's view. Without BIND, the real disk would become read-only.
            mount("", point, flags=REMOUNT | BIND | READ_ONLY)


def overlay(lower, name, target):
    """Shows the folder `lower` at `target`, with writes going to the folder `name` on the host's disk."""
    for folder in (name, f"work/{name}", target):
        os.makedirs(folder, exist_ok=True)
    mount("overlay", target, "overlay", 0, f"lowerdir={lower},upperdir={name},workdir=work/{name}")


def lay_out(layout):
    """Builds the file system that `layout` describes, which is a `network.Layout` as a dict."""
    if layout["read_only"]:
        freeze_all_but(layout["disk"])
    # The working folder and these descriptors stay reachable once their paths are covered.
    os.chdir(layout["disk"])
    kept = {path: os.open(path, os.O_PATH) for path in sorted(layout["keep"])}
    image = layout["home_image"] and os.open(layout["home_image"], os.O_PATH)
    overlay("/etc", "etc", "/etc")
    overlay("/var", "var", "/var")
    os.makedirs("tmp", exist_ok=True)
    os.chmod("tmp", 0o1777)
    mount("tmp", "/tmp", flags=BIND)
    for path in ["/run", "/dev/shm", *sorted(layout["hide"])]:
        if os.path.isdir(path):
            mount("tmpfs", path, "tmpfs", options="mode=755")
    if image:
        overlay(f"/proc/self/fd/{image}", "home", layout["home"])
    for path, descriptor in kept.items():
        os.makedirs(path, exist_ok=True)
        mount(f"/proc/self/fd/{descriptor}", path, flags=BIND | RECURSIVE)
    for name, text in layout["files"].items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)
        path.chmod(0o600 if "ssh" in name else 0o755 if "/bin/" in name else 0o644)
    socket.sethostname(layout["hostname"])


def main():
    outside_pid = os.readlink("/proc/self")
    if os.getpid() != 1:
        raise SystemExit("boot.py runs only as the first process of new namespaces")
    layout = json.loads(sys.stdin.readline())
    mount("proc", "/proc", "proc")
    if layout:
        lay_out(layout)
    print(outside_pid, flush=True)
    # A shell reaps orphans, which is all that init has to do here.
    os.execv("/bin/bash", ["init", "-c", "read"])


if __name__ == "__main__":
    main()
