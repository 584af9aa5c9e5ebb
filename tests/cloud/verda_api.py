"""Imitates the part of Verda's REST API that SkyPilot and orch call, with the fields of Verda's own Python client."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from tests.cloud.account import Account, Refused

HOST = "api.verda.com"
STATUS = {"booting": "ordered", "running": "running", "exited": "offline"}
IMAGES = ("24.04.base", "24.04.cuda12.9.docker", "24.04.cuda13.0.docker", "24.04.cuda13.2.docker")
V100_IMAGES = ("24.04.base", "24.04.cuda12.9-v100.docker")


class Invalid(Refused):
    """The request itself is wrong."""


@dataclass
class Disk:
    name: str
    instance_id: str
    in_trash: bool = False  # A disk in the trash is free, and can be restored for four days.


class Verda(Account):
    def __init__(self, *args):
        super().__init__(*args)
        self.disks = {}  # Disks are kept here by id, until they are deleted permanently.

    def reset_faults(self):
        super().reset_faults()
        self.images = IMAGES

    def images_for(self, instance_type):
        return V100_IMAGES if "V100" in instance_type else self.images

    def create(self, name, *args, **kwargs):
        instance = super().create(name, *args, **kwargs)
        instance.disk_kept = True
        self.disks[_disk_id(instance.id)] = Disk(instance.request.get("os_volume", {}).get("name", name), instance.id)
        return instance

    def delete(self, instance_id, volume_ids=None, permanently=False):
        """Deletes a machine and the disks in `volume_ids`.

        `permanently` applies only to the disks that are named. With none named, the system disk goes to the trash.
        """
        if self.deletes_fail:
            raise Refused("Internal server error")
        if not (matches := [instance for instance in self.listed() if instance.id == instance_id]):
            raise Invalid(f"{instance_id} was not found")
        super().preempt(matches[0])
        for disk_id in [_disk_id(instance_id)] if volume_ids is None else volume_ids:
            self.discard(disk_id, permanently and volume_ids is not None)

    def preempt(self, instance, *, vanish=True):
        super().preempt(instance, vanish=vanish)
        policy = instance.request.get("os_volume", {}).get("on_spot_discontinue", "keep_detached")
        if vanish and policy != "keep_detached":
            self.discard(_disk_id(instance.id), policy == "delete_permanently")

    def discard(self, disk_id, permanently):
        """Moves a disk to the trash, or deletes it permanently."""
        if disk := self.disks.get(disk_id):
            self.delete_disk(disk.instance_id)
            disk.in_trash = True
            if permanently:
                del self.disks[disk_id]


def answer(account, method, path, body):
    """Returns the HTTP status and the reply."""
    url = urlsplit(path)
    route = f"{method} {url.path.removeprefix('/v1')}"
    if route == "POST /oauth2/token" and body.get("client_secret") != account.api_key:
        return 401, {"code": "unauthorized_request", "message": "Invalid client id or client secret"}
    try:
        return 200, _route(account, route, body | dict(parse_qsl(url.query)))
    except Invalid as refusal:
        return 400, {"code": "invalid_request", "message": str(refusal)}
    except Refused as refusal:
        return 503, {"code": "service_unavailable", "message": str(refusal)}


def _route(account, route, given):
    match route.split("/", 2):
        case ["POST ", "oauth2", _]:
            token = {"access_token": "token", "refresh_token": "token", "scope": "", "token_type": "Bearer"}
            return token | {"expires_in": 3600}
        case ["GET ", "ssh-keys"]:
            return [{"id": name, "name": name, "key": key} for name, key in account.ssh_keys.items()]
        case ["POST ", "ssh-keys"]:
            account.ssh_keys[name := f"key-{len(account.ssh_keys)}"] = given["key"]
            return name
        case ["GET ", "images"]:
            names = account.images_for(given.get("instance_type", ""))
            return [{"id": f"id-{name}", "name": name, "image_type": name, "details": []} for name in names]
        case ["GET ", "instances"]:
            return [_instance(instance) for instance in account.answer_listing()]
        case ["GET ", "instances", wanted]:
            return _instance(next(instance for instance in account.instances if instance.id == wanted))
        case ["POST ", "instances"]:
            return _create(account, given).id
        case ["PUT ", "instances"]:
            for instance_id in given["id"]:
                account.delete(instance_id, given.get("volume_ids"), given.get("delete_permanently", False))
            return ""
        case ["GET ", "volumes"]:
            return _volumes(account, in_trash=False)
        case ["GET ", "volumes", "trash"]:
            return _volumes(account, in_trash=True)
        case ["PUT ", "volumes"]:
            for disk_id in given["id"]:
                account.discard(disk_id, given.get("is_permanent", False))
            return ""
    raise Refused(f"No such route: {route}")


def _create(account, body):
    if body["image"] not in account.images_for(body["instance_type"]):
        raise Invalid("Operating system is not valid for this instance type")
    if "on_spot_discontinue" in body["os_volume"] and not body["is_spot"]:
        raise Invalid("on_spot_discontinue is only for spot instances")
    if not account.capacity:
        raise Refused("Not enough resources to deploy this instance")
    wanted = body["instance_type"], body["location_code"]
    (listing,) = (listing for listing in account.listings if (listing.instance_type, listing.region) == wanted)
    return account.create(body["hostname"], listing, body["is_spot"], account.ssh_keys[body["ssh_key_ids"][0]], body)


def _disk_id(instance_id):
    return f"disk-{instance_id}"


def _volumes(account, *, in_trash):
    live = {instance.id for instance in account.listed()}
    return [
        {
            "id": disk_id,
            "name": disk.name,
            "status": "deleted" if in_trash else "attached" if disk.instance_id in live else "detached",
        }
        for disk_id, disk in list(account.disks.items())
        if disk.in_trash == in_trash
    ]


def _instance(instance):
    return {
        "id": instance.id,
        "hostname": instance.name,
        "status": STATUS.get(instance.state, "discontinued"),
        "ip": instance.host and instance.host.address,
        "instance_type": instance.listing.instance_type,
        "os_volume_id": _disk_id(instance.id),
        "price_per_hour": instance.usd_per_hour,
        "gpu": {"description": f"1x {instance.gpu}", "number_of_gpus": 1},
    }
