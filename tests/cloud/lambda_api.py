"""Imitates the part of Lambda Cloud's REST API that SkyPilot calls."""

from tests.cloud.account import Refused

HOST = "cloud.lambdalabs.com"
STATUS = {"booting": "booting", "running": "active", "exited": "unhealthy"}


def answer(account, method, path, body):
    """Returns the HTTP status and the JSON reply."""
    try:
        return 200, {"data": _route(account, f"{method} {path.removeprefix('/api/v1')}", body)}
    except Refused as refusal:
        return 400, {"error": {"code": "global/error", "message": str(refusal)}}


def _route(account, route, body):
    match route:
        case "GET /instances":
            return [_instance(instance) for instance in account.answer_listing()]
        case "GET /instance-types":
            return {
                listing.instance_type: {
                    "regions_with_capacity_available": [{"name": listing.region}]
                    * (account.capacity and bool(listing.gpu))
                }
                for listing in account.listings
            }
        case "GET /ssh-keys":
            return [{"name": name, "public_key": key} for name, key in account.ssh_keys.items()]
        case "POST /ssh-keys":
            account.ssh_keys[body["name"]] = body["public_key"]
            return body
        case "POST /instance-operations/launch":
            return {"instance_ids": [_launch(account, body).id]}
        case "POST /instance-operations/terminate":
            for instance_id in body["instance_ids"]:
                account.delete(instance_id)
            return {"terminated_instances": [{"id": instance_id} for instance_id in body["instance_ids"]]}
    raise Refused(f"No such route: {route}")


def _launch(account, body):
    wanted = (body["instance_type_name"], body["region_name"])
    (listing,) = (listing for listing in account.listings if (listing.instance_type, listing.region) == wanted)
    public_key = account.ssh_keys[body["ssh_key_names"][0]]
    return account.create(body["name"], listing, False, public_key, body)


def _instance(instance):
    address = instance.host and instance.host.address
    return {
        "id": instance.id,
        "name": instance.name,
        "status": STATUS.get(instance.state, "terminated"),
        "instance_type": {
            "name": instance.listing.instance_type,
            "price_cents_per_hour": round(instance.usd_per_hour * 100),
        },
        "ip": address,
        "private_ip": address,
    }
