"""Builds IAM policies for buckets, in the policy language that AWS and MinIO share."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.credentials.scope import Grant

Statement = dict[str, Any]

_READ = ["s3:GetObject"]
_WRITE = ["s3:PutObject", "s3:DeleteObject", "s3:DeleteObjectVersion"]
_MULTIPART = ["s3:AbortMultipartUpload", "s3:ListMultipartUploadParts"]
_LIST = ["s3:ListBucket", "s3:ListBucketVersions"]
# A bucket that is encrypted with a KMS key cannot be used without this statement, which allows the key only through S3.
KMS_THROUGH_S3: Statement = {
    "Effect": "Allow",
    "Action": ["kms:Decrypt", "kms:GenerateDataKey"],
    "Resource": "*",
    "Condition": {"StringLike": {"kms:ViaService": "s3.*"}},
}


def allow(actions: Sequence[str], resources: Sequence[str] | str = "*", **conditions: dict[str, Any]) -> Statement:
    statement: Statement = {"Effect": "Allow", "Action": list(actions), "Resource": resources}
    return statement | ({"Condition": conditions} if conditions else {})


def policy_document(statements: Iterable[Statement]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": list(statements)}


def policy_json(statements: Iterable[Statement]) -> str:
    """Returns the policy as JSON without white space, since AWS limits a policy's length."""
    return json.dumps(policy_document(statements), separators=(",", ":"))


def scope_statements(scope: Sequence[Grant], partition: str = "aws") -> list[Statement]:
    """Returns the statements that allow reading and listing the grants, and writing the grants that are writable."""

    def arns(paths: Iterable[str]) -> list[str]:
        return [f"arn:{partition}:s3:::{_pattern(path, path.endswith('/'))}" for path in paths]

    statements = [
        allow(_READ + _WRITE + _MULTIPART, arns(grant.path for grant in scope if grant.write)),
        allow(_READ, arns(grant.path for grant in scope if not grant.write)),
        allow(_WRITE, arns(path for grant in scope for path in grant.protected)) | {"Effect": "Deny"},
    ]
    for bucket in dict.fromkeys(grant.bucket for grant in scope):
        prefixes = [_pattern(grant.key, grant.is_folder) for grant in scope if grant.bucket == bucket]
        prefix_condition = {} if "*" in prefixes else {"StringLike": {"s3:prefix": prefixes}}
        statements.append(allow(_LIST, arns([bucket]), **prefix_condition))
    return [statement for statement in statements if statement["Resource"]]


def store_statements(path: str, partition: str = "aws") -> list[Statement]:
    """Returns what this computer, or a detached supervisor, needs for the store at BUCKET/FOLDER/."""
    store = Grant(path, write=True)
    whole_bucket = allow(["s3:ListBucketMultipartUploads"], [f"arn:{partition}:s3:::{store.bucket}"])
    return [*scope_statements([store], partition), whole_bucket]


def _pattern(text: str, is_folder: bool) -> str:
    """Returns a policy's pattern for an object or a folder, escaping the characters of wildcards and variables."""
    return re.sub(r"[*?$]", r"${\g<0>}", text) + "*" * is_folder
