"""The parts of RunPod's APIs that are called: GraphQL by SkyPilot, and REST version 2 by orch."""

import base64
import re
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

from graphql import parse, value_from_ast_untyped

from tests.cloud.account import Account, Refused
from tests.cloud.catalog import GPU_MEMORY_GB

NO_CAPACITY = "There are no longer any instances available with the requested specifications."
STATUS = {"booting": "RUNNING", "running": "RUNNING", "exited": "EXITED"}


REST_STATUS = {"booting": "PROVISIONING", "running": "RUNNING", "exited": "EXITED"}
PAGE = 2  # The real one holds 1,000.


class RunPod(Account):
    def behave(self):
        super().behave()
        self.graphql_retired = False


def answer(account, method, path, body):
    """Returns the HTTP status and the JSON reply."""
    if path.startswith("/v2/pods"):
        try:
            return _rest(account, method, urlsplit(path))
        except Refused as refusal:
            status = 404 if "not found" in str(refusal) else 500
            return status, {"title": HTTPStatus(status).phrase, "status": status, "detail": str(refusal)}
    if account.graphql_retired:
        return 410, {"errors": [{"message": "This API has been retired."}]}
    (field,) = parse(body["query"]).definitions[0].selection_set.selections
    given = {each.name.value: value_from_ast_untyped(each.value) for each in field.arguments or ()}
    try:
        return 200, {"data": {field.name.value: _resolve(account, field, given.get("input"))}}
    except Refused as refusal:
        return 200, {"errors": [{"message": str(refusal)}]}


def _rest(account, method, url):
    if method == "DELETE":
        account.delete(url.path.rpartition("/")[2])
        return 204, ""
    pods = [
        {"id": each.id, "name": each.name, "status": REST_STATUS[each.state], "cost": each.usd_per_hour}
        | ({"gpu": {"id": f"NVIDIA {each.gpu}", "count": 1}} if each.gpu else {})
        for each in account.answer_listing()
    ]
    start = int(dict(parse_qsl(url.query)).get("cursor", 0))
    more = start + PAGE < len(pods)
    pagination = {"hasNextPage": more, "nextCursor": str(start + PAGE) if more else None}
    return 200, {"pods": pods[start : start + PAGE], "pagination": pagination}


def _resolve(account, field, given):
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
    listings = [each for each in account.listings if each.gpu == gpu and each.zone in zones]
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
        "vcpuCount": 2,  # Ray starts an idle process for each
        "runtime": runtime,
    }
