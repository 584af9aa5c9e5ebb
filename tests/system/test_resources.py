"""Tests how memory and core limits are read from a container's cgroup files, as the kernel writes them."""

import os

import pytest

from orchestrator.system import resources

GIB = 2**30


def cgroup(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 1600, "memory.stat": "anon 400\nfile 999999\nshmem 1000\nanon_thp 1\nshmem_thp 1"},
        {
            "memory/memory.limit_in_bytes": 1600,
            "memory/memory.stat": "rss 1\nshmem 1\ntotal_cache 999999\ntotal_rss 400\ntotal_shmem 1000",
        },
    ],
)
def test_pinned_memory_is_not_free_and_cache_is(tmp_path, files):
    assert resources.available_bytes(cgroup(tmp_path, files)) == 200


def test_without_a_limit_the_machines_memory_counts(tmp_path):
    assert resources.available_bytes(cgroup(tmp_path, {"memory.max": "max", "memory.stat": "anon 400"})) > 10**6


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "1360000 100000"}, 14),
        ({"cpu.max": "max 100000"}, 128),
        ({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 128),
        ({}, 128),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    assert resources.cores(cgroup(tmp_path, files)) == cores
