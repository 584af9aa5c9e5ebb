"""Tests the commands of `orch` as a user types them."""
