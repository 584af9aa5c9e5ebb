"""The part of Verda's REST API that SkyPilot and orch call, with the fields of Verda's own Python client."""

from tests.cloud.account import Account, Refused

HOST = "api.verda.com"
STATUS = {"booting": "ordered", "running": "running", "exited": "offline"}


class Verda(Account):
    def __init__(self, *args):
        super().__init__(*args)
        self.disks = {}  # Names by the id of their machine. A preemption leaves one behind.


def answer(account, method, path, body):
    """Returns the HTTP status and the reply."""
    route = f"{method} {path.removeprefix('/v1')}"
    if route == "POST /oauth2/token" and body.get("client_secret") != account.api_key:
        return 401, {"code": "unauthorized_request", "message": "Invalid client id or client secret"}
    try:
        return 200, _route(account, route, body)
    except Refused as refusal:
        return 503, {"code": "service_unavailable", "message": str(refusal)}


def _route(account, route, body):
    match route.split("/", 2):
        case ["POST ", "oauth2", _]:
            token = {"access_token": "token", "refresh_token": "token", "scope": "", "token_type": "Bearer"}
            return token | {"expires_in": 3600}
        case ["GET ", "ssh-keys"]:
            return [{"id": name, "name": name, "key": key} for name, key in account.ssh_keys.items()]
        case ["POST ", "ssh-keys"]:
            account.ssh_keys[name := f"key-{len(account.ssh_keys)}"] = body["key"]
            return name
        case ["GET ", "instances"]:
            return [_instance(instance) for instance in account.answer_listing()]
        case ["GET ", "instances", wanted]:
            return _instance(next(instance for instance in account.instances if instance.id == wanted))
        case ["POST ", "instances"]:
            return _create(account, body).id
        case ["PUT ", "instances"]:
            for instance_id in body["id"]:
                account.delete(instance_id)
                account.disks.pop(instance_id, None)
            return ""
        case ["GET ", "volumes"]:
            live = {instance.id for instance in account.listed()}
            return [
                {"id": key, "name": name, "status": "attached" if key in live else "detached"}
                for key, name in account.disks.items()
            ]
        case ["PUT ", "volumes"]:
            for key in body["id"]:
                del account.disks[key]
            return ""
    raise Refused(f"No such route: {route}")


def _create(account, body):
    if not account.capacity:
        raise Refused("Not enough resources to deploy this instance")
    wanted = body["instance_type"], body["location_code"]
    (listing,) = (each for each in account.listings if (each.instance_type, each.region) == wanted)
    instance = account.create(
        body["hostname"], listing, body["is_spot"], account.ssh_keys[body["ssh_key_ids"][0]], body
    )
    account.disks[instance.id] = body["os_volume"]["name"]
    return instance


def _instance(instance):
    return {
        "id": instance.id,
        "hostname": instance.name,
        "status": STATUS[instance.state],
        "ip": instance.host and instance.host.address,
        "instance_type": instance.listing.instance_type,
        "price_per_hour": instance.usd_per_hour,
        "gpu": {"description": f"1x {instance.gpu}", "number_of_gpus": 1},
    }
