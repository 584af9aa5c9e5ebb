"""`orch serve`: plans a run whose job is an inference server, and keeps a tunnel to it from this computer."""

import secrets
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from orchestrator.launch.inference import InferenceRequest, context_tokens, plan_inference, source_of
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.lineage.results import find_result
from orchestrator.messages.errors import OrchError, require_extra
from orchestrator.providers.registry import Providers
from orchestrator.runs.jobs.inference import ServeJob
from orchestrator.runs.status import read_status
from orchestrator.storage.base import Store
from orchestrator.system.ports import KEY_VARIABLE, is_serving
from orchestrator.system.threads import start_thread

_PLANNED_HOURS = 2.0  # The default budget is derived from this duration.
_POLL_S = 1.0


def new_key() -> str:
    return f"orch-{secrets.token_hex(24)}"


def plan_server(
    store: Store,
    run: str,
    step: int | None,
    port: int,
    key: str,
    idle_minutes: float,
    options: LaunchOptions,
    sets: Sequence[str] = (),
) -> LaunchPlan:
    """Plans the run that serves a model.

    The API key reaches the server as any secret under `env` does, so it appears in no record, command line or log.
    """
    result = find_result(store, run, step)
    tokens = context_tokens(store, result)
    arguments = {"port": port, "idle-minutes": idle_minutes, "max-tokens": tokens}
    job = ServeJob(model=source_of(result))
    request = InferenceRequest(job, _PLANNED_HOURS, arguments, context_tokens=tokens, env={KEY_VARIABLE: key})
    launch_plan = plan_inference(store, result, request, options, sets)
    if launch_plan.spec.local:
        require_extra("serve", "openai", "Serving on this computer")
    return launch_plan


@contextmanager
def tunnel_to_server(store: Store, run: str, port: int, key: str, on_ready: Callable[[], None]) -> Iterator[None]:
    """Keeps a tunnel open to whichever machine the run has, and calls `on_ready` when the server first answers."""
    stopped = threading.Event()

    def keep_tunnel() -> None:
        tunnel, is_ready = None, False
        while not stopped.wait(_POLL_S):
            if tunnel is None or tunnel.poll() is not None:
                with suppress(OrchError):
                    tunnel = _open_tunnel(store, run, port)
            if not is_ready and (is_ready := is_serving(port, key)):
                on_ready()
        if tunnel:
            tunnel.kill()
            tunnel.wait()

    thread = start_thread(keep_tunnel)
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _open_tunnel(store: Store, run: str, port: int) -> "subprocess.Popen[bytes] | None":
    state = read_status(store, run).state
    if not (state.active and state.active.heartbeat):
        return None
    machine = state.machine(state.active.machine)
    command = Providers().of(machine.offer).tunnel(machine, port)
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) if command else None
