"""Use the test cloud by hand.

`python -m tests.cloud` starts it and opens a shell on a laptop there; `python -m tests.cloud run
COMMAND...` runs one command instead. The other commands work from inside.
"""

import argparse
import functools
import os
import sys
import tempfile
from pathlib import Path

import requests

from tests.cloud.catalog import CLOUD_NAMES
from tests.cloud.cloud import Cloud
from tests.cloud.computers import CHECKOUT, missing_tools
from tests.cloud.network import GATEWAY
from tests.cloud.servers import json_api, serve_http

CONTROL_PORT = 8000
WELCOME = """\
This shell is a laptop on the test cloud, with keys for AWS, Verda, RunPod, Lambda and a bucket.
It has no internet, so name models by folder. Leaving it removes everything.
  orch launch RECIPE --yes &
  cloud list | preempt [--exited | --notice] | capacity aws off | deletes runpod off
"""


def parser():
    top = argparse.ArgumentParser("cloud", description=__doc__)
    commands = top.add_subparsers(dest="command")
    commands.add_parser("run", help="start the cloud").add_argument("argv", nargs="...")
    commands.add_parser("list", help="show every machine and the invoice")
    preempt = commands.add_parser("preempt", help="kill a machine without warning")
    preempt.add_argument("id", nargs="?", help="default: the newest")
    preempt.add_argument("--exited", action="store_true", help="leave it listed")
    preempt.add_argument("--notice", action="store_true", help="at AWS, give two minutes' notice")
    for name in ("capacity", "deletes"):
        switch = commands.add_parser(name, help=f"turn a provider's {name} on or off")
        switch.add_argument("provider", choices=list(CLOUD_NAMES))
        switch.add_argument("state", choices=["on", "off"])
    return top


def control(cloud, _method, _path, given):
    """Carries out a command that was typed in the cloud's shell, and returns the HTTP status and the text to show."""
    account = {account.provider: account for account in cloud.accounts}.get(given.get("provider"))
    match given["command"]:
        case "capacity":
            account.capacity = given["state"] == "on"
        case "deletes":
            account.deletes_fail = given["state"] == "off"
        case "preempt":
            listed = [instance for instance in cloud.listed() if given["id"] in (None, instance.id)]
            if not listed:
                return 404, "There is no such machine."
            newest = max(listed, key=lambda instance: instance.created_at)
            if given["notice"] and newest.listing.provider == "aws":
                cloud.aws.give_notice(newest)
            else:
                cloud.preempt(newest, vanish=not given["exited"])
    lines = [
        f"{instance.id}  {instance.listing.provider}  {instance.state:8} ${instance.usd:.4f}  {instance.name}"
        for instance in cloud.created()
    ]
    return 200, "\n".join([*lines, f"Invoice: ${cloud.invoice_usd():.4f}"])


def run(argv):
    """Starts the cloud, runs `argv` or else a shell on a laptop there, and returns the exit status."""
    if problem := missing_tools():
        sys.exit(problem)
    print("Starting the test cloud (a minute longer the first time).", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="cloud-") as folder, Cloud(Path(folder)) as cloud:
        with cloud.network.entered():
            cloud.serve(serve_http(CONTROL_PORT, json_api(functools.partial(control, cloud))))
        laptop = cloud.laptop(shared=[Path.cwd()] if Path.cwd() != Path("/tmp") else [], providers=CLOUD_NAMES)
        settings = {
            "TERM": os.environ.get("TERM", "dumb"),
            "PS1": r"(test cloud) \w \$ ",
            "BASH_FUNC_cloud%%": f'() {{ (cd "{CHECKOUT}" && python -m tests.cloud "$@"); }}',
        }
        if not argv:
            print(WELCOME, file=sys.stderr)
        return laptop.start(*argv or ["bash"], cwd=Path.cwd(), env=settings).wait()


def main():
    given = parser().parse_args()
    if given.command in (None, "run"):
        return run(getattr(given, "argv", []))
    if not Path("/etc/test-cloud").is_dir():
        return "Run this inside the shell that `python -m tests.cloud` opens."
    reply = requests.post(f"http://{GATEWAY}:{CONTROL_PORT}", json=vars(given), timeout=60)
    print(reply.text)
    return 0 if reply.ok else 1


if __name__ == "__main__":
    sys.exit(main())
