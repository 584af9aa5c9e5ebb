"""Chooses among a folder, a bucket and the hub for the address that a recipe gives."""

from orchestrator.files import bucket, folder, hub
from orchestrator.files.base import Kind, Location


def open_location(address: str, revision: str | None = None, kind: Kind = "model") -> Location:
    """Returns the location of a path, an s3:// address or a hub id. Only the hub uses `revision`."""
    if hub.is_hub_id(address):
        return hub.HubLocation(address, revision, kind)
    if bucket.in_bucket(address):
        return bucket.BucketLocation(address, kind)
    return folder.FolderLocation(address, kind)
