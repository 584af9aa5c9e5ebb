"""Tests how a worker learns of its renewed store keys."""

import time

from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import Renewal, renewal_key
from orchestrator.storage import temporary_keys
from orchestrator.storage.open import open_store
from trainers.worker import store_keys


def keys_valid_for_an_hour(issued_at):
    return temporary_keys.Keys([temporary_keys.Key("id", "secret", "token")], issued_at, issued_at + 3600)


def test_least_privilege_a_worker_that_starts_late_does_not_stop_for_a_key_that_has_been_renewed(tmp_path, monkeypatch):
    store, attempt, now = open_store(str(tmp_path / "store")), AttemptKeys("job", "000001-abcdef"), time.time()
    private_key, public_key = temporary_keys.new_key_pair()
    renewal = Renewal(
        public_key=public_key,
        encrypted=temporary_keys.encrypt(keys_valid_for_an_hour(now), public_key),
        renew_at=now + 1200,
    )
    codec.write(store, renewal_key(attempt.run, attempt.attempt), renewal)
    monkeypatch.setenv(
        temporary_keys.KEYS_VARIABLE, temporary_keys.as_variable(keys_valid_for_an_hour(now - 3300), private_key)
    )
    monkeypatch.setenv(temporary_keys.RENEWED_FILE_VARIABLE, str(tmp_path / "absent"))
    monkeypatch.setattr(store_keys, "start_thread", lambda *_: None)  # The renewal thread may not have run yet.
    assert store_keys.expires_soon(now, 0)

    store_keys.follow_renewals(store, attempt, tmp_path, prepares_data=False)
    assert not store_keys.expires_soon(now, 0)
