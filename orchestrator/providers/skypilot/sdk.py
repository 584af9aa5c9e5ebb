"""Load SkyPilot quietly, start its local server, and put a time limit on its calls."""

import functools
import logging
import os
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from tenacity import retry, stop_after_attempt, wait_fixed

from orchestrator.messages.errors import require_extra
from orchestrator.providers.base import ProviderError
from orchestrator.providers.skypilot import overrides
from orchestrator.system.threads import in_background
from orchestrator.text.cleaning import plain

T = TypeVar("T")
_loading = threading.Lock()


def load() -> Any:
    """The `sky` module. Its imports are circular, so only one thread may run them."""
    with _loading:
        return _import()


@functools.cache
def _import() -> Any:
    require_extra("cloud", "sky", "Renting machines")
    os.environ.setdefault("SKYPILOT_DISABLE_USAGE_COLLECTION", "1")
    # SkyPilot runs `aws` and `az`, which are installed beside this Python even if its environment is not active.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
    # Any call may start SkyPilot's server, which inherits this and so loads plugin.py.
    os.environ["SKYPILOT_SERVER_PLUGINS_CONFIG"] = str(Path(__file__).with_name("plugins.json"))
    import sky

    overrides.install()
    # These write to stdout, which belongs to our own output.
    logging.getLogger("sky").handlers[:] = [logging.NullHandler()]
    sky.client.sdk.click = SimpleNamespace(secho=lambda *_, **__: None)
    sky.clouds.gcp.print = lambda *_, **__: None
    # Machines' names contain this hash. Fix it now, before a starting server could choose another.
    sky.utils.common_utils.get_user_hash()
    return sky


def cloud(provider: str) -> Any:
    return load().utils.registry.CLOUD_REGISTRY.from_str(provider)


# SkyPilot gives up on its server after a minute, while on a busy computer it is still starting.
@retry(stop=stop_after_attempt(4), wait=wait_fixed(10), reraise=True)
def _start_server() -> None:
    load().server.common.check_server_healthy_or_start_fn()


def start_server() -> None:
    if not load().server.common.is_api_server_local():
        raise ProviderError(
            "SkyPilot is set to use a remote API server, but orch must reach the providers from this computer to "
            "confirm that machines are gone. Run `sky api logout`, then try again."
        )
    _start_server()


def within(limit_s: float, what: str, call: Callable[[], T]) -> T:
    """Several of SkyPilot's clients set no time-out, and each raises its own kinds of error."""
    future = in_background(call)
    try:
        return future.result(limit_s)
    except Exception as error:
        reason = describe(error) if future.done() else f"no answer in {limit_s:.0f} s"
        raise ProviderError(f"Could not {what}: {reason}") from error


def describe(error: BaseException) -> str:
    return " ".join(plain(str(error)).split())[:600] or type(error).__name__
