"""Imitates AWS with moto, and adds what moto lacks: machines that boot, keys, rights, quotas, stock and an invoice."""

import base64
import json
import math
import os
import re
import threading
import time
from collections import Counter
from urllib.parse import parse_qsl

from werkzeug.test import Client

from tests.cloud import aws_metadata
from tests.cloud.account import Account, Refused
from tests.cloud.aws_iam import (
    ACCOUNT_ID,
    EVERYTHING,
    ROLE_KEY_ID,
    SSO_KEY_ID,
    USER_KEY_ID,
    Caller,
    Iam,
    right_for_iam_call,
    right_for_s3_call,
)
from tests.cloud.catalog import AWS_IMAGE, AWS_QUOTA_CODES

REGIONS = ("us-east-1", "us-east-2", "us-west-2")  # The account has enabled only these regions.
HOSTS = ["*.amazonaws.com", "*.s3.amazonaws.com"] + [
    f"*.{prefix}{region}.amazonaws.com" for region in (*REGIONS, "ap-east-1") for prefix in ("", "s3.")
]
BUCKET = "on-aws"
NOTICE_S = 120


class AwsError(Refused):
    def __init__(self, code, message, status=400):
        super().__init__(message)
        self.code, self.status = code, status


class Aws(Account):
    """An AWS account, which answers the requests of every service that SkyPilot and orch use."""

    def __init__(self, boot, close_with_cloud, folder):
        """Takes `close_with_cloud(server)`, which arranges for a server to end along with the cloud."""
        self.iam = Iam(lambda: self._backend("iam", "global"))
        super().__init__("aws", boot)
        self.calls = Counter()  # Calls are counted by key id, service and action.
        self.refused = []  # Each entry is a caller and an action that IAM refused.
        self._close_with_cloud, self._folder, self._notices = close_with_cloud, folder, {}
        self._moto, self._moto_lock = None, threading.RLock()

    def reset_faults(self):
        super().reset_faults()
        self.sold_out = set()  # These regions have no capacity.
        self.quotas = {}  # This maps a region and a quota code to a limit in vCPUs.
        self.denied = set()  # Each entry is a key id, and an action or a whole service that it is denied.
        self.iam.user_policy = EVERYTHING

    def open(self):
        """Loads moto. That takes seconds, so only tests that have AWS keys call this."""
        with self._moto_lock:
            if not self._moto:
                self._moto = _fresh_moto(self._folder)
                self._create_bucket_and_gateways()

    def remove_default_vpcs(self, name):
        """Turns the account's only VPCs into ordinary ones called `name`, which SkyPilot must be told to use."""
        for region in REGIONS:
            ec2 = self._backend("ec2", region)
            for vpc in ec2.vpcs.values():
                vpc.is_default = "false"
                ec2.create_tags([vpc.id], {"Name": name})

    def give_notice(self, instance):
        """Posts a preemption notice for the machine, and preempts it two minutes later."""
        self._notices[instance.id] = time.time() + NOTICE_S
        timer = threading.Timer(NOTICE_S, lambda: instance.state != "gone" and self.preempt(instance))
        timer.daemon = True
        timer.start()

    def preempt(self, instance, *, vanish=True):
        super().preempt(instance)
        with self._moto_lock:
            self._backend("ec2", instance.listing.region).terminate_instances([instance.id])

    def add_orphan(self, cluster, listing):
        """Creates a machine that no computer here has launched, and that never boots."""
        with self._moto_lock:
            ec2 = self._backend("ec2", listing.region)
            params = {"Action": "RunInstances", "ImageId": AWS_IMAGE, "MinCount": "1", "MaxCount": "1"}
            subnet = next(iter(next(iter(ec2.subnets.values())).values()))
            instance_id = _instance_id(self._ec2(listing.region, params | {"SubnetId": subnet.id}))
            ec2.create_tags([instance_id], {"ray-cluster-name": cluster})
        self.boot_s = 10_000
        return self.create(cluster, listing, instance_id=instance_id)

    def objects(self):
        """Returns the bucket's keys. They are copied in one step, since the server's threads go on writing."""
        return list(dict.keys(self._backend("s3", "aws").get_bucket(BUCKET).keys))

    def respond(self, request):
        """Checks a request's key and rights, and then answers it with an `_on_ACTION` method or else with moto."""
        signed = re.search(r"Credential=(\w+)/\d+/([\w-]+)/([\w-]+)/", request.headers.get("Authorization", ""))
        key_id, region, service = signed.groups() if signed else ("", "", "")
        form = dict(parse_qsl(request.body.decode())) if service in ("ec2", "iam", "sts") else {}
        action = form.get("Action") or request.headers.get("X-Amz-Target", request.method).rpartition(".")[2]
        self.calls[key_id, service, action] += 1
        try:
            caller = self._caller(key_id, region, service, request.headers.get("X-Amz-Security-Token"))
            with self._moto_lock:
                self._authorize(
                    caller, key_id, service, action, self._required_rights(request, region, service, action, form)
                )
            if form.get("DryRun") == "true":
                raise AwsError("DryRunOperation", "Request would have succeeded, but DryRun flag is set.", 412)
            if action == "GetFederationToken" and key_id != USER_KEY_ID:
                raise AwsError("AccessDenied", "Cannot call GetFederationToken with session credentials", 403)
            if handler := getattr(self, f"_on_{action}", None):
                return handler(region, form or json.loads(request.body))
        except Refused as refusal:
            return _error(service, refusal)
        return self._forward(request.host, request.method, request.path, dict(request.headers), request.body)

    def _caller(self, key_id, region, service, token):
        """Returns who signed a request. All machines share one key id, and send their own id as the session token."""
        callers = self.iam.sessions | dict.fromkeys((USER_KEY_ID, SSO_KEY_ID), Caller())
        for instance in (known for known in self.instances if known.id == token):
            callers[ROLE_KEY_ID] = Caller(instance.request["IamInstanceProfile.Name"], instance_id=instance.id)
        if key_id not in callers or region not in REGIONS:
            if service == "ec2":
                raise AwsError("AuthFailure", "AWS was not able to validate the provided access credentials", 401)
            raise AwsError("InvalidClientTokenId", "The security token included in the request is invalid.", 403)
        if time.time() > (callers[key_id].expires_at or math.inf):
            raise AwsError("ExpiredToken", "The provided token has expired.")
        return callers[key_id]

    def _required_rights(self, request, region, service, action, params):
        """Returns each action, resource and condition keys that IAM must allow for a call."""
        instances = f"arn:aws:ec2:{region}:{ACCOUNT_ID}:instance/"
        if service in ("s3", "iam"):
            return [right_for_s3_call(request) if service == "s3" else right_for_iam_call(action, params)]
        if service == "ssm":
            return [(f"ssm:{action}", f"arn:aws:ssm:{region}::parameter{json.loads(request.body)['Names'][0]}", {})]
        if action == "RunInstances":
            tags = {f"aws:RequestTag/{key}": value for key, value in _tags(params).items()}
            role = f"arn:aws:iam::{ACCOUNT_ID}:role/{params['IamInstanceProfile.Name']}"
            tagging = "ec2:CreateTags", instances + "new", {"ec2:CreateAction": action}
            return [("ec2:RunInstances", instances + "new", tags), tagging, ("iam:PassRole", role, {})]
        if action in ("TerminateInstances", "CreateTags"):
            names = {instance.id: {"ec2:ResourceTag/ray-cluster-name": instance.name} for instance in self.instances}
            ids = [value for name, value in params.items() if name.startswith(("InstanceId.", "ResourceId."))]
            return [
                (f"ec2:{action}", instances + instance_id, names[instance_id] | {"ec2:InstanceID": instance_id})
                for instance_id in ids
                if instance_id in names
            ]
        return [] if action == "GetCallerIdentity" else [(f"{service}:{action}", params.get("RoleArn", "*"), {})]

    def _authorize(self, caller, key_id, service, action, needs):
        """Raises AWS's error if IAM or `denied` refuses the call."""
        refused = [need[0] for need in needs if not self.iam.allows(caller, *need)]
        refused += [f"{service}:{action}"] if self.denied & {(key_id, action), (key_id, service)} else []
        if refused:
            self.refused.append((str(caller), refused[0]))
            text = (
                f"You are not authorized to perform this operation. User: {caller} is not authorized to perform: "
                f"{refused[0]}. Encoded authorization failure message: {'x' * 600}"
            )
            raise AwsError("UnauthorizedOperation" if service == "ec2" else "AccessDenied", text, 403)

    def _on_AssumeRole(self, _, params):
        if not self.iam.has_role(role := params["RoleArn"].rpartition("/")[2]):
            raise AwsError("AccessDenied", f"Not authorized to perform sts:AssumeRole on {params['RoleArn']}", 403)
        return _sts_reply("AssumeRole", self.iam.new_session(role, params))

    def _on_GetFederationToken(self, _, params):
        return _sts_reply("GetFederationToken", self.iam.new_session(None, params))

    def _on_DescribeRegions(self, *_):
        items = "".join(f"<item><regionName>{region}</regionName></item>" for region in REGIONS)
        return 200, {}, f"<DescribeRegionsResponse><regionInfo>{items}</regionInfo></DescribeRegionsResponse>".encode()

    def _on_GetParameters(self, _, params):
        return 200, {}, json.dumps({"Parameters": [], "InvalidParameters": params["Names"]}).encode()

    def _on_GetServiceQuota(self, region, params):
        return 200, {}, json.dumps({"Quota": {"Value": self.quotas.get((region, params["QuotaCode"]), 64)}}).encode()

    def _on_DescribeSpotPriceHistory(self, region, params):
        instance_types = {value for name, value in params.items() if name.startswith("InstanceType.")}
        zones = {zone.zone_id: zone.name for zone in self._backend("ec2", region).describe_availability_zones()}
        items = "".join(
            f"<item><instanceType>{listing.instance_type}</instanceType><availabilityZone>{zones[listing.zone]}"
            f"</availabilityZone><spotPrice>{self.spot_usd_per_hour(listing):.6f}</spotPrice>"
            "<timestamp>2026-01-01T00:00:00.000Z</timestamp></item>"
            for listing in self.listings
            if listing.region == region and listing.instance_type in instance_types
        )
        return 200, {}, f"<Response><spotPriceHistorySet>{items}</spotPriceHistorySet></Response>".encode()

    def _on_RunInstances(self, region, params):
        listing, spot = self._listing(region, params["InstanceType"]), "InstanceMarketOptions.MarketType" in params
        self._check_quota(listing, spot)
        cap = float(params.get("InstanceMarketOptions.SpotOptions.MaxPrice", "inf"))
        if spot and cap < (price := self.spot_usd_per_hour(listing)):
            text = f"is lower than the minimum required Spot request fulfillment price of {price}."
            raise AwsError("SpotMaxPriceTooLow", f"Your Spot request price of {cap} {text}")
        if region in self.sold_out or not self.capacity:
            text = f"We currently do not have sufficient {listing.instance_type} capacity in the Availability Zone."
            raise AwsError("InsufficientInstanceCapacity", text, 500)
        public_key = re.search(r"ssh-\S+ \S+", base64.b64decode(params["UserData"]).decode())[0]
        reply = self._ec2(region, params)
        instance = self.create(
            _tags(params)["ray-cluster-name"], listing, spot, public_key, params, _instance_id(reply)
        )
        (interface,) = self._backend("ec2", region).get_instance(instance.id).nics.values()
        interface.private_ip_address = interface.public_ip = instance.host.address
        return reply

    def _on_TerminateInstances(self, region, params):
        for name, instance_id in params.items():
            if name.startswith("InstanceId.") and instance_id in {instance.id for instance in self.listed()}:
                self.delete(instance_id)
        return self._ec2(region, params)

    def _check_quota(self, listing, spot):
        same_kind = [instance for instance in self.listed() if (instance.listing, instance.spot) == (listing, spot)]
        limit = self.quotas.get((listing.region, AWS_QUOTA_CODES[listing.instance_type][not spot]), 64)
        if (len(same_kind) + 1) * listing.vcpus > limit:
            if spot:
                raise AwsError("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded")
            raise AwsError("VcpuLimitExceeded", f"You have requested more than your current vCPU limit of {limit}.")

    def _listing(self, region, instance_type):
        return next(
            listing for listing in self.listings if (listing.region, listing.instance_type) == (region, instance_type)
        )

    def _power_on(self, instance, public_key):
        host = super()._power_on(instance, public_key, aws_metadata.SETTINGS)
        self._close_with_cloud(
            aws_metadata.serve(host, ROLE_KEY_ID, instance.id, lambda: self._notices.get(instance.id))
        )
        return host

    def _ec2(self, region, form):
        headers = {"Authorization": f"AWS4-HMAC-SHA256 Credential={USER_KEY_ID}/20260101/{region}/ec2/aws4_request"}
        return self._forward(f"ec2.{region}.amazonaws.com", "POST", "/", headers, form)

    def _forward(self, host, method, path, headers, data):
        with self._moto_lock:
            reply = self._moto.open(path, base_url=f"https://{host}", method=method, headers=headers, data=data)
            return reply.status_code, dict(reply.headers), reply.data

    def _create_bucket_and_gateways(self):
        """Creates the bucket, and gives moto's default VPCs the route to the internet that they lack."""
        self._backend("s3", "aws").create_bucket(BUCKET, REGIONS[0])
        for region in REGIONS:
            ec2 = self._backend("ec2", region)
            gateway = ec2.create_internet_gateway()
            ec2.attach_internet_gateway(gateway.id, ec2.default_vpc.id)
            for table in ec2.route_tables:
                ec2.create_route(table, "0.0.0.0/0", gateway_id=gateway.id)

    @staticmethod
    def _backend(service, region):
        from moto.backends import get_backend

        return get_backend(service)[ACCOUNT_ID]["aws" if region == "global" else region]


def _fresh_moto(folder):
    image = {"ami_id": AWS_IMAGE, "name": "ubuntu", "owner_id": ACCOUNT_ID, "root_device_name": "/dev/sda1"}
    (folder / "images.json").write_text(json.dumps([image]))
    # Moto reads this variable once, on import. Its default list of images is long.
    os.environ["MOTO_AMIS_PATH"] = str(folder / "images.json")
    from moto.core.base_backend import BackendDict
    from moto.server import DomainDispatcherApplication, create_backend_app

    BackendDict.reset()
    return Client(DomainDispatcherApplication(create_backend_app))


def _sts_reply(action, credentials):
    return 200, {}, f"<{action}Response><{action}Result>{credentials}</{action}Result></{action}Response>".encode()


def _instance_id(reply):
    return re.search(r"<instanceId>(.+?)<", reply[2].decode())[1]


def _tags(form):
    return {key: form[f"{name[:-3]}Value"] for name, key in form.items() if re.search(r"Tag\.\d+\.Key$", name)}


def _error(service, refusal):
    code, status = getattr(refusal, "code", "InternalError"), getattr(refusal, "status", 500)
    if service in ("servicequotas", "ssm"):
        return status, {}, json.dumps({"__type": f"{code}Exception", "Message": str(refusal)}).encode()
    error = f"<Error><Code>{code}</Code><Message>{refusal}</Message></Error>"
    wrapped = {"ec2": f"<Response><Errors>{error}</Errors></Response>", "s3": error}
    return status, {}, wrapped.get(service, f"<ErrorResponse>{error}</ErrorResponse>").encode()
