"""Tells the user's webhook how a run ended."""

import json
import os
import re
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from tenacity import RetryCallState, retry, retry_if_exception, stop_after_attempt, wait_exponential

from orchestrator import __version__
from orchestrator.messages.errors import InputError
from orchestrator.messages.units import usd
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import redactor_for
from orchestrator.runs.status import Status
from orchestrator.text.secrets import WITHHELD_PREFIX

_TIMEOUT_S = 10
_MAX_WAIT_S = 30.0
_MAX_CHAT_CHARS = 1900  # Discord refuses a message of over 2,000 characters.
_KEYS = ("run", "state", "message", "step", "spent_usd", "budget_usd")
# Each chat service is recognised by its URL's path too, which stays the same behind a proxy.
_DISCORD = re.compile(r".*/api(/v\d+)?/webhooks/\d+/[^/]+/?|([^/]+\.)?discord(app)?\.com/(?!.*/slack/?$).*")
_TEAMS = re.compile(
    r"[^/]+\.(webhook\.office\.com|logic\.azure\.\w+|api\.powerplatform\.com)/.*"
    r"|.*/(webhookb2/.*|workflows/[^/]+/triggers/[^/]+/paths/invoke/?)"
)
_GOOGLE_CHAT = re.compile(r"chat\.googleapis\.com/.*")


def url_of(setting: str) -> str | None:
    """Returns the webhook's URL from a setting that is a URL, or the name of an environment variable that holds one."""
    url = setting if "://" in setting else os.environ.get(setting, "")
    return url if url.startswith(("http://", "https://")) else None


def check(recipe: Recipe) -> str | None:
    """Raises if the setting is wrong. Returns a warning if the URL was withheld and this shell does not have it."""
    setting = recipe.notify.webhook
    if not setting or url_of(setting):
        return None
    if not setting.startswith(WITHHELD_PREFIX) or os.environ.get(setting):
        raise InputError("notify.webhook must be an http(s) URL, or the name of a variable that is set to one.")
    return (
        "The webhook's URL is a secret and is not stored with the run, so the webhook will not be called. "
        f"To have it called, run `export {setting}=URL` first, or add --set notify.webhook=URL."
    )


def notify(status: Status) -> str | None:
    """Calls the webhook, and returns what went wrong, if anything. The URL may be a secret, so no message has it."""
    setting = status.spec.recipe.notify.webhook
    if not setting:
        return None
    if (url := url_of(setting)) is None:
        return "The webhook was not called, since this process does not have its URL."
    redact = redactor_for(status.spec.recipe)
    facts = {key: value for key, value in status.to_json().items() if key in _KEYS}
    facts["message"] = facts["message"] and redact(facts["message"])
    text = f"{status.state.run}: {status.state.state} at step {status.state.step:,}, {usd(status.spent_usd)} spent."
    try:
        _post(url, json.dumps(_body(url, text, facts)).encode())
    except (OSError, HTTPException, ValueError) as error:
        cause = f"status {error.code}" if isinstance(error, HTTPError) else type(error).__name__
        return f"The webhook did not take the message ({cause})."
    return None


def _body(url: str, text: str, facts: dict[str, Any]) -> dict[str, Any]:
    """Returns the documented keys, plus the keys that the URL's chat service displays.

    Slack and most others use `text`.
    """
    parts, body = urlsplit(url), facts | {"text": text}
    place, shown = f"{parts.hostname}{parts.path}", f"{text}\n\n{facts['message'] or ''}".strip()[:_MAX_CHAT_CHARS]
    if _DISCORD.fullmatch(place):
        return body | {"content": shown, "allowed_mentions": {"parse": []}}  # A job's output must not ping anyone.
    if _TEAMS.fullmatch(place):
        card = {"type": "AdaptiveCard", "version": "1.2", "body": [{"type": "TextBlock", "text": shown, "wrap": True}]}
        card["$schema"] = "http://adaptivecards.io/schemas/adaptive-card.json"
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
        return body | {"type": "message", "attachments": [attachment]}
    return {"text": text} if _GOOGLE_CHAT.fullmatch(place) else body  # Google Chat refuses unknown keys.


class _PostRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Follows a redirect with the same POST. urllib would send a GET with no body, and report that as delivered."""

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        if code in (302, 303):  # The server has taken the message, and points to its answer.
            return super().redirect_request(req, fp, code, msg, headers, newurl)
        if urlsplit(newurl).hostname != urlsplit(req.full_url).hostname:
            return None
        return urllib.request.Request(newurl, req.data, req.headers)


def _is_transient(error: BaseException) -> bool:
    return error.code in (408, 429) or error.code >= 500 if isinstance(error, HTTPError) else isinstance(error, OSError)


def _wait_s(state: RetryCallState) -> float:
    """Returns the wait before a retry, from the server's Retry-After header or else by exponential backoff."""
    error = state.outcome and state.outcome.exception()
    asked = error.headers.get("Retry-After", "") if isinstance(error, HTTPError) else ""
    return min(float(asked), _MAX_WAIT_S) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked) else wait_exponential()(state)


@retry(retry=retry_if_exception(_is_transient), stop=stop_after_attempt(3), wait=_wait_s, reraise=True)
def _post(url: str, body: bytes) -> None:
    # Discord refuses urllib's own User-Agent.
    headers = {"Content-Type": "application/json", "User-Agent": f"orch/{__version__}"}
    request = urllib.request.Request(url, body, headers)
    urllib.request.build_opener(_PostRedirectHandler).open(request, timeout=_TIMEOUT_S).close()
