"""Calls the user's own `kubectl`, so that their kubeconfig and its ways to log in apply."""

import json
from dataclasses import dataclass
from typing import Any

from orchestrator.providers.base import ProviderError
from orchestrator.providers.clusters.provider import ClusterRefusal
from orchestrator.providers.hosts.connection import run_unattended
from orchestrator.text.cleaning import strip_control_codes

Resource = dict[str, Any]
_REFUSALS = (
    "(Forbidden)",
    "is forbidden",
    "(Invalid)",
    "is invalid",
    "(NotFound)",
    "(BadRequest)",
    "denied the request",
)


@dataclass(frozen=True)
class Kubectl:
    """One namespace of one context. An empty name stands for the kubeconfig's current one."""

    context: str
    namespace: str

    def command(self, *arguments: str) -> list[str]:
        place = {"context": self.context, "namespace": self.namespace}
        return ["kubectl", *(f"--{name}={value}" for name, value in place.items() if value), *arguments]

    def run(self, *arguments: str, sent: object = None) -> str:
        """Returns what kubectl prints. `sent` goes by standard input, so that no secret is on a command line.

        Raises ClusterRefusal if the cluster refuses, and ProviderError if it gives no answer.
        """
        process = run_unattended(self.command(*arguments), b"" if sent is None else json.dumps(sent).encode())
        if process.returncode:
            lines = strip_control_codes(process.stderr.decode(errors="replace")).strip().splitlines()
            # kubectl's own log lines, which have a time in them, come before its message.
            message = " ".join(line for line in lines if not line[1:5].isdecimal())[-600:] or "kubectl failed."
            raise (ClusterRefusal if any(phrase in message for phrase in _REFUSALS) else ProviderError)(message)
        return process.stdout.decode(errors="replace")

    def items(self, kinds: str, *options: str) -> list[Resource]:
        resources: list[Resource] = json.loads(self.run("get", kinds, "--output=json", *options))["items"]
        return resources

    def create(self, resource: Resource, *options: str) -> Resource:
        """Creates a resource, and returns it as the cluster has stored it."""
        created: Resource = json.loads(self.run("create", "--filename=-", "--output=json", *options, sent=resource))
        return created

    def patch(self, name: str, changes: Resource) -> None:
        self.run("patch", name, "--type=merge", "--patch-file=/dev/stdin", sent=changes)
