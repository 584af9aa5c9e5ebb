"""Give a worker its way into the bucket: keys minted for its run, or else the key that was set aside."""

import math
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from orchestrator.credentials.aws_roles import SPREAD_S
from orchestrator.credentials.dedicated_key import needs_one, set_aside_key
from orchestrator.credentials.minting import CannotNarrow, mint
from orchestrator.credentials.scope import Grant, folder_path, other_buckets, worker_scope
from orchestrator.messages.units import duration
from orchestrator.runs.records import codec
from orchestrator.runs.records.messages import Renewal, renewal_key
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage import temporary_keys
from orchestrator.storage.access import address_env, as_bucket, key_env, own_key
from orchestrator.storage.base import Missing, Store, StoreDenied, StoreError
from orchestrator.storage.s3 import S3Store
from orchestrator.storage.s3_client import Clients
from orchestrator.storage.temporary_keys import Key, Keys

_LEAST_LIFETIME_S = 12 * 3600.0
_NIGHT_S = 8 * 3600.0  # A key that lasts this long outlives a night with the computer asleep.
_TRIAL_LIFETIME_S = 900.0  # STS allows no less.


@dataclass(frozen=True)
class Unnarrowed:
    """Every worker gets this key, which opens the whole store."""

    key: Key
    why: str


_tried: dict[tuple[str, str, str], Unnarrowed | None] = {}


def unnarrowed(bucket: S3Store) -> Unnarrowed | None:
    """Returns None where narrowed keys work. Raises the refusal where they do not and no key is set aside."""
    case = bucket.url, bucket.client.meta.endpoint_url, own_key(bucket).access_key
    if case not in _tried:
        try:
            _try_narrowing(bucket)
            _tried[case] = None
        except CannotNarrow as error:
            if (key := set_aside_key(bucket)) is None:
                raise needs_one(bucket, f"A machine cannot be given a key for its run alone. {error}") from error
            _tried[case] = Unnarrowed(key, str(error))
    return _tried[case]


def bucket_of(store: Store) -> S3Store:
    if (bucket := as_bucket(store)) is None:
        raise StoreError(f"Another machine cannot reach the folder {store.url}. Use a bucket as the store.")
    return bucket


def describe(store: Store, spec: RunSpec) -> str:
    """Returns what a worker's key opens, for the plan. The keys are minted once, so that a refusal comes now."""
    bucket = bucket_of(store)
    if whole := unnarrowed(bucket):
        return f"the key that you set aside for the bucket, which opens every run there. {whole.why.splitlines()[0]}"
    scope = worker_scope(bucket, spec)
    lifetime = duration(_lifetime_s(bucket, spec, scope))
    ending = "is told to stop" if spec.job.runs_users_script else "saves and stops"
    outside = "".join(f", also in {name}" for name in other_buckets(bucket, scope))
    return (
        f"a key that writes only its run's part of the bucket and reads what the run starts from{outside}. It lasts "
        f"{lifetime} and the supervisor renews it. With no supervisor, the job {ending} before it expires."
    )


def short_lifetime_s(store: Store, spec: RunSpec) -> float | None:
    """Returns how long a worker's key lasts, if it would expire during the run in a night without renewals."""
    if unnarrowed(bucket := bucket_of(store)):
        return None
    lifetime_s = _lifetime_s(bucket, spec, worker_scope(bucket, spec))
    return lifetime_s if lifetime_s < min(_planned_hours(spec) * 3600, _NIGHT_S) else None


def renew(store: Store, spec: RunSpec, public_key: str, fingerprint: str | None = None) -> tuple[Keys, Renewal]:
    bucket = bucket_of(store)
    keys = _mint(bucket, spec, worker_scope(bucket, spec, fingerprint))
    encrypted = temporary_keys.encrypt(keys, public_key)
    return keys, Renewal(public_key=public_key, encrypted=encrypted, renew_at=keys.renew_at, fingerprint=fingerprint)


class WorkerKeys:
    """One attempt's credentials, from its launch until they are on the machine."""

    def __init__(self, store: Store, spec: RunSpec, attempt: str) -> None:
        self._bucket, self._spec, self._attempt = bucket_of(store), spec, attempt
        self._private_key, self._public_key = temporary_keys.new_key_pair()
        self._renewal: Renewal | None = None

    @property
    def stale(self) -> bool:
        """Whether a slow boot has used up so much of their life that `env` should be called again."""
        return self._bucket.now() >= (self._renewal.renew_at if self._renewal else math.inf)

    def env(self) -> dict[str, str]:
        if whole := unnarrowed(self._bucket):
            return address_env(self._bucket) | key_env(whole.key)
        keys, self._renewal = renew(self._bucket, self._spec, self._public_key)
        everything = {temporary_keys.KEYS_VARIABLE: temporary_keys.as_variable(keys, self._private_key)}
        return address_env(self._bucket) | key_env(keys.keys[0]) | everything

    def register(self) -> None:
        """Let any supervisor renew the keys. Call it once the launch is confirmed, since it writes to the run."""
        if self._renewal:
            codec.write(self._bucket, renewal_key(self._spec.name, self._attempt), self._renewal)


def _mint(bucket: S3Store, spec: RunSpec, scope: list[Grant]) -> Keys:
    """The keys outlast the run where the service allows it, with room for a wrong estimate and for preemptions."""
    return mint(bucket, scope, max(_LEAST_LIFETIME_S, 2 * _planned_hours(spec) * 3600))


def _lifetime_s(bucket: S3Store, spec: RunSpec, scope: list[Grant]) -> float:
    return round(_mint(bucket, spec, scope).lifetime_s, -1)


def _planned_hours(spec: RunSpec) -> float:
    return next((candidate.hours() for candidate in spec.candidates if candidate.offer.capabilities.remote), 0.0)


def _try_narrowing(bucket: S3Store) -> None:
    """Some servers mint keys and then ignore their policies, so a key is tried inside its scope and outside it."""
    folder = f"_probes/{secrets.token_hex(8)}/"
    inside, outside = f"{folder}inside/probe", f"{folder}outside"
    keys = mint(bucket, [Grant(f"{folder_path(bucket.url)}{folder}inside/", write=True)], _TRIAL_LIFETIME_S)
    client = Clients(lambda: keys).get(30.0)

    def may(operation: str, key: str) -> bool:
        try:
            bucket.call(key, partial(getattr(client, operation), Bucket=bucket.bucket, Key=bucket.prefix + key))
        except Missing:
            return True
        except StoreDenied:
            return False
        return True

    # A role that was made a moment ago can be assumed before its policy is known to S3.
    retry_timeout_s = SPREAD_S if bucket.service == "s3" and own_key(bucket).token else 0
    with_retries = Retrying(
        retry=retry_if_result(lambda is_allowed: not is_allowed),
        stop=stop_after_delay(retry_timeout_s),
        wait=wait_fixed(2),
        retry_error_callback=lambda _: False,
    )
    try:
        if not (with_retries(may, "put_object", inside) and with_retries(may, "get_object", inside)):
            raise CannotNarrow("The service refuses the keys that are minted for it.")
        # AWS is known to enforce policies, and a public bucket there would let anyone read.
        if bucket.service != "s3" and (may("put_object", outside) or may("get_object", outside)):
            raise CannotNarrow("The service does not hold a minted key to its policy.")
    finally:
        with suppress(StoreError):
            bucket.delete([inside, outside])
