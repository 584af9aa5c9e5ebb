"""Sort a failure on this computer, while a machine's job and keys are being prepared."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.errors import OrchError
from orchestrator.providers.base import LaunchError, ProviderError
from orchestrator.runs.store.base import StoreUnavailable


@contextmanager
def as_launch_errors() -> Iterator[None]:
    """An outage may pass, and anything else would fail for every machine."""
    try:
        yield
    except (OrchError, OSError) as error:
        may_pass = isinstance(error, ProviderError | StoreUnavailable)
        raise LaunchError("unknown" if may_pass else "setup", str(error), never_asked=True) from error
