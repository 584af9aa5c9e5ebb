"""Serves an AWS machine its role's key and its preemption notice, on the machine's own loopback."""

import json
import time

from tests.cloud.servers import serve_http

ROLE, PORT, TOKEN = "its-role", 8169, "a-token"
URL = f"http://127.0.0.1:{PORT}"
SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "false",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": URL,
    "ORCH_AWS_METADATA_URL": URL,
}


def _stamp(at):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def serve(host, role_key_id, instance_id, notice_at):
    """Starts and returns a metadata server on `host`, which demands a token.

    `notice_at()` returns the time at which the machine will be preempted, or None.
    """

    def respond(request):
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            return 200, {}, TOKEN.encode()
        if request.headers.get("X-aws-ec2-metadata-token") != TOKEN:
            return 401, {}, b""
        keys = {"AccessKeyId": role_key_id, "SecretAccessKey": "of-the-role", "Token": instance_id}
        pages = {
            "iam/security-credentials/": ROLE,
            f"iam/security-credentials/{ROLE}": json.dumps(keys | {"Expiration": _stamp(time.time() + 6 * 3600)}),
        }
        if at := notice_at():
            pages["spot/instance-action"] = json.dumps({"action": "terminate", "time": _stamp(at)})
        page = pages.get(request.path.removeprefix("/latest/meta-data/"))
        return (404, {}, b"") if page is None else (200, {}, page.encode())

    with host.entered():
        return serve_http(PORT, respond, address="127.0.0.1")
