"""Tests that a folder, a bucket and the hub keep the same contract, for models and for data sets."""

import io
import random

import pytest

from orchestrator.files.locations import open_location
from orchestrator.files.ranged import open_ranged
from orchestrator.storage.open import open_store

LARGE = random.Random(0).randbytes(2_000_000)
FILES = {"config.json": b"{}", "large.bin": LARGE}


@pytest.fixture(params=["model", "dataset"])
def kind(request):
    return request.param


@pytest.fixture(params=["folder", "bucket", "hub"])
def location(request, kind, tmp_path):
    if request.param == "hub":
        request.getfixturevalue("hub_server").push("owner/name" if kind == "model" else "datasets/owner/name", FILES)
        return open_location("owner/name", None, kind)
    address = request.getfixturevalue("s3_url") if request.param == "bucket" else str(tmp_path / "files")
    for name, content in FILES.items():
        open_store(address).put(name, content)
    return open_location(address, None, kind)


def test_files_are_listed_and_read_in_part_or_whole(location):
    assert (sorted(location.file_names()), location.single_file()) == (list(FILES), None)
    assert (location.has_file("config.json"), location.has_file("other.json")) == (True, False)
    file = location.file("large.bin")
    file.check_access()
    assert (file.size(), file.read_range(5, 10)) == (len(LARGE), LARGE[5:15])
    assert file.read_range(len(LARGE) - 3, 10) == LARGE[-3:]
    for few_rows in (True, False):
        with file.open(few_rows) as opened:
            assert (opened.read() if isinstance(opened, io.BufferedReader) else opened.read_bytes()) == LARGE
    assert file.fetch().read_bytes() == LARGE


def test_a_long_read_takes_few_requests_and_a_short_one_few_bytes():
    counts = []

    def read_range(start, count):
        counts.append(count)
        return bytes(count)

    stream = open_ranged(10**9, read_range)
    stream.seek(10**6)
    stream.read(100)
    assert sum(counts) < 100_000
    while stream.tell() < 50_000_000:
        stream.read(8192)
    assert len(counts) < 20


def test_a_file_that_is_shorter_than_its_listing_is_an_error():
    stream = open_ranged(len(LARGE) + 1, lambda start, count: LARGE[start : start + count])
    with pytest.raises(OSError, match="shorter than its listing"):
        stream.read()
