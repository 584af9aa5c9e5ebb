"""Imitates the parts of RunPod's APIs that are called: REST version 2 by orch, and GraphQL by SkyPilot on its own."""

import base64
import functools
import re
import secrets
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from graphql import parse, value_from_ast_untyped

from tests.cloud.account import Account, Refused
from tests.cloud.catalog import GPU_MEMORY_GB
from tests.cloud.servers import json_api

NO_CAPACITY = "There are no longer any instances available with the requested specifications."
STATUS = {"booting": "RUNNING", "running": "RUNNING", "exited": "EXITED"}
REST_STATUS = {"booting": "PROVISIONING", "running": "RUNNING", "exited": "EXITED"}
PAGE_SIZE = 2  # A page of the real API holds 1,000 pods.
VCPUS = 2  # Ray starts an idle process for each vCPU.
FIELDS = {  # A create request may have only these fields.
    "pod": "name image args disk env ports registry cloud gpu cpu dataCenterIds mounts templateId startSsh",
    "gpu": "id count allowedCudaVersions minCudaVersion minRamPerGpu minVcpuCountPerGpu",
    "cpu": "id vcpuCount",
}
# A refusal gets the status of the first of these phrases that its text contains.
HTTP_STATUS = {"not found": 404, "not allowed": 422, "balance": 402, NO_CAPACITY: 400}


class RunPod(Account):
    def __init__(self, *args):
        super().__init__(*args)
        self.pod_keys = {}  # Each key is stored under the id of the one pod that it opens.
        self.registries = {}

    def reset_faults(self):
        super().reset_faults()
        self.graphql_retired = True
        self.cuda_version = "13.0"  # The hosts' drivers support no CUDA newer than this.

    def respond(self, request):
        """Answers a request for `serve_http`. A pod's key may read and delete that pod, and do nothing else."""
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        own_paths = [f"/v2/pods/{pod}" for pod, pod_key in list(self.pod_keys.items()) if pod_key == key]
        if key == self.api_key or request.path in own_paths:
            return json_api(functools.partial(answer, self))(request)
        return json_api(lambda *_: _problem(403, "access denied") if own_paths else _problem(401, "bad token"))(request)

    def _power_on(self, instance, public_key, settings=None):
        self.pod_keys[instance.id] = f"pod-key-{secrets.token_hex(12)}"
        identity = {"RUNPOD_POD_ID": instance.id, "RUNPOD_API_KEY": self.pod_keys[instance.id]}
        return super()._power_on(instance, public_key, identity | (settings or {}))


def answer(account, method, path, body):
    """Returns the HTTP status and the JSON reply."""
    if path.startswith("/v2/"):
        try:
            return _rest(account, method, urlsplit(path), body)
        except Refused as refusal:
            status = next((status for words, status in HTTP_STATUS.items() if words in str(refusal)), 500)
            return _problem(status, str(refusal))
    if account.graphql_retired:
        return 410, {"errors": [{"message": "This API has been retired."}]}
    (field,) = parse(body["query"]).definitions[0].selection_set.selections
    given = {argument.name.value: value_from_ast_untyped(argument.value) for argument in field.arguments or ()}
    try:
        return 200, {"data": {field.name.value: _resolve(account, field, given.get("input"))}}
    except Refused as refusal:
        return 200, {"errors": [{"message": str(refusal)}]}


def _problem(status, detail):
    return status, {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}


def _rest(account, method, url, body):
    match method, *url.path.split("/")[2:]:
        case "GET", "pods":
            pods = [_rest_pod(instance) for instance in account.answer_listing()]
            start = int(dict(parse_qsl(url.query)).get("cursor", 0))
            more = start + PAGE_SIZE < len(pods)
            pagination = {"hasNextPage": more, "nextCursor": str(start + PAGE_SIZE) if more else None}
            return 200, {"pods": pods[start : start + PAGE_SIZE], "pagination": pagination}
        case "GET", "pods", wanted:
            for instance in account.answer_listing():
                if instance.id == wanted:
                    return 200, _rest_pod(instance)
        case "POST", "pods":
            return 201, _rest_pod(_create(account, body))
        case "DELETE", "pods", wanted:
            account.delete(wanted)
            return 204, ""
        case "GET", "templates":
            return 200, {"templates": []}
        case "GET", "registries":
            return 200, {
                "registries": [{"id": key, "name": registry["name"]} for key, registry in account.registries.items()]
            }
        case "POST", "registries":
            account.registries[key := secrets.token_hex(6)] = body
            return 201, {"id": key, "name": body["name"]}
        case "DELETE", "registries", wanted if wanted in account.registries:
            del account.registries[wanted]
            return 204, ""
    raise Refused("resource not found")


def _create(account, body):
    for part, given in {"pod": body, "gpu": body.get("gpu", {}), "cpu": body.get("cpu", {})}.items():
        if unknown := given.keys() - FIELDS[part].split():
            raise Refused(f"additional properties {sorted(unknown)} not allowed")
    gpu = body.get("gpu", {})
    name = gpu.get("id", "").removeprefix("NVIDIA ")
    listings = [
        listing for listing in account.listings if listing.gpu == name and listing.zone in body["dataCenterIds"]
    ]
    if not listings or not account.capacity or float(gpu.get("minCudaVersion", 0)) > float(account.cuda_version):
        raise Refused(NO_CAPACITY)
    return account.create(body["name"], listings[0], False, body["env"]["PUBLIC_KEY"], body)


def _rest_pod(instance):
    direct = {"host": instance.host.address, "port": 22, "username": "root"} if instance.state == "running" else None
    gpu = {"gpu": {"id": f"NVIDIA {instance.gpu}", "count": 1, "vcpuCount": VCPUS}}
    return {
        "id": instance.id,
        "name": instance.name,
        "status": REST_STATUS.get(instance.state, "TERMINATED"),
        "cost": instance.usd_per_hour,
        "ssh": {"direct": direct},
    } | (gpu if instance.gpu else {"cpu": {"id": "cpu3g", "vcpuCount": VCPUS}})


def _resolve(account, field, given):
    """Returns the value of one GraphQL query or mutation."""
    match field.name.value:
        case "myself":
            pods = [_pod(instance) for instance in account.answer_listing()]
            return {"pods": pods, "podTemplates": [], "pubKey": account.ssh_keys.get("all", "")}
        case "gpuTypes":
            return [{"id": given["id"], "memoryInGb": GPU_MEMORY_GB[given["id"].split()[-1]]}]
        case "updateUserSettings":
            account.ssh_keys["all"] = given["pubKey"]
            return given
        case "podRentInterruptable":
            raise Refused("Spot pods are no longer offered")
        case "podFindAndDeployOnDemand" | "deployCpuPod":
            return _deploy(account, given)
        case "podTerminate":
            return account.delete(given["podId"])
    raise Refused(f"Cannot query field {field.name.value}")


def _deploy(account, given):
    gpu = given.get("gpuTypeId", "").removeprefix("NVIDIA ")
    zones = given["dataCenterId"].split(",")
    listings = [listing for listing in account.listings if listing.gpu == gpu and listing.zone in zones]
    if not listings or not account.capacity:
        raise Refused(NO_CAPACITY)
    script = base64.b64decode(re.search(r"echo (\S+)", given["dockerArgs"])[1]).decode()
    public_key = re.search(r'echo "(ssh-[^"]+)"', script)[1]
    return _pod(account.create(given["name"], listings[0], False, public_key, given))


def _pod(instance):
    runtime = None
    if instance.state == "running":
        port = {"ip": instance.host.address, "privatePort": 22, "publicPort": 22, "type": "tcp"}
        runtime = {"ports": [port | {"isIpPublic": public} for public in (True, False)]}
    return {
        "id": instance.id,
        "name": instance.name,
        "desiredStatus": STATUS.get(instance.state, "TERMINATED"),
        "vcpuCount": VCPUS,
        "runtime": runtime,
    }
