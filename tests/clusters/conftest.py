"""Gives each test a cluster of its own, on a test cloud of its own."""

import pytest

from tests.cloud.conftest import cloud, new_user  # noqa: F401
from tests.clusters.programs import require_programs


@pytest.fixture
def lab(request):
    """Returns the test cloud, or skips the test if the clusters' programs are missing."""
    require_programs()
    return request.getfixturevalue("cloud")
