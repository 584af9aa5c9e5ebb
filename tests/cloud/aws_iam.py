"""Decides who holds each AWS key and what IAM lets them do, while moto keeps the roles and matches the policies."""

import json
import re
import secrets
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import parse_qs, unquote, urlsplit

ACCOUNT_ID = "123456789012"
USER_KEY_ID, SSO_KEY_ID, ROLE_KEY_ID = "AKIAOFTHEUSER0000000", "ASIAOFTHESIGNON00000", "ASIAOFTHEROLE0000000"
EVERYTHING = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}


@dataclass(frozen=True)
class Caller:
    """The holder of a key, which is the user, a session or a machine."""

    role: str | None = None  # The user's own key has no role.
    session_policy: dict | None = None
    instance_id: str = ""
    expires_at: float | None = None

    def __str__(self):
        return f"arn:aws:iam::{ACCOUNT_ID}:{f'role/{self.role}' if self.role else 'user/trainer'}"


class Iam:
    """The user's policy, the sessions that STS has issued, and the check of a call against them."""

    def __init__(self, backend):
        """Takes `backend()`, which returns moto's IAM backend."""
        self._backend, self.sessions = backend, {}
        self.user_policy, self.longest_session_s = EVERYTHING, 36 * 3600

    def new_session(self, role, params):
        """Issues a temporary key, and returns the `Credentials` element of STS's reply."""
        key_id = f"ASIA{secrets.token_hex(8).upper()}"
        expires_at = time.time() + min(int(params["DurationSeconds"]), self.longest_session_s)
        self.sessions[key_id] = Caller(role, json.loads(params.get("Policy", "null")), expires_at=expires_at)
        fields = {"AccessKeyId": key_id, "SecretAccessKey": f"secret-of-{key_id}", "SessionToken": f"token-of-{key_id}"}
        fields["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expires_at))
        return f"<Credentials>{''.join(f'<{name}>{value}</{name}>' for name, value in fields.items())}</Credentials>"

    def has_role(self, name):
        return any(role.name == name for role in self._backend().roles.values())

    def allows(self, caller, action, resource="*", context=None):
        if caller.role:
            policies = [json.loads(text) for text in self._backend().get_role(caller.role).policies.values()]
        else:
            policies = [self.user_policy]
        context = {"aws:userid": f"AROA:{caller.instance_id or 'session'}"} | (context or {})
        limits = [policies, *([[caller.session_policy]] if caller.session_policy else [])]
        return all(_permits(limit, action, resource, context) for limit in limits)


def _permits(policies, action, resource, context):
    from moto.iam.access_control import IAMPolicy, PermissionResult

    statements = [
        {key: value for key, value in statement.items() if key != "Condition"}
        for policy in policies
        for statement in policy["Statement"]
        if _holds(statement.get("Condition", {}), context)
    ]
    verdict = IAMPolicy(json.dumps({"Statement": statements})).is_action_permitted(action, resource)
    return verdict == PermissionResult.PERMITTED


def _holds(conditions, context):
    """Returns whether the conditions hold. Moto evaluates none, so this handles StringEquals and StringLike."""

    def matches(key, patterns):
        patterns = [patterns] if isinstance(patterns, str) else patterns
        filled = (re.sub(r"\$\{(.+?)\}", lambda name: context.get(name[1], "\0"), pattern) for pattern in patterns)
        return key in context and any(fnmatchcase(context[key], pattern) for pattern in filled)

    return all(matches(key, patterns) for tests in conditions.values() for key, patterns in tests.items())


def right_for_iam_call(action, params):
    """Returns the action, resource and condition keys that must be allowed for a call to IAM."""
    if "InstanceProfileName" in params:
        return f"iam:{action}", f"arn:aws:iam::{ACCOUNT_ID}:instance-profile/{params['InstanceProfileName']}", {}
    role = f"arn:aws:iam::{ACCOUNT_ID}:role/{params.get('RoleName')}"
    return f"iam:{action}", role, {"iam:AWSServiceName": params.get("AWSServiceName", "")}


def right_for_s3_call(request):
    """Returns the action, resource and condition keys that must be allowed for a call to S3."""
    url = urlsplit(request.path)
    query, hosted = parse_qs(url.query, keep_blank_values=True), re.fullmatch(r"(.+)\.s3\..*", request.host)
    bucket, _, key = unquote(f"{hosted[1]}{url.path}" if hosted else url.path[1:]).partition("/")
    body = request.body.decode(errors="replace") if "delete" in query else ""
    if not (key := key or "".join(re.findall(r"<Key>(.+?)</Key>", body)[:1])):
        kind = "Versions" if "versions" in query else "MultipartUploads" if "uploads" in query else ""
        prefix = {"s3:prefix": query["prefix"][0]} if "prefix" in query else {}
        return f"s3:ListBucket{kind}", f"arn:aws:s3:::{bucket}", prefix
    if request.method == "DELETE" or body:
        version = "Version" * ("versionId" in query or "<VersionId>" in body)
        action = "AbortMultipartUpload" if "uploadId" in query else f"DeleteObject{version}"
    elif request.method in ("GET", "HEAD"):
        action = "ListMultipartUploadParts" if "uploadId" in query else "GetObject"
    else:
        action = "PutObject"
    return f"s3:{action}", f"arn:aws:s3:::{bucket}/{key}", {}
