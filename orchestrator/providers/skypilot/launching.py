"""See one launch, or one more job on a machine, through to a started job; or to why it failed.

The job begins over SSH as soon as the machine answers. Most of SkyPilot's launch is still to come then: it starts
Ray and its job queue, of which orch needs only autodown. That goes on in the background.
"""

import contextlib
import functools
import io
import math
import re
import threading
import time
from collections import Counter
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.providers.base import Launched, LaunchError, MachineJob, ProviderError, as_launch_errors
from orchestrator.providers.bootstrap.nodes import Node
from orchestrator.providers.secrets import named_by
from orchestrator.providers.shipping import planned_execution
from orchestrator.providers.skypilot import bundle, failures, identities, inspection, listing, outbox, remote, sdk, task
from orchestrator.providers.skypilot.secrets import Secrets, for_supervisor, registry_login
from orchestrator.runs.clock import Clock
from orchestrator.runs.records.machines import Machine
from orchestrator.storage.open import open_store
from orchestrator.system.threads import in_background, in_parallel
from orchestrator.text.cleaning import Redactor, plain

if TYPE_CHECKING:
    from orchestrator.credentials.worker_keys import WorkerKeys

T = TypeVar("T")
_NO_SECRETS = {"ORCH_STORE_REGION", "ORCH_STORE_ENDPOINT", "ORCH_STORE_PROFILE"}
_LIMIT_S = 3600  # Large machines boot for a quarter of an hour, and images download for as long.
_LOOK_EVERY_S = 5.0
_POLL_S = 0.1
_BEGIN_TRIES = 5  # Once SkyPilot is done with the machine.
_FIRST_START_S = 300
_TAKEN_AWAY = "The provider took the machine away while it was starting."
_MACHINE_IS_UP = re.compile(r"Instances? (is|are) up")


class _Log(io.StringIO):
    """SkyPilot's account of a request. It announces the create just before asking for it."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self.create_at: float | None = None

    def write(self, text: str) -> int:
        if self.create_at is None and "Launching on" in text:
            self.create_at = self._clock.now()
        return super().write(plain(text))


class Launching:
    def __init__(self, machine: Machine, job: MachineJob):
        self._machine, self._job = machine, job
        self._log = _Log(job.clock)
        self._aborted = threading.Event()
        self._over = threading.Event()
        self._listed = False  # The provider has shown the machine.
        self._ran = False
        self._nodes: list[Node] = []  # The last listing that had any, and when the first one was seen.
        self._seen_at = math.inf
        self._started_at = self._looked_at = time.monotonic()
        self._request: Future[Any] | None = None
        self._submitted: Future[str] | None = None
        self._secrets: dict[str, str] = {}
        self._keys: WorkerKeys | None = None
        self._begun: set[int] = set()  # The nodes that have the bundle, and the failures to send it to the others.
        self._misses: Counter[int] = Counter()

    def make_machine(self) -> Launched:
        cluster = self._run(create=True)
        return Launched(self._billed_from(), listing.handle_of(cluster), self._usd_per_hour())

    def _billed_from(self) -> float:
        """SkyPilot sets up networks and roles after it announces the create. The provider may know better."""
        announced_at = self._log.create_at or self._machine.requested_at
        created_at = min((node.created_at or 0.0 for node in self._nodes), default=0.0)
        return max(announced_at, min(created_at, self._seen_at))

    def _usd_per_hour(self) -> float | None:
        return inspection.price_of(self._machine.offer, self._nodes)

    def reuse_machine(self) -> None:
        self._listed = True
        self._run(create=False)

    def abort(self) -> None:
        """Returns once SkyPilot will create nothing more."""
        self._aborted.set()
        if not self._over.wait(120):
            raise ProviderError(f"The launch of {self._machine.name} has not stopped yet.")

    def _run(self, *, create: bool) -> Any:
        try:
            identity = self._prepare_provider() if create else {}
            archive = self._pack()
            self._confirm()  # The waits above are long enough for a laptop to have slept.
            if create:
                self._submit(archive, identity)
            cluster = self._wait_for_ssh()
            self._listed = True
            if self._keys is None or self._keys.stale:  # A boot can take most of a short-lived key's life.
                archive = self._pack()
                self._confirm()
            self._wait_for_set_up(cluster, archive)
            if self._request and not self._job.attempt:  # This computer may now be switched off. Arm autodown first.
                self._wait(self._request)
            if not self._usd_per_hour():
                self._look()
            self._inspect()
            return cluster
        except LaunchError as failed:
            error = self._give_up(failed, self._secrets | registry_login(self._job.spec.recipe))
            outbox.clear(self._machine.name)
            raise error from failed
        finally:
            self._over.set()

    def _prepare_provider(self) -> dict[str, Any]:
        """Returns what the machine's config must say of its identity."""
        provider = self._machine.offer.provider
        ready = in_background(task.prepare_server, provider)
        self._wait(in_background(listing.list_nodes, self._machine))  # Or it could not be confirmed gone.
        self._wait(ready)
        return identities.prepare(provider, supervisor=not self._job.attempt)

    def _pack(self) -> bytes:
        from orchestrator.credentials.worker_keys import WorkerKeys  # boto3 is slow to import.

        job = self._job
        with as_launch_errors():
            store = open_store(job.store_url)
            if job.attempt:
                self._keys = self._keys or WorkerKeys(store, job.spec, job.attempt)
            secrets = Secrets(self._keys.env() | named_by(job.spec)) if self._keys else for_supervisor(job.spec, store)
            self._secrets = secrets.env
            return bundle.archive(self._machine, job, secrets, planned_execution(job, store))

    def _confirm(self) -> None:
        self._job.confirm()
        with as_launch_errors():
            if self._keys:
                self._keys.register()

    def _submit(self, archive: bytes, identity: dict[str, Any]) -> None:
        name = self._machine.name
        try:
            workdir = outbox.fill(name, archive)
        except OSError as error:
            raise LaunchError("setup", str(error)) from error
        self._submitted = in_background(task.submit_launch, self._machine, self._job, workdir, identity)
        follow = functools.partial(sdk.load().stream_and_get, self._wait(self._submitted))
        self._request = in_background(lambda: follow(output_stream=self._log))
        self._request.add_done_callback(lambda _: outbox.clear(name))

    def _wait_for_ssh(self) -> Any:
        while True:
            is_over = self._request is None or self._request.done()
            is_up = is_over or _MACHINE_IS_UP.search(self._log.getvalue())
            self._keep_watch()
            if is_up and (cluster := self._wait(in_background(remote.reach, self._machine.name))):
                return cluster
            if is_over:
                raise LaunchError("bad_host", f"This computer has no way to log in to {self._machine.name}.")
            time.sleep(_POLL_S)

    def _wait_for_set_up(self, cluster: Any, archive: bytes) -> None:
        waiting = list(range(self._machine.offer.nodes))
        look = functools.partial(self._set_up, cluster, archive)
        while waiting:
            self._keep_watch()
            statuses = self._wait(in_background(in_parallel, look, waiting))
            for status in statuses:
                inspection.check_reported(self._machine.offer, status)
                if status.state == "failed":
                    raise failures.sort_setup_failure(status.log_tail)
            waiting = [node for node, status in zip(waiting, statuses, strict=True) if status.state != "started"]

    def _set_up(self, cluster: Any, archive: bytes, node: int) -> remote.SetUp:
        name = bundle.job_name(self._job)
        try:
            if node not in self._begun:
                remote.begin(cluster, node, name, archive)
                self._begun.add(node)
            if len(self._begun) == self._machine.offer.nodes:
                outbox.withdraw(self._machine.name)
            status = remote.set_up(cluster, node, name)
        except ProviderError:
            self._misses[node] += node not in self._begun and (self._request is None or self._request.done())
            if self._misses[node] >= _BEGIN_TRIES:
                raise
            status = remote.SetUp("pending")
        time.sleep(0.3 if status.state == "pending" else 0)
        return status

    def _wait(self, future: Future[T]) -> T:
        while not wait([future], _POLL_S).done:
            self._keep_watch()
        if error := future.exception():
            raise self._sorted(error)
        return future.result()

    def _keep_watch(self) -> None:
        """SkyPilot would wait ten minutes, or for ever, on a machine that is taken away while it starts."""
        if self._aborted.is_set():
            raise LaunchError("aborted", "The launch was stopped.", unconfirmed=True)
        if time.monotonic() - self._started_at > _LIMIT_S:
            raise LaunchError("bad_host", "The machine was not ready after an hour.", unconfirmed=True)
        lost = time.monotonic() - self._looked_at > _LOOK_EVERY_S and self._is_lost()
        # SkyPilot removes what a refused launch has made, and then has more to say than the listing.
        if self._request and wait([self._request], int(lost)).done and (error := self._request.exception()):
            raise self._sorted(error)
        if lost:
            raise LaunchError("capacity", _TAKEN_AWAY)
        self._inspect()

    def _sorted(self, error: BaseException) -> LaunchError:
        log = self._log.getvalue()
        said = [
            plain(words) for words in failures.providers_words(error, log, listing.provision_log(self._machine.name))
        ]
        if not (_MACHINE_IS_UP.search(log) or self._machine.billed_from):
            return failures.sort_launch_failure(self._machine.offer, said)
        self._listed = True
        return LaunchError("capacity", _TAKEN_AWAY) if self._is_lost() else failures.sort_boot_failure(said)

    def _inspect(self) -> None:
        if self._machine.billed_from is None:  # One that is used again has passed.
            inspection.check_listed(self._machine.offer, self._nodes)

    def _look(self) -> list[Node] | None:
        try:
            nodes = listing.list_nodes(self._machine, priced=True)
        except ProviderError:
            return None
        finally:
            self._looked_at = time.monotonic()
        if nodes:
            self._nodes, self._seen_at = nodes, min(self._seen_at, self._job.clock.now())
            self._job.on_created(self._billed_from(), self._usd_per_hour())
        return nodes

    def _is_lost(self) -> bool:
        if not self._listed and self._log.create_at is None:
            return False
        if (nodes := self._look()) is None:
            return False
        was_whole = bool(_MACHINE_IS_UP.search(self._log.getvalue()))
        lost = self._listed and len(nodes) < (self._machine.offer.nodes if was_whole else 1)
        self._listed |= bool(nodes)
        # Some providers list a new machine as stopped until it first starts.
        waited_s = self._job.clock.now() - (self._log.create_at or 0)
        self._ran |= any(node.up for node in nodes) or waited_s > _FIRST_START_S
        return lost or (self._ran and not all(node.up for node in nodes))

    def _give_up(self, failure: LaunchError, secrets: dict[str, str]) -> LaunchError:
        stopped = self._stop_request()
        if not self._listed:
            self._is_lost()  # Even a refusal may have come after the create.
        asked = self._log.create_at is not None and not self._listed
        return LaunchError(
            failure.kind,
            Redactor(secrets, secrets.keys() - _NO_SECRETS)(str(failure)),
            scope=failure.scope,
            billed_from=self._billed_from() if self._listed and self._log.create_at else None,
            usd_per_hour=self._usd_per_hour(),
            unconfirmed=not stopped or (failure.unconfirmed and asked),
            never_asked=self._submitted is None,
        )

    def _stop_request(self) -> bool:
        """Whether SkyPilot is known to have stopped. Its log is then complete."""
        if self._submitted is None or (self._request and self._request.done() and self._request.exception() is None):
            return True
        if not wait([self._submitted], 60).done:
            return False
        with contextlib.suppress(ProviderError):
            cancel_requests(self._machine.name)
            return self._request is None or bool(wait([self._request], 20).done)
        return False


def cancel_requests(name: str) -> None:
    """Stop what this computer's SkyPilot server is doing for a machine, whichever process asked for it."""
    sky = sdk.load()

    def cancel() -> None:
        if requests := [request.request_id for request in sky.api_status(cluster_name=name)]:
            sky.get(sky.api_cancel(requests, silent=True))

    sdk.within(90, f"stop the launch of {name}", cancel)
