"""Tests that every encoding which the manual names gives the same text, and that any other gives a message."""

import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.messages.errors import InputError
from orchestrator.text import decoding

WITH_BOM = ["utf-8-sig", "utf-16", "utf-32"]
WITHOUT_BOM = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
LINE_ENDS = ["\n", "\r\n", "\r"]
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff")).map(lambda text: f"a,{text}\n")
SHARES_FIXTURES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def decode(content, **options):
    return "".join(decoding.read_blocks(io.BufferedReader(io.BytesIO(content)), "file", **options))


@SHARES_FIXTURES
@given(TEXTS, st.sampled_from(WITH_BOM + WITHOUT_BOM), st.sampled_from(LINE_ENDS), st.integers(4, 20))
def test_unicode_is_read_exactly_wherever_a_block_ends(monkeypatch, text, encoding, line_end, block_bytes):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    assert decode(text.replace("\n", line_end).encode(encoding)) == text


@given(TEXTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(LINE_ENDS))
def test_unicode_is_never_taken_for_windows_1252(text, encoding, line_end):
    assert decode(text.replace("\n", line_end).encode(encoding), windows=True) == text


@pytest.mark.parametrize("line_end", LINE_ENDS)
def test_windows_1252_is_recognised_from_a_single_character(line_end):
    for character in bytes(range(128, 256)).decode("cp1252", "ignore"):
        for text in (f"a,{character}", f"a,{character}\n", f"a\n{character}b\n\x1a"):
            assert decode(text.replace("\n", line_end).encode("cp1252"), windows=True) == text


@pytest.mark.parametrize("line_end", LINE_ENDS)
@pytest.mark.parametrize(("bad", "cause"), [(b"\xe9", "is not UTF-8"), (b"\0", "has a zero byte")])
def test_the_line_of_a_bad_byte_is_named_wherever_a_block_ends(monkeypatch, line_end, bad, cause):
    for block_bytes in range(4, 40):
        monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
        with pytest.raises(InputError, match=f"file:6: this line {cause}"):
            decode(f"caf\u00e9{line_end}".encode() * 5 + bad + b"\nmore\n")


@pytest.mark.parametrize("windows", [False, True])
def test_utf_16_that_is_cut_short_is_refused(windows):
    with pytest.raises(InputError, match="this UTF-16 file is damaged or cut short"):
        decode("text".encode("utf-16")[:-1], windows=windows)


@pytest.mark.parametrize("encoding", WITH_BOM + WITHOUT_BOM)
def test_the_start_of_a_file_can_be_read_wherever_it_is_cut(encoding):
    text = "ab" + "\u65e5\U0001f600" * 9
    content = text.encode(encoding)
    for end in range(12, len(content)):
        assert text.startswith(decode(start := decoding.without_partial_character(content[:end])))
        assert end - len(start) < 4
