"""Gives a worker its credentials for the bucket: keys minted for its run, or else the user's dedicated key."""

import math
import secrets
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from orchestrator.credentials.aws_roles import PROPAGATION_S
from orchestrator.credentials.dedicated_key import dedicated_key_error, find_dedicated_key
from orchestrator.credentials.minting import CannotNarrow, mint
from orchestrator.credentials.scope import Grant, folder_path, other_buckets, worker_scope
from orchestrator.messages.units import duration
from orchestrator.runs.records import codec
from orchestrator.runs.records.messages import Renewal, renewal_key
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage import temporary_keys
from orchestrator.storage.access import address_env, as_bucket, current_key, key_env
from orchestrator.storage.base import Missing, Store, StoreDenied, StoreError
from orchestrator.storage.s3 import S3Store
from orchestrator.storage.s3_client import Clients
from orchestrator.storage.temporary_keys import Key, Keys

_MIN_LIFETIME_S = 12 * 3600.0
_NIGHT_S = 8 * 3600.0  # A key that lasts this long outlives a night with the computer asleep.
_TRIAL_LIFETIME_S = 900.0  # STS allows no shorter lifetime.


@dataclass(frozen=True)
class FallbackKey:
    """The dedicated key, which opens the whole store. Every worker gets it if keys cannot be minted for one run."""

    key: Key
    why: str  # This says why keys cannot be minted.


# This caches the results of `fallback_key`, by the store's URL, its endpoint and this computer's access key.
_fallback_keys: dict[tuple[str, str, str], FallbackKey | None] = {}


def fallback_key(bucket: S3Store) -> FallbackKey | None:
    """Returns the key that workers get if keys cannot be minted for one run, and None if they can.

    Raises OrchError if they cannot, and the user has no dedicated key.
    """
    cache_key = bucket.url, bucket.client.meta.endpoint_url, current_key(bucket).access_key
    if cache_key not in _fallback_keys:
        try:
            _try_narrowing(bucket)
            _fallback_keys[cache_key] = None
        except CannotNarrow as error:
            if (key := find_dedicated_key(bucket)) is None:
                raise dedicated_key_error(
                    bucket, f"A machine cannot be given a key for its run alone. {error}"
                ) from error
            _fallback_keys[cache_key] = FallbackKey(key, str(error))
    return _fallback_keys[cache_key]


def bucket_of(store: Store) -> S3Store:
    """Returns the store as a bucket. Raises StoreError for a folder, which other machines cannot reach."""
    if (bucket := as_bucket(store)) is None:
        raise StoreError(f"Another machine cannot reach the folder {store.url}. Use a bucket as the store.")
    return bucket


def describe_key(store: Store, spec: RunSpec, *, may_wait: bool = False) -> str:
    """Returns the plan's description of a worker's key.

    It mints keys once, so that a refusal comes before the launch.
    """
    bucket = bucket_of(store)
    if fallback := fallback_key(bucket):
        return f"your dedicated key for the bucket, which opens every run there. {fallback.why.splitlines()[0]}"
    scope = worker_scope(bucket, spec)
    lifetime = duration(_lifetime_s(bucket, spec, scope, may_wait=may_wait))
    ending = "is told to stop" if spec.job.runs_users_script else "saves and stops"
    outside = "".join(f", also in {name}" for name in other_buckets(bucket, scope))
    return (
        f"a key that writes only its run's part of the bucket and reads what the run starts from{outside}. It lasts "
        f"{lifetime} and the supervisor renews it. With no supervisor, the job {ending} before it expires."
    )


def short_lifetime_s(store: Store, spec: RunSpec) -> float | None:
    """Returns a worker key's lifetime if that is shorter than both the run and a night, and otherwise None.

    Such a key would expire if the supervisor's computer slept through the night.
    """
    if fallback_key(bucket := bucket_of(store)):
        return None
    lifetime_s = _lifetime_s(bucket, spec, worker_scope(bucket, spec))
    return lifetime_s if lifetime_s < min(_planned_hours(spec) * 3600, _NIGHT_S) else None


def renew(
    store: Store, spec: RunSpec, public_key: str, fingerprint: str | None = None, *, may_wait: bool = False
) -> tuple[Keys, Renewal]:
    """Mints new keys for a worker. Returns them, and the record that carries them encrypted for `public_key`."""
    bucket = bucket_of(store)
    keys = _mint_for_run(bucket, spec, worker_scope(bucket, spec, fingerprint), may_wait=may_wait)
    encrypted = temporary_keys.encrypt(keys, public_key)
    return keys, Renewal(public_key=public_key, encrypted=encrypted, renew_at=keys.renew_at, fingerprint=fingerprint)


class WorkerKeys:
    """One attempt's credentials, from its launch until they are on the machine."""

    def __init__(self, store: Store, spec: RunSpec, attempt: str, *, may_wait: bool = False) -> None:
        self._bucket, self._spec, self._attempt, self._may_wait = bucket_of(store), spec, attempt, may_wait
        self._private_key, self._public_key = temporary_keys.new_key_pair()
        self._renewal: Renewal | None = None

    @property
    def stale(self) -> bool:
        """Whether a slow boot has used up so much of the keys' lifetime that `env` should be called again."""
        return self._bucket.now() >= (self._renewal.renew_at if self._renewal else math.inf)

    def env(self) -> dict[str, str]:
        """Returns the variables that give the worker access to the bucket. Each call mints new keys, if it can."""
        if fallback := fallback_key(self._bucket):
            return address_env(self._bucket) | key_env(fallback.key)
        keys, self._renewal = renew(self._bucket, self._spec, self._public_key, may_wait=self._may_wait)
        all_keys_env = {temporary_keys.KEYS_VARIABLE: temporary_keys.as_variable(keys, self._private_key)}
        return address_env(self._bucket) | key_env(keys.keys[0]) | all_keys_env

    def register(self) -> None:
        """Stores the record with which any supervisor can renew the keys.

        Call this only after `MachineJob.confirm`, since it writes to the run.
        """
        if self._renewal:
            codec.write(self._bucket, renewal_key(self._spec.name, self._attempt), self._renewal)


def _mint_for_run(bucket: S3Store, spec: RunSpec, scope: list[Grant], *, may_wait: bool) -> Keys:
    """Mints keys that outlast the run if the service allows, with a margin for a wrong estimate and for preemptions.

    A job that `may_wait` in a cluster's queue gets the longest lifetime, since nobody knows for how long it will.
    """
    return mint(bucket, scope, math.inf if may_wait else max(_MIN_LIFETIME_S, 2 * _planned_hours(spec) * 3600))


def _lifetime_s(bucket: S3Store, spec: RunSpec, scope: list[Grant], *, may_wait: bool = False) -> float:
    return round(_mint_for_run(bucket, spec, scope, may_wait=may_wait).lifetime_s, -1)


def _planned_hours(spec: RunSpec) -> float:
    return next((candidate.hours() for candidate in spec.candidates if candidate.offer.capabilities.remote), 0.0)


def _try_narrowing(bucket: S3Store) -> None:
    """Raises CannotNarrow unless a minted key works inside its scope and fails outside it.

    Some servers mint keys and then ignore their policies.
    """
    folder = f"_probes/{secrets.token_hex(8)}/"
    inside, outside = f"{folder}inside/probe", f"{folder}outside"
    keys = mint(bucket, [Grant(f"{folder_path(bucket.url)}{folder}inside/", write=True)], _TRIAL_LIFETIME_S)
    client = Clients(lambda: keys).get(30.0)

    def is_permitted(operation: str, key: str) -> bool:
        request = partial(getattr(client, operation), Bucket=bucket.bucket, Key=bucket.prefix + key)
        try:
            bucket.retry_false_denials(partial(bucket.call, key, request))
        except Missing:
            return True
        except StoreDenied:
            return False
        return True

    # A role that was made a moment ago can be assumed before its policy is known to S3.
    retry_timeout_s = PROPAGATION_S if bucket.service == "s3" and current_key(bucket).token else 0
    with_retries = Retrying(
        retry=retry_if_result(lambda is_allowed: not is_allowed),
        stop=stop_after_delay(retry_timeout_s),
        wait=wait_fixed(2),
        retry_error_callback=lambda _: False,
    )
    try:
        if not (with_retries(is_permitted, "put_object", inside) and with_retries(is_permitted, "get_object", inside)):
            raise CannotNarrow("The service refuses the keys that are minted for it.")
        # AWS is known to enforce policies, and a public bucket there would let anyone read.
        if bucket.service != "s3" and (is_permitted("put_object", outside) or is_permitted("get_object", outside)):
            raise CannotNarrow("The service does not hold a minted key to its policy.")
    finally:
        with suppress(StoreError):
            bucket.delete([inside, outside])
