"""Polls the provider's metadata service for a preemption notice, and decides whether training can go on after one."""

import json
import os
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.storage.clock_skew import ClockSkew
from trainers.worker.allowance import expected_save_s, stop_lead_s
from trainers.worker.settings import number_setting

_LINK_LOCAL = "http://169.254.169.254"
_TOKEN_TTL_S = 6 * 3600
_SIGTERM_GRACE_S = {"runpod": 5.0, "nebius": 60.0}
_DEFAULT_GRACE_S = 30.0


def sigterm_grace_s(provider: str) -> float:
    """Returns how long a machine of this provider keeps running after SIGTERM."""
    return number_setting("ORCH_SIGTERM_GRACE_S", _SIGTERM_GRACE_S.get(provider, _DEFAULT_GRACE_S))


class _MetadataService:
    """Reads one provider's instance metadata service."""

    every_s = 1.0
    timeout_s = 3.0

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._opener = build_opener(ProxyHandler({}))  # A proxy would answer for its own machine.
        self._skew = ClockSkew()

    def preemption_time(self) -> float | None:
        """Returns the time at which the machine will be taken, by the machine's own clock, or None without a notice."""
        raise NotImplementedError

    def is_at_risk(self) -> bool:
        """Returns whether the machine is likelier than usual to be taken soon. Call it after `preemption_time`."""
        return False

    def _fetch(self, path: str, headers: dict[str, str], method: str = "GET") -> str:
        request, asked_at = Request(self._url + path, headers=headers, method=method), time.time()
        with self._opener.open(request, timeout=self.timeout_s) as reply:
            self._skew.observe_http_date(reply.headers["Date"], asked_at)
            return str(reply.read(1_000_000).decode()).strip()


class _Aws(_MetadataService):
    every_s = 5.0
    _token = ""

    def preemption_time(self) -> float | None:
        for _ in range(2):
            if not self._token:
                self._token = self._new_token()
            try:
                action = json.loads(self._fetch("/latest/meta-data/spot/instance-action", self._headers()))
                return datetime.fromisoformat(action["time"]).replace(tzinfo=UTC).timestamp() - self._skew.ahead_s
            except HTTPError as error:
                if error.code == 404:
                    return None
                if error.code != 401:
                    raise
                self._token = ""
        raise OSError("it refuses to answer without a token")

    def is_at_risk(self) -> bool:
        try:
            self._fetch("/latest/meta-data/events/recommendations/rebalance", self._headers())
        except HTTPError:
            return False
        return True

    def _headers(self) -> dict[str, str]:
        return {"X-aws-ec2-metadata-token": self._token} if self._token else {}

    def _new_token(self) -> str:
        """Returns an IMDSv2 token, or "".

        In a container the reply may not arrive, but the service may need no token.
        """
        try:
            return self._fetch("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_TTL_S)}, "PUT")
        except OSError:
            return ""


class _Gcp(_MetadataService):
    def preemption_time(self) -> float | None:
        preempted = self._fetch("/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        return time.time() + _DEFAULT_GRACE_S - self.every_s if preempted.upper() == "TRUE" else None


class _Azure(_MetadataService):
    timeout_s = 150.0  # The first call turns the service on, which can take two minutes.
    _vm_name = ""

    def preemption_time(self) -> float | None:
        headers = {"Metadata": "true"}
        for event in json.loads(self._fetch("/metadata/scheduledevents?api-version=2019-01-01", headers))["Events"]:
            if event["EventType"] in ("Preempt", "Terminate"):
                name_path = "/metadata/instance/compute/name?api-version=2019-03-11&format=text"
                self._vm_name = self._vm_name or self._fetch(name_path, headers)
                # The service also lists the events of other machines in the same group.
                if self._vm_name in event["Resources"]:
                    starts = event.get("NotBefore")  # This field is empty once the event has begun.
                    return parsedate_to_datetime(starts).timestamp() - self._skew.ahead_s if starts else time.time()
        return None


_SERVICES: dict[str, tuple[type[_MetadataService], str]] = {
    "aws": (_Aws, _LINK_LOCAL),
    "gcp": (_Gcp, "http://metadata.google.internal"),
    "azure": (_Azure, _LINK_LOCAL),
}
_FAILURES_BEFORE_WARNING = 5


def metadata_url(offer: Offer) -> str | None:
    """Returns the URL of the metadata service to poll, or None.

    Only a rented spot machine uses its provider's default address: elsewhere that address belongs to someone else.
    """
    if offer.provider not in _SERVICES:
        return None
    default = _SERVICES[offer.provider][1] if offer.spot and not offer.capabilities.owned else None
    return os.environ.get(f"ORCH_{offer.provider.upper()}_METADATA_URL") or default


def watch_for_notice(
    provider: str,
    url: str,
    done: threading.Event,
    on_notice: Callable[[float], None],
    warn: Callable[[str], None],
    on_risk: Callable[[], None] | None = None,
) -> None:
    """Polls until a notice comes or `done` is set. `on_risk` is called at the first warning of a raised risk."""
    service = _SERVICES[provider][0](url)
    failures = 0
    while not done.is_set():
        try:
            if (gone_at := service.preemption_time()) is not None:
                on_notice(gone_at)
                return
            if on_risk and service.is_at_risk():
                on_risk()
                on_risk = None
            failures = 0
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            failures += 1
            if failures == _FAILURES_BEFORE_WARNING:
                warn(
                    f"The {provider} metadata service gives no answer ({error}), so a preemption may come unannounced."
                )
        done.wait(service.every_s)


_NOTICE_SLACK_S = 15.0  # A notice gives its time only roughly, and the outcome must be stored too.
_STEPS_BEFORE_EVALUATION = 3
# A job stops this long before a time limit, beside the time of its saves, since a script or an evaluation may be slow
# to answer. A short allocation gives up at most the first share of its time to that, and the second in all.
_TIME_LIMIT_SLACK_S, _MAX_SLACK_SHARE, _MAX_LEAD_SHARE = 180.0, 0.25, 0.5


def time_limit_at() -> float | None:
    """Returns the time at which a cluster ends this allocation, if it has a time limit."""
    return number_setting("ORCH_ALLOCATION_ENDS_AT", 0.0) or None


def time_limit_lead_s(candidate: Candidate, heartbeat: Heartbeat, length_s: float) -> float:
    """Returns how long before the end of an allocation of this length the job is told to save and stop."""
    lead_s = stop_lead_s(candidate, heartbeat) + min(_TIME_LIMIT_SLACK_S, _MAX_SLACK_SHARE * length_s)
    return min(lead_s, _MAX_LEAD_SHARE * length_s)


def can_keep_training(recipe: Recipe, candidate: Candidate, heartbeat: Heartbeat, left_s: float) -> bool:
    """Returns whether the job can keep training after a notice, and still save within `left_s`.

    It can only if all the work ahead has been timed, which a script's pauses and an evaluation have not.
    """
    if (
        recipe.command
        or heartbeat.phase != "training"
        or not heartbeat.step_s
        or not expected_save_s(candidate, heartbeat)
    ):
        return False
    eval_every_steps = recipe.train.eval_every_steps
    if eval_every_steps and -heartbeat.step % eval_every_steps <= _STEPS_BEFORE_EVALUATION:
        return False
    return left_s > stop_lead_s(candidate, heartbeat) + _NOTICE_SLACK_S
