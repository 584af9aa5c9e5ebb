"""Downloads a model's files from the hub to this machine: once, in parallel, and with retries."""

import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TypeVar

from tenacity import RetryCallState, Retrying, before_sleep_log, retry_if_exception_type, wait_random_exponential

from orchestrator.files import hub
from orchestrator.files.hub import HubUnreachable
from orchestrator.files.locations import open_location
from orchestrator.models.files import model_file_names, small_file_names
from orchestrator.models.weights import WeightFiles
from orchestrator.storage.folder_sync import folder_bytes
from orchestrator.system.threads import in_parallel

T = TypeVar("T")

RETRY_TIMEOUT_S = 360.0  # Retries end after this long with nothing received. The hub's rate limits last five minutes.
MAX_RETRY_PAUSE_S = 30.0
_LOG = logging.getLogger(__name__)


def download_model(model: str, revision: str | None, *, weights: bool = True) -> None:
    """Downloads a hub model's small files and, with `weights`, the weights that transformers would load.

    Of the processes that call this on one machine, one downloads and the others wait for it. A model that is not on
    the hub needs nothing.
    """
    if not hub.is_hub_id(model):
        return

    def fetch() -> None:
        _download(model, revision, small_file_names(model_file_names(model, revision)))
        index = WeightFiles(model, revision).index() if weights else None
        _download(model, revision, set(index.values()) if isinstance(index, dict) else filter(None, [index]))

    with download_lock(model):
        with_retries(model, fetch)


def download_lock(model: str) -> AbstractContextManager[object]:
    """Returns the lock that a process of this machine holds while it fills the model's cache."""
    from filelock import FileLock

    cache_folder(model).parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{cache_folder(model)}.orch.lock")


def download_files(model: str, revision: str | None, names: Iterable[str]) -> None:
    """Downloads some of a hub model's files. It gives up sooner, since someone may be waiting at a terminal."""
    if hub.is_hub_id(model):
        with_retries(model, partial(_download, model, revision, list(names)), RETRY_TIMEOUT_S / 6)


def with_retries(model: str, call: Callable[[], T], retry_timeout_s: float | None = None) -> T:
    """Retries the call for as long as more of the model keeps arriving."""
    peak_bytes, last_growth_s = received_bytes(model), 0.0

    def gives_up(state: RetryCallState) -> bool:
        nonlocal peak_bytes, last_growth_s
        if (current_bytes := received_bytes(model)) > peak_bytes:
            peak_bytes, last_growth_s = current_bytes, state.seconds_since_start or 0.0
        return (state.seconds_since_start or 0.0) - last_growth_s >= (retry_timeout_s or RETRY_TIMEOUT_S)

    return Retrying(
        retry=retry_if_exception_type(hub.HubUnreachable),
        stop=gives_up,
        wait=wait_random_exponential(max=MAX_RETRY_PAUSE_S),
        before_sleep=before_sleep_log(_LOG, logging.WARNING),
        reraise=True,
    )(call)


def received_bytes(model: str) -> int:
    """Returns how much of the model is in the hub's cache, including files that are still arriving."""
    return folder_bytes(cache_folder(model) / "blobs") if hub.is_hub_id(model) else 0


def _download(model: str, revision: str | None, names: Iterable[str]) -> None:
    try:
        in_parallel(lambda file: file.fetch(), map(open_location(model, revision).file, sorted(names)))
    except HubUnreachable as error:
        if isinstance(error.__cause__, RuntimeError):  # The hub client's Xet downloader fails with this type.
            _switch_to_plain_http(model)
        raise


def _switch_to_plain_http(model: str) -> None:
    """Turns Xet off for the retries, since it begins a file anew at each try while plain HTTP continues it.

    The hub client has no argument for this, only the constant that it reads from HF_HUB_DISABLE_XET. Xet's partial
    files have holes, so they are deleted.
    """
    from huggingface_hub import constants

    if not constants.HF_HUB_DISABLE_XET:
        constants.HF_HUB_DISABLE_XET = True
        for partial_file in (cache_folder(model) / "blobs").glob("*.incomplete"):
            partial_file.unlink(missing_ok=True)


def cache_folder(model: str) -> Path:
    """Returns the model's folder in the hub's cache."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model, repo_type="model")
