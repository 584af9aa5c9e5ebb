"""Choosing compression by the link and the price of egress."""

import math
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.checkpoints.saves import FIRST, SECOND
from tests.policy.cases import candidate
from tests.trainers.checkpoint.states import RUN, MemoryStore, bits, saved, state_of
from trainers.checkpoint import compression, spans, writer
from trainers.checkpoint.compression import CompressionPolicy, Rates, compression_pays, egress_s_per_gb
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.reader import Reader

GBIT_1, GBIT_25 = 8.0, 0.32  # Seconds a gigabyte.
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
def test_it_compresses_if_the_link_hides_it_or_egress_pays_for_it(link, encoding, usd_per_gb, usd_per_hour, expected):
    machine = candidate(price=usd_per_hour, upload_usd_per_gb=usd_per_gb)
    assert compression_pays(Rates(link, encoding, saved_share=1 / 6), egress_s_per_gb(machine)) is expected


def test_dear_egress_does_not_pay_for_state_that_will_not_shrink():
    assert not compression_pays(Rates(GBIT_25, ONE_CORE, saved_share=0.0), egress_s_per_gb=1000.0)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (compression, writer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    return clock


def send(gauge, clock, s_per_gb, files, at_once=1):
    for _ in range(files // at_once):
        with ExitStack() as uploads:
            for _ in range(at_once):
                uploads.enter_context(gauge.timing_upload(10**7))
            clock.now += s_per_gb * at_once / 100
        clock.now += 60  # An idle link is not a slow one.


@pytest.mark.parametrize("at_once", [1, 8])
def test_the_gauge_follows_the_link_however_many_uploads_share_it(clock, at_once):
    gauge = CompressionPolicy(egress_s_per_gb=0.0, encoders=1)
    gauge.record_encoding(10**9, 8 * 10**8, ONE_CORE)
    send(gauge, clock, 2.0, 8, at_once)
    assert gauge.should_compress(), "too little has been sent to tell"
    send(gauge, clock, 2.0, 8, at_once)
    assert not gauge.should_compress()
    send(gauge, clock, GBIT_1, 16, at_once)
    assert gauge.should_compress()


@pytest.mark.parametrize(
    ("put_s", "egress", "expected"), [(0.0, 0.0, {"top", "raw"}), (9.0, 0.0, {"top"}), (0.0, math.inf, {"top"})]
)
def test_a_save_stops_compressing_on_a_fast_free_link_and_restores_the_same(
    monkeypatch, clock, put_s, egress, expected
):
    class Link(MemoryStore):
        def put(self, key, data):
            clock.now += put_s
            super().put(key, data)

    def slowly(*arguments, encode=writer._encode):
        clock.now += 1
        return encode(*arguments)

    monkeypatch.setattr(spans, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(spans, "FILE_BYTES", 8192)
    monkeypatch.setattr(compression, "_MEASURED_BYTES", 20_000)
    monkeypatch.setattr(writer, "THREADS", 1)
    monkeypatch.setattr(writer, "_encode", slowly)
    store, size = Link(), 2048 * 10
    (manifest,) = saved(store, FIRST, 1, size=size, egress_s_per_gb=egress)
    assert {each.block.encoding for each in Reader(store, manifest)._blocks["model/weights"]} == expected
    target = state_of(2, size)
    Checkpointer(store, RUN, SECOND, keep=9).restore(target)
    assert bits(target) == bits(state_of(1, size))


def test_a_slow_first_file_does_not_turn_compression_off_on_a_slow_link(monkeypatch, clock):
    class Link(MemoryStore):
        def put(self, key, data):
            clock.now += 2
            super().put(key, data)

    def warming_up(encoder, *arguments, encode=writer._encode):
        clock.now += 1 if hasattr(encoder, "is_warm") else 30
        encoder.is_warm = True
        return encode(encoder, *arguments)

    monkeypatch.setattr(spans, "BLOCK_BYTES", 8192)
    monkeypatch.setattr(spans, "FILE_BYTES", 8192)
    monkeypatch.setattr(compression, "_MEASURED_BYTES", 20_000)
    monkeypatch.setattr(writer, "THREADS", 1)
    monkeypatch.setattr(writer, "_encode", warming_up)
    store = Link()
    (manifest,) = saved(store, FIRST, 1, size=2048 * 10, egress_s_per_gb=0.0)
    assert {each.block.encoding for each in Reader(store, manifest)._blocks["model/weights"]} == {"top"}
