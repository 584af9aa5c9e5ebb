"""Searches the places on the test cloud where a secret must not be."""

from pathlib import Path


def in_files(folder, secrets):
    """Returns the files under `folder` that hold one of `secrets`."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink())
    return [str(path.relative_to(folder)) for path in files if _holds(_read(path), secrets)]


def in_bucket(cloud, secrets):
    """Returns the keys of the bucket's objects whose key or content holds one of `secrets`."""
    return [key for key in cloud.objects() if _holds(key.encode() + cloud.read(key), secrets)]


def in_command_lines(cloud, secrets):
    """Returns the command lines, of any process on any host, that hold one of `secrets`."""
    lines = map(_read, cloud.network.switch.path("/proc").glob("[0-9]*/cmdline"))
    return [line for line in lines if _holds(line, secrets)]


def workers_on(instance):
    """Returns the worker's processes on a machine, as their folders under its /proc."""
    folders = instance.host.path("/proc").glob("[0-9]*")
    return [folder for folder in folders if b"trainers.worker" in _read(folder / "cmdline")]


def environment_of_worker(instance):
    """Returns the variables with which the worker on a machine was started."""
    entries = b"".join(_read(process / "environ") for process in workers_on(instance)).decode().split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def _read(path):
    try:
        return path.read_bytes()
    except OSError:  # Processes, and a live host's files, come and go.
        return b""


def _holds(data, secrets):
    return any(secret.encode() in data for secret in secrets)
