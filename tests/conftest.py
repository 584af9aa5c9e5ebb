"""Settings and fixtures for all tests. The environment is closed first, before any library reads it."""

import gc
import os
import signal
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

from orchestrator.system.cache import cache_dir
from tests import s3
from tests.forkserver.launcher import SERVERS_VARIABLE, fork_servers

# llama.cpp takes minutes to build, so tests share the user's build, although they have a cache of their own.
LLAMA_CPP = os.environ.get("ORCH_LLAMA_CPP") or str(cache_dir("llama.cpp"))
for name in [name for name in os.environ if name.startswith(("AWS_", "ORCH_", "WANDB_")) and name != "AWS_CA_BUNDLE"]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_CONFIG_FILE=os.devnull,
    SKYPILOT_DISABLE_USAGE_COLLECTION="1",
    DO_NOT_TRACK="1",
    ORCH_OFFLINE="1",
    ORCH_LLAMA_CPP=LLAMA_CPP,
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
)
# A shell starts background jobs with Ctrl-C ignored, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
s3.share_service_models()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["ORCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fresh_processes(monkeypatch):
    """Has each process that the test starts import its modules itself, as a child of whatever started it."""
    monkeypatch.delenv(SERVERS_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.serving(s3.best_kind(), tmp_path_factory.mktemp("s3")) as env:
        yield env


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    return s3.new_store(s3_server, monkeypatch)


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    from orchestrator.storage.open import open_store

    return open_store(request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "store"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a two-layer Llama of random weights and a byte-level tokenizer."""
    from tests.tiny import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def tiny_recipe(tiny_model, tmp_path):
    """A LoRA recipe on the tiny model: 12 steps, a checkpoint every 4, its store in `tmp_path / "store"`."""
    from tests.tiny import write_tiny_recipe

    return write_tiny_recipe(tmp_path, tiny_model)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Fail any test that skips, unless it needs a GPU.")
    parser.addoption("--no-fork-server", action="store_true", help="Have every process import its modules afresh.")


def pytest_configure(config):
    """The workers of xdist inherit the fork servers of the process that starts them."""
    if sys.platform == "linux" and not (config.getoption("--no-fork-server") or SERVERS_VARIABLE in os.environ):
        stack = ExitStack()
        stack.enter_context(fork_servers())
        config.add_cleanup(stack.close)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the files that have no slow test last, where they keep the cores busy while the last slow ones wait."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_collection_finish():
    """Exempts the imported libraries' millions of objects from garbage collection, which some of them often force."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _forbid_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector)


def _forbid_skip(report, node):
    if report.skipped and node.config.getoption("--fail-on-skip") and not node.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Skipped, which --fail-on-skip forbids: {report.longrepr}"
    return report
