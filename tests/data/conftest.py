"""Provides the fixtures that the tests of data share."""

import pytest

from tests.data.fake_hub import serving
from tests.data.workspace import DataWorkspace


@pytest.fixture
def workspace(tmp_path, tiny_model):
    """Returns a workspace with the tiny model."""
    return DataWorkspace(tmp_path, tiny_model)


@pytest.fixture
def hub_server(monkeypatch, tmp_path):
    """Yields a fake Hugging Face hub, which the hub's client is pointed at."""
    with serving(monkeypatch, tmp_path / "hub-home") as hub:
        yield hub
