"""Tests how a job's output is cleaned, redacted and bounded on its way into the log."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.text.cleaning import Redactor
from tests.fake_secrets import PRIVATE_KEY
from trainers.worker.job_log import JobLog

SECRET = "hunter/2 = s3cret"


def logged(*pieces, env=None):
    """Returns the log that results when the job's output arrives in these pieces."""
    lines = []
    log = JobLog(Redactor(env or {"MINE": SECRET}, ["MINE"]), lambda line: lines.append(line) or True)
    for piece in (*filter(None, pieces), b""):
        log.write(piece)
    return b"".join(lines).decode()


@given(st.lists(st.integers(0, 60), max_size=6))
def test_the_log_is_the_same_however_the_pipe_cuts_it(cuts):
    data = f"né {SECRET}\r\n\x1b[31mred\x1b[0m\x1b]0;title\x07\n\nlast {SECRET}".encode()
    edges = [0, *sorted(cuts), len(data)]
    assert logged(*(data[a:b] for a, b in pairwise(edges))) == "né [redacted]\nred\n\nlast [redacted]\n"


def test_secrets_are_found_when_quoted_and_when_only_their_name_marks_them():
    env = {
        "MINE": SECRET,
        "HF_TOKEN": "hf_abcdefgh",
        "TOKENIZERS_PARALLELISM": "parallel",
        "PEM": "",
        "MAX_TOKEN": "12",
    }
    assert logged(b"?key=hunter%2F2%20%3D%20s3cret hf_abcdefgh parallel 12", env=env) == (
        "?key=[redacted] [redacted] parallel 12\n"
    )


@given(st.integers(65_490, 65_600))
def test_cutting_an_endless_line_reveals_no_part_of_a_secret(length):
    text = logged(b"x" * length + SECRET[:9].encode(), SECRET[9:].encode() + b"y" * 200_000, b"y\nnext\n")
    assert "hun" not in text and "cret" not in text
    assert len(text) < 66_000 and text.endswith("[cut]\nnext\n")


def test_a_progress_bar_leaves_a_few_lines():
    assert logged(*(b"\r%d%%" % percent for percent in range(101)), b"\n").split()[-1] == "100%"
    assert len(logged(*(b"\r%d%%" % percent for percent in range(101))).split()) < 10


def test_a_flood_is_bounded_and_counted():
    text = logged(*[b"x" * 59_999 + b"\n"] * 500)
    assert len(text) < 25_000_000
    assert "lines of output were left out" in text


def test_least_privilege_a_private_key_is_redacted_over_all_its_lines():
    lines = logged(f"{PRIVATE_KEY}done\n".encode()).splitlines()
    assert (lines[:2], lines[-1]) == (["[redacted]"] * 2, "done")
