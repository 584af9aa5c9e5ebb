"""Tell the user's webhook how a run ended."""

import json
import os
import urllib.request
from http.client import HTTPException

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from orchestrator.runs.books.status import Status
from orchestrator.units import usd

_TIMEOUT_S = 10


def url_of(setting: str) -> str | None:
    """The setting is a URL, or the name of a variable that holds one."""
    url = setting if "://" in setting else os.environ.get(setting, "")
    return url if url.startswith(("http://", "https://")) else None


def notify(status: Status) -> str | None:
    """Returns what went wrong, if anything did. The URL is often a secret, so it is never in the message."""
    setting = status.spec.recipe.notify.webhook
    if not setting:
        return None
    if (url := url_of(setting)) is None:
        return "notify.webhook is neither an http(s) URL nor a variable that holds one."
    text = f"{status.state.run}: {status.state.state} at step {status.state.step:,}, {usd(status.spent_usd)} spent."
    keys = ("run", "state", "message", "step", "spent_usd", "budget_usd")
    body = {key: value for key, value in status.to_json().items() if key in keys}
    try:
        _post(url, json.dumps(body | {"text": text}).encode())  # Slack and its likes show `text`.
    except (OSError, HTTPException, ValueError) as error:
        return f"The webhook did not take the message ({type(error).__name__})."
    return None


@retry(retry=retry_if_exception_type(OSError), stop=stop_after_attempt(3), wait=wait_exponential(), reraise=True)
def _post(url: str, body: bytes) -> None:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    urllib.request.urlopen(request, timeout=_TIMEOUT_S).close()
