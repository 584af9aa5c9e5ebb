"""Calls RunPod's REST API, version 2. SkyPilot uses the GraphQL API, which RunPod is retiring."""

from __future__ import annotations

import importlib
import os
from typing import Any


class RunPodError(OSError):
    """RunPod answered with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"RunPod answered {status}: {text:.300}")
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain OSError, since SkyPilot's server pickles errors and its client may lack this class."""
        return OSError, (str(self),)


class RunPodRest:
    """A client of the API. Without a `key`, it uses the account's key from ~/.runpod/config.toml."""

    def __init__(self, key: str | None = None) -> None:
        self._key = key

    def call(self, method: str, path: str, body: Any = None, *, timeout_s: float = 15, **query: str) -> Any:
        """Makes a request and returns the reply's JSON. Raises RunPodError, except on deleting what is already gone."""
        url = f"{os.environ.get('RUNPOD_API_BASE_URL', 'https://api.runpod.io')}/v2/{path}"
        headers = {"Authorization": f"Bearer {self._key or importlib.import_module('runpod').api_key}"}
        request = importlib.import_module("requests").request
        reply = request(method, url, json=body, params=query, headers=headers, timeout=timeout_s)
        if not reply.ok and (method, reply.status_code) != ("DELETE", 404):
            raise RunPodError(reply.status_code, f"{reply.reason}. {_detail(reply)}")
        return None if method == "DELETE" else reply.json()

    def every(self, collection: str) -> list[dict[str, Any]]:
        """Returns every item of `pods`, `templates` or `registries`, over all pages."""
        items, cursor = [], dict[str, Any]()
        while True:
            page = self.call("GET", collection, **cursor)
            items += page[collection]
            if not (page.get("pagination") or {}).get("hasNextPage"):
                return items
            cursor = {"cursor": page["pagination"]["nextCursor"]}


def _detail(reply: Any) -> str:
    """Returns the explanation in an error reply. RunPod's is JSON, but that of a proxy in front of it may not be."""
    try:
        problem = reply.json()
        return " ".join([problem["detail"], *problem.get("errors", ())])
    except (ValueError, KeyError, TypeError):
        return str(reply.text)
