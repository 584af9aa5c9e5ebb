"""Follows the launch of a machine, or of another job on a machine, until the job has started or the launch has failed.

The job is started over SSH as soon as the machine answers. At that point SkyPilot has yet to start Ray and its job
queue, of which orch needs only autodown (the deletion of an idle machine). That part goes on in the background.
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

from orchestrator.providers.base import LaunchError, LaunchResult, MachineJob, ProviderError, as_launch_errors
from orchestrator.providers.bootstrap.nodes import Node
from orchestrator.providers.job_bundle import planned_execution
from orchestrator.providers.secrets import worker_env
from orchestrator.providers.skypilot import bundle, failures, identities, inspection, listing, outbox, remote, sdk, task
from orchestrator.providers.skypilot.secrets import Secrets, for_supervisor, registry_login
from orchestrator.runs.clock import Clock
from orchestrator.runs.records.machines import Machine
from orchestrator.storage.open import open_store
from orchestrator.system.threads import in_background, in_parallel
from orchestrator.text.cleaning import Redactor, strip_control_codes

if TYPE_CHECKING:
    from orchestrator.credentials.worker_keys import WorkerKeys

T = TypeVar("T")
_NON_SECRET_VARIABLES = {"ORCH_STORE_REGION", "ORCH_STORE_ENDPOINT", "ORCH_STORE_PROFILE"}
_LAUNCH_TIMEOUT_S = 3600  # Large machines boot for a quarter of an hour, and images download for as long.
_LIST_EVERY_S = 5.0
_POLL_S = 0.1
_SEND_BUNDLE_TRIES = 5  # Only the tries after SkyPilot has finished with the machine count.
_FIRST_START_S = 300  # A new machine may be listed as stopped for this long.
_TAKEN_AWAY = "The provider took the machine away while it was starting."
_MACHINE_IS_UP = re.compile(r"Instances? (is|are) up")


class _RequestLog(io.StringIO):
    """Collects SkyPilot's log of a request, and notes when it announces that it is about to create the machine."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self.create_announced_at: float | None = None

    def write(self, text: str) -> int:
        if self.create_announced_at is None and "Launching on" in text:
            self.create_announced_at = self._clock.now()
        return super().write(strip_control_codes(text))


class MachineLaunch:
    """One launch. It runs in the caller's thread, and another thread may call `abort`."""

    def __init__(self, machine: Machine, job: MachineJob):
        self._machine, self._job = machine, job
        self._log = _RequestLog(job.clock)
        self._aborted = threading.Event()
        self._finished = threading.Event()
        self._was_listed = False  # The machine is known to have existed.
        self._should_be_up = False  # The machine has started or is overdue, so a stopped node means that it is lost.
        self._nodes: list[Node] = []  # These are from the last listing that had any nodes.
        self._first_listed_at = math.inf
        self._started_at = self._last_listing_at = time.monotonic()
        self._request: Future[Any] | None = None  # This ends when SkyPilot's launch does.
        self._submission: Future[str] | None = None  # This ends when SkyPilot's server has accepted the request.
        self._secrets: dict[str, str] = {}
        self._keys: WorkerKeys | None = None
        self._nodes_with_bundle: set[int] = set()
        self._send_failures: Counter[int] = Counter()

    def make_machine(self) -> LaunchResult:
        """Creates the machine and starts the job on it. Raises LaunchError."""
        cluster = self._run(create=True)
        return LaunchResult(self._billed_from(), listing.handle_of(cluster), self._usd_per_hour())

    def _billed_from(self) -> float:
        """Returns when billing began. The provider's own creation time is used if it has one.

        SkyPilot's announcement comes too early, since SkyPilot sets up networks and roles after it.
        """
        announced_at = self._log.create_announced_at or self._machine.requested_at
        created_at = min((node.created_at or 0.0 for node in self._nodes), default=0.0)
        return max(announced_at, min(created_at, self._first_listed_at))

    def _usd_per_hour(self) -> float | None:
        return inspection.price_of(self._machine.offer, self._nodes)

    def reuse_machine(self) -> None:
        """Starts the job on a machine that already exists. Raises LaunchError."""
        self._was_listed = True
        self._run(create=False)

    def abort(self) -> None:
        """Stops the launch, and returns once SkyPilot will create nothing more.

        Raises ProviderError after two minutes.
        """
        self._aborted.set()
        if not self._finished.wait(120):
            raise ProviderError(f"The launch of {self._machine.name} has not stopped yet.")

    def _run(self, *, create: bool) -> Any:
        """Carries out the launch, and returns SkyPilot's record of the cluster."""
        try:
            identity = self._prepare_provider() if create else {}
            archive = self._pack_bundle()
            self._confirm()  # The waits above are long enough for a laptop to have slept.
            if create:
                self._submit(archive, identity)
            cluster = self._wait_for_ssh()
            self._was_listed = True
            if self._keys is None or self._keys.stale:  # A boot can take most of a short-lived key's lifetime.
                archive = self._pack_bundle()
                self._confirm()
            self._wait_for_setup(cluster, archive)
            # Once a detached supervisor runs, the user may switch this computer off, so autodown must be armed first.
            if self._request and not self._job.attempt:
                self._wait(self._request)
            if not self._usd_per_hour():
                self._refresh_nodes()
            self._check_against_offer()
            return cluster
        except LaunchError as failure:
            error = self._give_up(failure, self._secrets | registry_login(self._job.spec.recipe))
            outbox.clear(self._machine.name)
            raise error from failure
        finally:
            self._finished.set()

    def _prepare_provider(self) -> dict[str, Any]:
        """Readies SkyPilot's server and the machine's identity, and returns the `node_config` for that identity."""
        provider = self._machine.offer.provider
        ready = in_background(task.prepare_server, provider)
        # Listing must work before anything is rented, or a deletion could never be confirmed.
        self._wait(in_background(listing.list_nodes, self._machine))
        self._wait(ready)
        return identities.prepare(provider, supervisor=not self._job.attempt)

    def _pack_bundle(self) -> bytes:
        from orchestrator.credentials.worker_keys import WorkerKeys  # boto3 is slow to import.

        job = self._job
        with as_launch_errors():
            store = open_store(job.store_url)
            if job.attempt:
                self._keys = self._keys or WorkerKeys(store, job.spec, job.attempt)
            secrets = (
                Secrets(self._keys.env() | worker_env(job.spec)) if self._keys else for_supervisor(job.spec, store)
            )
            self._secrets = secrets.env
            return bundle.build_archive(self._machine, job, secrets, planned_execution(job, store))

    def _confirm(self) -> None:
        """Checks that the launch is still wanted, and then registers the worker's keys for renewal."""
        self._job.confirm()
        with as_launch_errors():
            if self._keys:
                self._keys.register()

    def _submit(self, archive: bytes, identity: dict[str, Any]) -> None:
        """Submits the launch to SkyPilot's server, and follows its log in the background."""
        name = self._machine.name
        try:
            workdir = outbox.fill(name, archive)
        except OSError as error:
            raise LaunchError("setup", str(error)) from error
        self._submission = in_background(task.submit_launch, self._machine, self._job, workdir, identity)
        follow = functools.partial(sdk.load().stream_and_get, self._wait(self._submission))
        self._request = in_background(lambda: follow(output_stream=self._log))
        self._request.add_done_callback(lambda _: outbox.clear(name))

    def _wait_for_ssh(self) -> Any:
        """Returns SkyPilot's record of the cluster, once that has the addresses to log in with."""
        while True:
            request_ended = self._request is None or self._request.done()
            is_up = request_ended or _MACHINE_IS_UP.search(self._log.getvalue())
            self._raise_if_failed()
            if is_up and (cluster := self._wait(in_background(remote.reachable_cluster, self._machine.name))):
                return cluster
            if request_ended:
                raise LaunchError("bad_host", f"This computer has no way to log in to {self._machine.name}.")
            time.sleep(_POLL_S)

    def _wait_for_setup(self, cluster: Any, archive: bytes) -> None:
        waiting = list(range(self._machine.offer.nodes))
        advance = functools.partial(self._advance_setup, cluster, archive)
        while waiting:
            self._raise_if_failed()
            statuses = self._wait(in_background(in_parallel, advance, waiting))
            for status in statuses:
                inspection.check_reported(self._machine.offer, status)
                if status.state == "failed":
                    raise failures.classify_setup_failure(status.log_tail)
            waiting = [node for node, status in zip(waiting, statuses, strict=True) if status.state != "started"]

    def _advance_setup(self, cluster: Any, archive: bytes, node: int) -> remote.SetupStatus:
        """Sends the bundle to a node that does not have it yet, and returns the status of the node's set-up."""
        name = bundle.job_name(self._job)
        try:
            if node not in self._nodes_with_bundle:
                remote.start_job(cluster, node, name, archive)
                self._nodes_with_bundle.add(node)
            if len(self._nodes_with_bundle) == self._machine.offer.nodes:
                outbox.blank_archive(self._machine.name)
            status = remote.read_setup_status(cluster, node, name)
        except ProviderError:
            self._send_failures[node] += node not in self._nodes_with_bundle and (
                self._request is None or self._request.done()
            )
            if self._send_failures[node] >= _SEND_BUNDLE_TRIES:
                raise
            status = remote.SetupStatus("pending")
        time.sleep(0.3 if status.state == "pending" else 0)
        return status

    def _wait(self, future: Future[T]) -> T:
        """Returns the future's result, while checking that the launch has not failed. Raises LaunchError."""
        while not wait([future], _POLL_S).done:
            self._raise_if_failed()
        if error := future.exception():
            raise self._classify(error)
        return future.result()

    def _raise_if_failed(self) -> None:
        """Raises LaunchError if the launch was aborted, timed out or failed, or if the machine is lost or wrong.

        Without this, SkyPilot would wait ten minutes, or for ever, on a machine that is taken away while it starts.
        """
        if self._aborted.is_set():
            raise LaunchError("aborted", "The launch was stopped.", unconfirmed=True)
        if time.monotonic() - self._started_at > _LAUNCH_TIMEOUT_S:
            raise LaunchError("bad_host", "The machine was not ready after an hour.", unconfirmed=True)
        lost = time.monotonic() - self._last_listing_at > _LIST_EVERY_S and self._is_lost()
        # A machine also vanishes when SkyPilot cleans up a refused launch. SkyPilot's error then says more, so it gets
        # a second to arrive.
        if self._request and wait([self._request], int(lost)).done and (error := self._request.exception()):
            raise self._classify(error)
        if lost:
            raise LaunchError("capacity", _TAKEN_AWAY)
        self._check_against_offer()

    def _classify(self, error: BaseException) -> LaunchError:
        """Turns an error of the launch into a LaunchError, with the help of SkyPilot's logs."""
        log = self._log.getvalue()
        messages = [
            strip_control_codes(message)
            for message in failures.error_messages(error, log, listing.provision_log(self._machine.name))
        ]
        if not (_MACHINE_IS_UP.search(log) or self._machine.billed_from):
            return failures.classify_launch_failure(self._machine.offer, messages)
        self._was_listed = True
        return LaunchError("capacity", _TAKEN_AWAY) if self._is_lost() else failures.classify_boot_failure(messages)

    def _check_against_offer(self) -> None:
        if self._machine.billed_from is None:  # A machine that is being reused has passed this check already.
            inspection.check_listed(self._machine.offer, self._nodes)

    def _refresh_nodes(self) -> list[Node] | None:
        """Lists the machine's nodes, and reports any to the supervisor. Returns None if the listing fails."""
        try:
            nodes = listing.list_nodes(self._machine, priced=True)
        except ProviderError:
            return None
        finally:
            self._last_listing_at = time.monotonic()
        if nodes:
            self._nodes, self._first_listed_at = nodes, min(self._first_listed_at, self._job.clock.now())
            self._job.on_created(self._billed_from(), self._usd_per_hour())
        return nodes

    def _is_lost(self) -> bool:
        """Lists the nodes again, and returns whether any has vanished or stopped since the machine was seen."""
        if not self._was_listed and self._log.create_announced_at is None:
            return False
        if (nodes := self._refresh_nodes()) is None:
            return False
        all_nodes_were_up = bool(_MACHINE_IS_UP.search(self._log.getvalue()))
        lost = self._was_listed and len(nodes) < (self._machine.offer.nodes if all_nodes_were_up else 1)
        self._was_listed |= bool(nodes)
        # Some providers list a new machine as stopped until it first starts.
        waited_s = self._job.clock.now() - (self._log.create_announced_at or 0)
        self._should_be_up |= any(node.up for node in nodes) or waited_s > _FIRST_START_S
        return lost or (self._should_be_up and not all(node.up for node in nodes))

    def _give_up(self, failure: LaunchError, secrets: dict[str, str]) -> LaunchError:
        """Stops SkyPilot's request, and returns the error with its billing details added and secrets redacted."""
        stopped = self._stop_request()
        if not self._was_listed:
            self._is_lost()  # This refreshes the listing, since even a refused launch may have created the machine.
        may_be_pending = self._log.create_announced_at is not None and not self._was_listed
        return LaunchError(
            failure.kind,
            Redactor(secrets, secrets.keys() - _NON_SECRET_VARIABLES)(str(failure)),
            scope=failure.scope,
            billed_from=self._billed_from() if self._was_listed and self._log.create_announced_at else None,
            usd_per_hour=self._usd_per_hour(),
            unconfirmed=not stopped or (failure.unconfirmed and may_be_pending),
            never_asked=self._submission is None,
        )

    def _stop_request(self) -> bool:
        """Cancels SkyPilot's request, and returns whether it is known to have stopped. Its log is then complete."""
        if self._submission is None or (self._request and self._request.done() and self._request.exception() is None):
            return True
        if not wait([self._submission], 60).done:
            return False
        with contextlib.suppress(ProviderError):
            cancel_requests(self._machine.name)
            return self._request is None or bool(wait([self._request], 20).done)
        return False


def cancel_requests(name: str) -> None:
    """Stops what this computer's SkyPilot server is doing for a machine, whichever process asked for it."""
    sky = sdk.load()

    def cancel() -> None:
        if requests := [request.request_id for request in sky.api_status(cluster_name=name)]:
            sky.get(sky.api_cancel(requests, silent=True))

    sdk.with_timeout(90, f"stop the launch of {name}", cancel)
