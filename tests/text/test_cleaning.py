"""Tests how secrets and control codes are removed from text."""

from orchestrator.text.cleaning import Redactor, strip_control_codes


def test_a_secret_that_contains_another_is_redacted_whole():
    env = {"SHORT": "abcdefgh", "LONG": "abcdefgh-and-more", "REGION": "us-east-1"}
    assert Redactor(env, ["SHORT", "LONG"])("abcdefgh-and-more in us-east-1") == "[redacted] in us-east-1"


def test_colours_titles_and_bells_are_removed_and_line_ends_are_kept():
    assert strip_control_codes("\x1b[31mred\x1b[0m\x1b]0;title\x07\x07\tend\n") == "red\tend\n"
