"""One data file, wherever it is: on this computer, in a bucket or on the hub."""

from orchestrator.files.base import Source
from orchestrator.files.folder import LocalFile
from orchestrator.files.hub import HubFile

__all__ = ["HubFile", "LocalFile", "Source"]
