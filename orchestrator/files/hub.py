"""Files of models and data sets, from a folder, a bucket or the Hugging Face hub, with errors that name the fix."""

import errno
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from orchestrator.files import bucket_models
from orchestrator.files.bucket_models import in_bucket
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.recipe.schema import DataSource, Recipe
from orchestrator.runs.records import codec
from orchestrator.storage.open import open_store
from orchestrator.system.cache import cache_dir

Kind = Literal["model", "dataset"]

TIMEOUT_S = 10
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SAFETENSORS = re.compile(r"(?!adapter_|consolidated)[^/]+\.safetensors")
_PICKLED = re.compile(r"pytorch_model[^/]*\.bin")
_WHOLE_LIST_BELOW = 1000
_SMALL_FILES = (".json", ".jinja", ".model", ".txt", ".tiktoken")


class HubUnreachable(OrchError):
    """No answer, which says nothing about whether the files exist."""


class NoRanges(HubUnreachable):
    """A mirror that serves only whole files."""


class Repository(codec.Record):
    """A repository at one commit."""

    repo: str
    kind: Kind
    commit: str
    files: tuple[str, ...]
    is_paged: bool = False  # A long list of files is whole.
    configs: list[dict[str, Any]] = []  # A data set's subsets and splits, as its card declares them.


class _Access(codec.Record):
    is_closed: bool


def is_remote(location: str) -> bool:
    """Loading a recipe makes every local path absolute."""
    return "://" not in location and not os.path.isabs(location) and not os.path.exists(location)


def pin(recipe: Recipe) -> Recipe:
    """The recipe with each hub revision replaced by its commit, so that every attempt gets the same files."""
    if recipe.model and is_remote(recipe.model):
        recipe = recipe.model_copy(update={"revision": listing(recipe.model, recipe.revision).commit})
    elif recipe.model and in_bucket(recipe.model):
        recipe = recipe.model_copy(update={"revision": bucket_models.version(recipe.model)})
    if recipe.data and recipe.data.sources:
        recipe = recipe.model_copy(update={"data": recipe.data.with_sources(_pinned)})
    return recipe


def _pinned(source: DataSource) -> dict[str, object]:
    return {"revision": listing(source.path, source.revision, "dataset").commit} if is_remote(source.path) else {}


def model_file(model: str, revision: str | None, filename: str) -> Path | None:
    """None where the model has no such file."""
    if is_remote(model):
        found = listing(model, revision)
        return download(found, filename) if filename in found.files else None
    if in_bucket(model):
        return bucket_models.cached_copy(model, filename)
    path = _folder(model) / filename
    return path if path.is_file() else None


def file_names(model: str, revision: str | None) -> list[str]:
    if is_remote(model):
        return list(listing(model, revision).files)
    if in_bucket(model):
        return list(bucket_models.entries(model))
    return [path.name for path in _folder(model).iterdir() if path.is_file()]


def read_range(model: str, revision: str | None, filename: str, start: int, count: int) -> bytes:
    """Part of a model's file, without downloading the rest. It is shorter where the file ends."""
    if in_bucket(model):
        return bucket_models.read_range(model, filename, start, count)
    found = listing(model, revision) if is_remote(model) else None
    path = cached(found, filename) if found else _folder(model) / filename
    if path:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(count)
    assert found
    return fetch_range(found, filename, start, count)


def fetch_range(found: Repository, filename: str, start: int, count: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(found.repo, filename, repo_type=found.kind, revision=found.commit, endpoint=endpoint())
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
    with (
        _named_errors(found.repo, found.commit, found.kind),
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
    raise NoRanges(f"Cannot get {found.repo} from the Hugging Face hub: it does not serve parts of files.")


def file_size(found: Repository, filename: str) -> int:
    """One request tells those of all the files."""
    if path := cached(found, filename):
        return path.stat().st_size
    listed = _sizes(endpoint(), found.repo, found.commit, found.kind).get(filename)
    return check_access(found, filename) if listed is None else listed


@cache
def _sizes(address: str, repo: str, commit: str, kind: Kind) -> dict[str, int]:
    from huggingface_hub import HfApi

    with _named_errors(repo, commit, kind):
        info = HfApi(address).repo_info(repo, revision=commit, repo_type=kind, timeout=TIMEOUT_S, files_metadata=True)
        return {name: size for name, size in _all_files(address, info, repo, kind).items() if size is not None}


def _all_files(address: str, info: Any, repo: str, kind: Kind) -> dict[str, int | None]:
    """Returns their sizes by name. The hub cuts a long list short without saying so, and then the tree is paged."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    if len(siblings := getattr(info, "siblings", None) or ()) < _WHOLE_LIST_BELOW:
        return {file.rfilename: file.size for file in siblings}
    tree = HfApi(address).list_repo_tree(repo, recursive=True, revision=info.sha, repo_type=kind)
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def check_weights(recipe: Recipe) -> None:
    """Prove that a worker could download the weights, without downloading them."""
    if not recipe.model or recipe.training.from_scratch:
        return
    found = listing(recipe.model, recipe.revision) if is_remote(recipe.model) else None
    weights = _weights(file_names(recipe.model, recipe.revision))
    if not weights:
        raise InputError(
            f"{recipe.model} holds no weights (model.safetensors). Name a model that has them, "
            "or use `method: pretrain` to start from random ones."
        )
    if found and not all(cached(found, name) for name in weights):
        check_access(found, weights[0])


def model_files(folder: Path, weights: bool) -> list[Path]:
    return [folder / name for name in needed_files(str(folder), weights)]


def needed_files(folder: str, weights: bool) -> list[str]:
    """What a worker needs of a model's folder: no optimizer states, checkpoints or second copies of the weights."""
    names = sorted(file_names(folder, None))
    small = [name for name in small_files(names) if weights or ".index." not in name]
    return small + (_weights(names) if weights else [])


def small_files(names: Iterable[str]) -> list[str]:
    """A model's configuration, tokenizer and the like."""
    return [name for name in names if name.endswith(_SMALL_FILES) and "/" not in name]


def needs_token(repo: str, revision: str | None = None, kind: Kind = "model") -> bool | None:
    """Returns whether the repository is closed to strangers. Without a network, the last answer stands, or None."""
    notes, key = open_store(str(cache_dir("hub"))), _note_key(endpoint(), kind, repo, "access of a stranger")
    try:
        is_closed = _is_closed(endpoint(), repo, revision or "main", kind)
    except HubUnreachable:
        known = codec.read_if_whole(notes, key, _Access)
        return known.is_closed if known else None
    with suppress(OrchError):
        codec.write(notes, key, _Access(is_closed=is_closed))
    return is_closed


def _is_closed(address: str, repo: str, revision: str, kind: Kind) -> bool:
    """It asks without the token. A mirror may not say that a repository is gated, so a file is asked for too."""
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    try:
        with _named_errors(repo, revision, kind):
            info = HfApi(address, token=False).repo_info(repo, revision=revision, repo_type=kind, timeout=TIMEOUT_S)
            if info.private or getattr(info, "gated", False):
                return True
            names = [file.rfilename for file in getattr(info, "siblings", None) or ()]
            if name := next((each for each in names if not each.startswith((".", "README", "LICENSE"))), None):
                url = hf_hub_url(repo, name, repo_type=kind, revision=revision, endpoint=address)
                get_hf_file_metadata(url, token=False, timeout=TIMEOUT_S, endpoint=address)
    except InputError:
        return True
    return False


def _note_key(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32] + ".json"


def listing(repo: str, revision: str | None, kind: Kind = "model") -> Repository:
    """Asks the hub once in a process. Without a network, the last answer stands."""
    return _listing(endpoint(), repo, revision or "main", kind)


def download(found: Repository, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    if path := cached(found, filename):
        return path
    check_access(found, filename)  # Without a network, the download itself would retry for half a minute.
    with _named_errors(found.repo, found.commit, found.kind):
        return Path(
            hf_hub_download(found.repo, filename, repo_type=found.kind, revision=found.commit, endpoint=endpoint())
        )


def token() -> str | None:
    from huggingface_hub import get_token  # Also finds what `hf auth login` saved.

    return get_token()


def endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def _folder(model: str) -> Path:
    if not os.path.isdir(model):
        raise InputError(f"{model} is not a folder. Give the folder that holds the model's files, or a hub id.")
    return Path(model)


def _weights(names: list[str]) -> list[str]:
    return sorted(filter(_SAFETENSORS.fullmatch, names)) or sorted(filter(_PICKLED.fullmatch, names))


@cache
def _listing(address: str, repo: str, revision: str, kind: Kind) -> Repository:
    from huggingface_hub import HfApi

    key = partial(_note_key, address, kind, repo)
    notes, known = open_store(str(cache_dir("hub"))), None
    with suppress(OrchError):
        known = codec.read_optional(notes, key(revision), Repository)
    if known and len(known.files) >= _WHOLE_LIST_BELOW and not known.is_paged:  # An earlier version noted it.
        known = None
    if known and _COMMIT.fullmatch(revision):
        return known
    try:
        with _named_errors(repo, revision, kind):
            info = HfApi(address).repo_info(repo, revision=revision, repo_type=kind, timeout=TIMEOUT_S)
            files = known.files if known and known.commit == info.sha else _all_files(address, info, repo, kind)
    except HubUnreachable:
        if known := known or _downloaded_earlier(repo, revision, kind):
            return known
        raise
    configs = getattr(getattr(info, "card_data", None), "configs", None)
    found = Repository(
        repo=repo,
        kind=kind,
        commit=info.sha or revision,
        files=tuple(sorted(files)),
        is_paged=True,
        configs=[config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else [],
    )
    for name in {revision, found.commit}:
        codec.write(notes, key(name), found)
    return found


def _downloaded_earlier(repo: str, revision: str, kind: Kind) -> Repository | None:
    """A model that another program left in the hub's cache. Part of a data set would pass for all of it."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision) if kind == "model" else None
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    return Repository(repo=repo, kind=kind, commit=snapshot.name, files=tuple(sorted(os.listdir(snapshot))))


def cached(found: Repository, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(found.repo, filename, revision=found.commit, repo_type=found.kind)
    return Path(path) if isinstance(path, str) else None


def check_access(found: Repository, filename: str) -> int:
    """A gated repository lists its files to anyone, so only asking for one tells. Returns its size."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _named_errors(found.repo, found.commit, found.kind):
        url = hf_hub_url(found.repo, filename, repo_type=found.kind, revision=found.commit, endpoint=endpoint())
        return get_hf_file_metadata(url, timeout=TIMEOUT_S, endpoint=endpoint()).size or 0


@contextmanager
def _named_errors(repo: str, revision: str, kind: Kind) -> Iterator[None]:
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
    except Exception as error:  # The hub's client lets its HTTP library's errors through, and has changed library.
        if os.strerror(errno.ENOSPC) in str(error):  # Its Xet downloader gives only the text.
            raise OrchError(f"The disk is too full to download {repo}. Make room, or raise compute.disk_gb.") from error
        raise HubUnreachable(
            f"Cannot get {repo} from the Hugging Face hub: {str(error).rstrip('.') or type(error).__name__}. "
            f"Check the network, or give a folder that holds the {noun}."
        ) from error
