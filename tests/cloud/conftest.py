"""Gives each test a test cloud of its own, and users on it."""

import shutil
from fnmatch import fnmatch

import pytest

from tests.cloud.cloud import HOSTS, Cloud
from tests.cloud.computers import missing_tools
from tests.cloud.user import User


@pytest.fixture
def cloud(request, tmp_path_factory):
    """Yields a new test cloud, and then checks that no host looked up a name that the cloud does not imitate."""
    if problem := missing_tools():
        pytest.skip(problem)
    folder = tmp_path_factory.mktemp("cloud")
    with Cloud(folder, getattr(request, "param", None)) as cloud:
        yield cloud
    shutil.rmtree(folder / "minio")
    # A name without a dot comes from one host looking for another.
    looked_up = {name for name in cloud.names_looked_up if "." in name and not name.endswith(".arpa")}
    assert not {name for name in looked_up if not any(fnmatch(name, host) for host in HOSTS)}


@pytest.fixture
def new_user(cloud, tmp_path, tmp_path_factory):
    """Returns a function that makes a user at a new laptop.

    All users share the accounts, the bucket and the folders.
    """
    return lambda **laptop_options: User(
        cloud.laptop(shared=[tmp_path_factory.getbasetemp()], **laptop_options), tmp_path
    )


@pytest.fixture
def user(new_user):
    return new_user()
