"""Tests how the speed of the link and the price of egress decide whether a checkpoint is compressed."""

import math
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.checkpoints.saves import FIRST, SECOND
from tests.policy.cases import candidate
from tests.trainers.checkpoint.states import RUN, MemoryStore, bits, save_steps, state_of
from trainers.checkpoint import compression, spans, writer
from trainers.checkpoint.compression import CompressionPolicy, Rates, compression_pays, egress_s_per_gb
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.reader import Reader

# These are the seconds that one gigabyte takes to upload over a link, and to encode on so many cores.
GBIT_1, GBIT_25 = 8.0, 0.32
ONE_CORE, SEVEN_CORES = 2.8, 0.4


@pytest.mark.parametrize(
    ("link", "encoding", "usd_per_gb", "usd_per_hour", "expected"),
    [
        (GBIT_1, ONE_CORE, 0.0, 30.0, True),
        (GBIT_25, ONE_CORE, 0.0, 30.0, False),
        (GBIT_25 * 2, SEVEN_CORES, 0.0, 30.0, True),
        (GBIT_25, ONE_CORE, 0.09, 2.0, True),
        (GBIT_25, ONE_CORE, 0.02, 90.0, False),
        (GBIT_25, ONE_CORE, 0.001, 0.0, True),
        (GBIT_25, ONE_CORE, 0.0, 0.0, False),
    ],
)
def test_compression_is_used_if_the_upload_hides_its_time_or_egress_pays_for_it(
    link, encoding, usd_per_gb, usd_per_hour, expected
):
    machine = candidate(price=usd_per_hour, upload_usd_per_gb=usd_per_gb)
    assert compression_pays(Rates(link, encoding, saved_share=1 / 6), egress_s_per_gb(machine)) is expected


def test_expensive_egress_does_not_pay_for_state_that_will_not_shrink():
    assert not compression_pays(Rates(GBIT_25, ONE_CORE, saved_share=0.0), egress_s_per_gb=1000.0)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (compression, writer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    return clock


def simulate_uploads(policy, clock, s_per_gb, files, concurrent=1):
    """Makes the policy time uploads of 10 MB, of which `concurrent` at a time share a link of this speed."""
    for _ in range(files // concurrent):
        with ExitStack() as uploads:
            for _ in range(concurrent):
                uploads.enter_context(policy.timing_upload(10**7))
            clock.now += s_per_gb * concurrent / 100
        clock.now += 60  # An idle link is not a slow one.


@pytest.mark.parametrize("concurrent", [1, 8])
def test_the_policy_follows_the_link_however_many_uploads_share_it(clock, concurrent):
    policy = CompressionPolicy(egress_s_per_gb=0.0, encoders=1)
    policy.record_encoding(10**9, 8 * 10**8, ONE_CORE)
    simulate_uploads(policy, clock, 2.0, 8, concurrent)
    assert policy.should_compress(), "too little has been sent to tell"
    simulate_uploads(policy, clock, 2.0, 8, concurrent)
    assert not policy.should_compress()
    simulate_uploads(policy, clock, GBIT_1, 16, concurrent)
    assert policy.should_compress()


@pytest.mark.parametrize(
    ("put_s", "egress", "expected"), [(0.0, 0.0, {"top", "raw"}), (9.0, 0.0, {"top"}), (0.0, math.inf, {"top"})]
)
def test_a_save_stops_compressing_on_a_fast_free_link_and_restores_the_same(
    monkeypatch, clock, put_s, egress, expected
):
    class TimedStore(MemoryStore):
        def put(self, key, data):
            clock.now += put_s
            super().put(key, data)

    def slow_encode(*arguments, encode=writer._encode):
        clock.now += 1
        return encode(*arguments)

    monkeypatch.setattr(spans, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(spans, "FILE_BYTES", 8192)
    monkeypatch.setattr(compression, "_MEASURED_BYTES", 20_000)
    monkeypatch.setattr(writer, "THREADS", 1)
    monkeypatch.setattr(writer, "_encode", slow_encode)
    store, size = TimedStore(), 2048 * 10
    (manifest,) = save_steps(store, FIRST, 1, size=size, egress_s_per_gb=egress)
    assert {stored.block.encoding for stored in Reader(store, manifest)._blocks["model/weights"]} == expected
    target = state_of(2, size)
    Checkpointer(store, RUN, SECOND, keep=9).restore(target)
    assert bits(target) == bits(state_of(1, size))


def test_a_slow_first_file_does_not_turn_compression_off_on_a_slow_link(monkeypatch, clock):
    class TimedStore(MemoryStore):
        def put(self, key, data):
            clock.now += 2
            super().put(key, data)

    def encode_slowly_at_first(encoder, *arguments, encode=writer._encode):
        clock.now += 1 if hasattr(encoder, "is_warm") else 30
        encoder.is_warm = True
        return encode(encoder, *arguments)

    monkeypatch.setattr(spans, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(spans, "FILE_BYTES", 8192)
    monkeypatch.setattr(compression, "_MEASURED_BYTES", 20_000)
    monkeypatch.setattr(writer, "THREADS", 1)
    monkeypatch.setattr(writer, "_encode", encode_slowly_at_first)
    store = TimedStore()
    (manifest,) = save_steps(store, FIRST, 1, size=2048 * 10, egress_s_per_gb=0.0)
    assert {stored.block.encoding for stored in Reader(store, manifest)._blocks["model/weights"]} == {"top"}
