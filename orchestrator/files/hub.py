"""The files of a model or a data set on the Hugging Face hub, with errors that name the fix."""

import errno
import hashlib
import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from orchestrator.files.base import FileFilter, InputFile, Kind, Location
from orchestrator.files.folder import LocalFile
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.runs.records import codec
from orchestrator.storage.open import open_store
from orchestrator.system.cache import cache_dir

TIMEOUT_S = 10
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PAGED_FROM_FILES = 1000  # The hub may cut a list of this many files short, without saying so.
_SMALL_FILE_BYTES = 1_000_000  # A data file of up to this size is fetched whole, however little of it is wanted.


class HubUnreachable(OrchError):
    """The hub gave no answer, which says nothing about whether the files exist."""


class RangesNotServed(HubUnreachable):
    """The hub, or a mirror of it, serves only whole files."""


class DownloadDiskFull(OrchError):
    """The disk of the hub's cache has no room for a download."""


class Repository(codec.Record):
    """The listing of a repository at one commit."""

    repo: str
    kind: Kind
    commit: str
    files: tuple[str, ...]
    is_paged: bool = False  # If this is set, even a long list of files is complete.
    configs: list[dict[str, Any]] = []  # These are a data set's subsets and splits, as its card declares them.


class _Access(codec.Record):
    """The cached answer of `needs_token`."""

    is_closed: bool


def is_hub_id(location: str) -> bool:
    """Returns whether the location is a hub id. A recipe's local paths never are, since loading makes them absolute."""
    return "://" not in location and not os.path.isabs(location) and not os.path.exists(location)


def token() -> str | None:
    from huggingface_hub import get_token  # It also finds what `hf auth login` saved.

    return get_token()


def endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def is_reachable(address: str) -> bool:
    """Returns whether a hub gives any answer at this address."""
    from huggingface_hub import get_session

    with suppress(Exception):  # The client lets its HTTP library's errors through, and releases differ in library.
        get_session().head(address, timeout=TIMEOUT_S)
        return True
    return False


class HubLocation(Location):
    def __init__(self, repo: str, revision: str | None, kind: Kind) -> None:
        self._repo, self._revision, self._kind = repo, revision, kind

    @property
    def repository(self) -> Repository:
        return list_repository(self._repo, self._revision, self._kind)

    def file_names(self) -> list[str]:
        return list(self.repository.files)

    def file(self, name: str) -> "HubFile":
        return HubFile(self.repository, name)

    def pin(self, select: FileFilter) -> str:
        return self.repository.commit


class HubFile(InputFile):
    """A download stays in the hub's own cache, which transformers reads too."""

    def __init__(self, repository: Repository, filename: str) -> None:
        self.name, self._repository, self._filename = f"{repository.repo}/{filename}", repository, filename
        self._repo, self._commit, self._kind = repository.repo, repository.commit, repository.kind
        self._fetch_lock = threading.Lock()

    def version(self) -> str:
        return self._commit

    def size(self) -> int:
        if path := self._cached_path():
            return path.stat().st_size
        listed = _file_sizes(endpoint(), self._repo, self._commit, self._kind).get(self._filename)
        return self._request_size() if listed is None else listed

    def is_cached(self) -> bool:
        return self._cached_path() is not None

    def check_access(self) -> None:
        self._request_size()  # A gated repository lists its files to anyone, so only a request for a file tells.

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        with self._fetch_lock:
            if path := self._cached_path():
                return path
            self.check_access()  # Without a network, the download itself would retry for half a minute.
            with _named_errors(self._repo, self._commit, self._kind):
                downloaded = hf_hub_download(
                    self._repo, self._filename, repo_type=self._kind, revision=self._commit, endpoint=endpoint()
                )
            return Path(downloaded)

    def read_range(self, start: int, count: int) -> bytes:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        if path := self._cached_path():
            return LocalFile(path).read_range(start, count)
        url, headers = self._url(), build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        with (
            _named_errors(self._repo, self._commit, self._kind),
            get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True) as answer,
        ):
            hf_raise_for_status(answer)
            if answer.status_code == HTTPStatus.PARTIAL_CONTENT:
                content = bytearray()
                for block in answer.iter_bytes():  # A server may send more than it was asked for.
                    content += block
                    if len(content) > count:
                        break
                return bytes(content[:count])
        raise RangesNotServed(f"Cannot get {self._repo} from the Hugging Face hub: it does not serve parts of files.")

    def _open_partly(self) -> "Path | io.BufferedReader[Any]":
        if self.is_cached() or self.size() <= _SMALL_FILE_BYTES:
            return self.fetch()
        from orchestrator.files.ranged import open_ranged

        return open_ranged(self.size(), self._read_range_or_download)

    def _read_range_or_download(self, start: int, count: int) -> bytes:
        with suppress(RangesNotServed):
            return self.read_range(start, count)
        return LocalFile(self.fetch()).read_range(start, count)

    def _cached_path(self) -> Path | None:
        return cached_path(self._repository, self._filename)

    def _request_size(self) -> int:
        from huggingface_hub import get_hf_file_metadata

        with _named_errors(self._repo, self._commit, self._kind):
            return get_hf_file_metadata(self._url(), timeout=TIMEOUT_S, endpoint=endpoint()).size or 0

    def _url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self._repo, self._filename, repo_type=self._kind, revision=self._commit, endpoint=endpoint())


def cached_path(repository: Repository, filename: str) -> Path | None:
    """Returns the file's path in the hub's cache, or None if it has not been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository.repo, filename, revision=repository.commit, repo_type=repository.kind)
    return Path(path) if isinstance(path, str) else None


def list_repository(repo: str, revision: str | None, kind: Kind = "model") -> Repository:
    """Lists a repository, asking the hub once in a process. Without a network, it returns the last cached listing."""
    return _listing(endpoint(), repo, revision or "main", kind)


@cache
def _listing(address: str, repo: str, revision: str, kind: Kind) -> Repository:
    from huggingface_hub import HfApi

    key = partial(_cache_key, address, kind, repo)
    cache_store, cached_listing = open_store(str(cache_dir("hub"))), None
    with suppress(OrchError):
        cached_listing = codec.read_optional(cache_store, key(revision), Repository)
    if cached_listing and len(cached_listing.files) >= _PAGED_FROM_FILES and not cached_listing.is_paged:
        cached_listing = None  # An earlier release cached this listing, which may be incomplete.
    if cached_listing and _COMMIT.fullmatch(revision):
        return cached_listing
    try:
        with _named_errors(repo, revision, kind):
            info = HfApi(address).repo_info(repo, revision=revision, repo_type=kind, timeout=TIMEOUT_S)
            files = (
                cached_listing.files
                if cached_listing and cached_listing.commit == info.sha
                else _list_all_files(address, info, repo, kind)
            )
    except HubUnreachable:
        if cached_listing := cached_listing or _listing_from_hub_cache(repo, revision, kind):
            return cached_listing
        raise
    configs = getattr(getattr(info, "card_data", None), "configs", None)
    repository = Repository(
        repo=repo,
        kind=kind,
        commit=info.sha or revision,
        files=tuple(sorted(files)),
        is_paged=True,
        configs=[config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else [],
    )
    for name in {revision, repository.commit}:
        codec.write(cache_store, key(name), repository)
    return repository


def _listing_from_hub_cache(repo: str, revision: str, kind: Kind) -> Repository | None:
    """Lists a model that another program downloaded. A data set is left out, since it may be only partly there."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision) if kind == "model" else None
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    return Repository(repo=repo, kind=kind, commit=snapshot.name, files=tuple(sorted(os.listdir(snapshot))))


@cache
def _file_sizes(address: str, repo: str, commit: str, kind: Kind) -> dict[str, int]:
    """Returns the sizes of all the repository's files by name, so that a large data set needs no request for each."""
    from huggingface_hub import HfApi

    with _named_errors(repo, commit, kind):
        info = HfApi(address).repo_info(repo, revision=commit, repo_type=kind, timeout=TIMEOUT_S, files_metadata=True)
        return {name: size for name, size in _list_all_files(address, info, repo, kind).items() if size is not None}


def _list_all_files(address: str, info: Any, repo: str, kind: Kind) -> dict[str, int | None]:
    """Returns the size of each file by its name. If the list in `info` may be cut short, the tree is read in pages."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    if len(siblings := getattr(info, "siblings", None) or ()) < _PAGED_FROM_FILES:
        return {file.rfilename: file.size for file in siblings}
    tree = HfApi(address).list_repo_tree(repo, recursive=True, revision=info.sha, repo_type=kind)
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def needs_token(repo: str, revision: str | None = None, kind: Kind = "model") -> bool | None:
    """Returns whether the repository is private or gated. Without a network, it returns the last answer, or None."""
    cache_store, key = open_store(str(cache_dir("hub"))), _cache_key(endpoint(), kind, repo, "access of a stranger")
    try:
        is_closed = _is_closed(endpoint(), repo, revision or "main", kind)
    except HubUnreachable:
        known = codec.read_if_intact(cache_store, key, _Access)
        return known.is_closed if known else None
    with suppress(OrchError):
        codec.write(cache_store, key, _Access(is_closed=is_closed))
    return is_closed


def _is_closed(address: str, repo: str, revision: str, kind: Kind) -> bool:
    """Asks without the user's token. It requests a file too, since a mirror may not say that a repository is gated."""
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    try:
        with _named_errors(repo, revision, kind):
            info = HfApi(address, token=False).repo_info(repo, revision=revision, repo_type=kind, timeout=TIMEOUT_S)
            if info.private or getattr(info, "gated", False):
                return True
            names = [file.rfilename for file in getattr(info, "siblings", None) or ()]
            if name := next((name for name in names if not name.startswith((".", "README", "LICENSE"))), None):
                url = hf_hub_url(repo, name, repo_type=kind, revision=revision, endpoint=address)
                get_hf_file_metadata(url, token=False, timeout=TIMEOUT_S, endpoint=address)
    except InputError:
        return True
    return False


def _cache_key(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32] + ".json"


@contextmanager
def _named_errors(repo: str, revision: str, kind: Kind) -> Iterator[None]:
    """Turns the errors of the hub's client into errors that tell the user what to do."""
    from huggingface_hub import errors

    page = f"{endpoint()}/{'datasets/' if kind == 'dataset' else ''}{repo}"
    noun, setting = ("data set", "data.revision") if kind == "dataset" else ("model", "revision")
    log_in = "set HF_TOKEN or run `hf auth login`"
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(f"{repo} is gated, and you have no access. Ask for it at {page}, then {log_in}.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repo} has no revision {revision}. Correct or remove `{setting}`.") from error
    except errors.HFValidationError as error:
        raise InputError(f"{repo} is neither on this computer nor a hub id like owner/name.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise HubUnreachable(f"The Hugging Face hub answered {status} for {repo}. Try again later.") from error
        raise InputError(
            f"{repo} is not on this computer, and the Hugging Face hub gives no access to such a {noun} ({status}). "
            f"Check the spelling; if it is private or gated, {log_in}."
        ) from error
    except Exception as error:  # The client lets its HTTP library's errors through, and releases differ in library.
        if os.strerror(errno.ENOSPC) in str(error):  # The client's Xet downloader gives no errno, only its text.
            raise DownloadDiskFull(
                f"The disk is too full to download {repo}. Make room, or raise compute.disk_gb."
            ) from error
        raise HubUnreachable(
            f"Cannot get {repo} from the Hugging Face hub: {str(error).rstrip('.') or type(error).__name__}. "
            f"Check the network, or give a folder that holds the {noun}."
        ) from error
