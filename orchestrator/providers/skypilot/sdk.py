"""Imports SkyPilot with its output silenced, starts its local server, and puts a timeout on its calls."""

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
from orchestrator.text.cleaning import strip_control_codes

T = TypeVar("T")
_import_lock = threading.Lock()


def load() -> Any:
    """Returns the `sky` module. Its imports are circular, so only one thread at a time may run them."""
    with _import_lock:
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
    # SkyPilot's logger, click and print write to stdout, which must carry only orch's output.
    logging.getLogger("sky").handlers[:] = [logging.NullHandler()]
    sky.client.sdk.click = SimpleNamespace(secho=lambda *_, **__: None)
    sky.clouds.gcp.print = lambda *_, **__: None
    # Machines' names contain this hash. It is created now, before a starting server could choose another.
    sky.utils.common_utils.get_user_hash()
    return sky


def cloud(provider: str) -> Any:
    """Returns SkyPilot's object for the cloud of this name."""
    return load().utils.registry.CLOUD_REGISTRY.from_str(provider)


# SkyPilot gives up on its server after a minute, but on a busy computer the server may still be starting.
@retry(stop=stop_after_attempt(4), wait=wait_fixed(10), reraise=True)
def _start_server() -> None:
    load().server.common.check_server_healthy_or_start_fn()


def start_server() -> None:
    """Starts SkyPilot's local server unless it is running. Raises ProviderError if SkyPilot uses a remote server."""
    if not load().server.common.is_api_server_local():
        raise ProviderError(
            "SkyPilot is set to use a remote API server, but orch must reach the providers from this computer to "
            "confirm that machines are gone. Run `sky api logout`, then try again."
        )
    _start_server()


def with_timeout(timeout_s: float, action: str, call: Callable[[], T]) -> T:
    """Returns the result of `call`, or raises ProviderError("Could not <action>: ...") if it fails or times out.

    Several of SkyPilot's clients set no timeout, and each raises its own kinds of error. A call that times out goes on
    in its background thread.
    """
    future = in_background(call)
    try:
        return future.result(timeout_s)
    except Exception as error:
        reason = _describe_error(error) if future.done() else f"no answer in {timeout_s:.0f} s"
        raise ProviderError(f"Could not {action}: {reason}") from error


def _describe_error(error: BaseException) -> str:
    return " ".join(strip_control_codes(str(error)).split())[:600] or type(error).__name__
