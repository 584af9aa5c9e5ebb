"""Tracks and lists the old versions of objects in a bucket with versioning, and adapts those requests to GCS."""

import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from orchestrator.storage.base import OldVersion

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_REMEMBERED_KEYS = 1000
_GCS_PARAMETERS = {"versionId": "generation", "key-marker": "marker", "version-id-marker": "generation-marker"}
_GCS_TAGS = {
    b"Generation": b"VersionId",
    b"NextMarker": b"NextKeyMarker",
    b"NextGenerationMarker": b"NextVersionIdMarker",
}


class WrittenVersions:
    """Remembers the version that this process last wrote to each key, so that an overwrite needs no listing."""

    def __init__(self) -> None:
        # Replies reveal this, since a worker's credentials may not read the bucket's settings.
        self.is_versioned = False
        self._versions: dict[str, str] = {}
        self._lock = threading.Lock()

    def pop(self, key: str) -> str | None:
        with self._lock:
            return self._versions.pop(key, None)

    def remember(self, key: str, version: str) -> None:
        with self._lock:
            self._versions[key] = version
            if len(self._versions) > _REMEMBERED_KEYS:
                del self._versions[next(iter(self._versions))]


def version_in(reply: Mapping[str, Any]) -> str | None:
    """Returns the version that a write made, or None if the write replaced the object and left no old version."""
    version = reply.get("VersionId") or reply["ResponseMetadata"]["HTTPHeaders"].get("x-goog-generation")
    return None if version == "null" else version


def old_versions_in(pages: Iterable[Mapping[str, Any]], root: str) -> Iterator[OldVersion]:
    """Yields everything in a listing of versions except the objects that exist now."""
    for page in pages:
        for item in page.get("Versions", []):
            if item.get("IsLatest") is False:
                yield OldVersion(item["Key"].removeprefix(root), item["Size"], item["VersionId"])
        for item in page.get("DeleteMarkers", []):
            yield OldVersion(item["Key"].removeprefix(root), 0, item["VersionId"], is_marker=True)


def translate_for_gcs(client: "S3Client") -> None:
    """Makes the client rewrite its requests and replies about versions, which GCS calls generations.

    GCS has a header that asks for S3's terms, but that header cannot be combined with an S3 signature.
    """
    events = client.meta.events
    for operation in ("ListObjectVersions", "DeleteObject"):
        events.register(f"before-sign.s3.{operation}", _rename_parameters, unique_id=f"orch-gcs-{operation}")
    events.register("before-parse.s3.ListObjectVersions", _rename_tags, unique_id="orch-gcs-listing")


def _rename_parameters(request: Any, **_: object) -> None:
    request.url = re.sub(r"(?<=[?&])[\w-]+(?==)", lambda name: _GCS_PARAMETERS.get(name[0], name[0]), request.url)


def _rename_tags(response_dict: dict[str, Any], **_: object) -> None:
    response_dict["body"] = re.sub(
        rb"<(/?)(\w+)>", lambda tag: b"<%s%s>" % (tag[1], _GCS_TAGS.get(tag[2], tag[2])), response_dict["body"]
    )
