"""Provides machines that are Jobs in the user's namespace. pod.sh is what their pods do.

SkyPilot's own Kubernetes back end is not used. It creates a role with every right in the namespace, which an ordinary
user may not do and a job does not need, and nothing replaces its pods while the user's computer is off.
"""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.providers import base, job_bundle
from orchestrator.providers.base import MachineJob, ProviderError
from orchestrator.providers.clusters.kubernetes import manifests, offers
from orchestrator.providers.clusters.kubernetes.kubectl import Kubectl, Resource
from orchestrator.providers.clusters.kubernetes.manifests import MACHINE_LABEL
from orchestrator.providers.clusters.provider import ALLOCATED, ClusterProvider, ClusterRefusal, queue_of
from orchestrator.recipe.cluster_settings import Kubernetes
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.machines import Machine, Presence, Sighting
from orchestrator.runs.records.offers import KUBERNETES, Offer
from orchestrator.system.gpus import find_gpu
from orchestrator.text.cleaning import strip_control_codes

_KINDS = "jobs,pods,secrets"
# An evicted pod gets this long to save, and more for a large checkpoint. A drain waits only until it has saved.
_LEAST_GRACE_S, _GRACE_S_PER_GB, _MOST_GRACE_S = 120.0, 10.0, 900.0
_EXIT_WAIT_S, _EXIT_POLL_S = 120.0, 1.0
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "ImagePullBackOff", "CreateContainerConfigError")


class KubernetesProvider(ClusterProvider):
    name = KUBERNETES
    secrets_kept_in = "a Secret of your namespace that is deleted with the job"

    def __init__(self, compute: Compute | None = None) -> None:
        super().__init__()
        self._settings = _settings_of(compute or Compute())

    def for_recipe(self, compute: Compute, *, is_named: bool) -> "KubernetesProvider | None":
        if not (is_named or (compute.kubernetes and not compute.providers)):
            return None
        settings = _settings_of(compute)
        if settings.folder and not _is_on_a_volume(Path(settings.folder), settings):
            raise InputError(f"compute.kubernetes.folder {settings.folder} is in none of compute.kubernetes.volumes.")
        if settings.gpu and not find_gpu(parse_gpu(settings.gpu).gpu):
            raise InputError(f"compute.kubernetes.gpu: {settings.gpu:.40} is not a GPU that orch knows.")
        return KubernetesProvider(compute)

    @property
    def usd_per_gpu_hour(self) -> float:
        return self._settings.usd_per_gpu_hour

    def needs(self, recipe: Recipe | None) -> list[base.RequiredSoftware]:
        return [base.RequiredSoftware("Using Kubernetes", "", (), programs=["kubectl"])]

    def terms(self, name: str) -> base.Terms:
        return base.Terms(spot=False)

    def check_folder_store(self, folder: Path) -> None:
        if not _is_on_a_volume(folder, self._settings):
            raise OrchError(
                f"Pods cannot see the folder {folder}. If it is on a shared disk, mount that at the same path with "
                "compute.kubernetes.volumes, like {/shared: CLAIM}. Otherwise use a bucket as the store."
            )

    def survey(self) -> base.PriceList:
        return offers.survey(self._settings)

    def submit(self, machine: Machine, job: MachineJob, env: dict[str, str]) -> None:
        """Creates the Job first, so that no Secret is ever without an owner that takes it along."""
        offer, kubectl, settings = machine.offer, _kubectl(machine.offer), _settings_of(job.spec.recipe.compute)
        archive = job_bundle.pack_guest_bundle(job, {"machine": machine.name, "nodes": str(offer.nodes)})
        secrets = manifests.secret_contents(machine.name, job_bundle.as_exports(env), archive)
        checkpoint_gb = max(candidate.checkpoint_gb for candidate in job.spec.candidates)
        grace_s = min(_LEAST_GRACE_S + _GRACE_S_PER_GB * checkpoint_gb / offer.nodes, _MOST_GRACE_S)
        created = kubectl.create(
            manifests.job(
                machine.name, offer, settings, secrets=list(secrets), grace_s=grace_s, disk_gb=machine.disk_gb
            )
        )
        for name, files in secrets.items():
            kubectl.create(manifests.secret(name, files, created))
        if not settings.queue:  # Kueue starts a Job itself.
            kubectl.patch(f"job/{machine.name}", {"spec": {"suspend": False}})

    def send_keys(self, machine: Machine, encrypted: str) -> None:
        with suppress(ClusterRefusal):  # The job has just ended.
            changes = manifests.secret_data({"renewed-keys": encrypted.encode()})
            _kubectl(machine.offer).patch(f"secret/{machine.name}", changes)

    def look(self, machine: Machine) -> Sighting:
        kubectl = _kubectl(machine.offer)
        found = kubectl.items("jobs,pods", _selector(machine))
        pods = [item for item in found if item["kind"] == "Pod"]
        if not (job := next((item for item in found if item["kind"] == "Job"), None)):
            return Sighting(Presence.GONE)
        conditions = {entry["type"] for entry in job["status"].get("conditions", ()) if entry["status"] == "True"}
        if conditions & {"Complete", "Failed"}:
            return Sighting(Presence.IDLE, _why_ended(pods))
        if job["spec"].get("suspend"):
            queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
            return Sighting(Presence.QUEUED, f"the queue {queue} has not admitted it." if queue else "it is suspended.")
        live = [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]
        if any(map(_has_lost_its_node, live)):
            return Sighting(Presence.STOPPED)
        if pending := [pod for pod in live if pod["status"]["phase"] == "Pending"]:
            return _why_pending(pending)
        if len(live) + job["status"].get("succeeded", 0) >= machine.offer.nodes:
            return ALLOCATED
        return _why_no_pod(kubectl, machine)

    def remove(self, machine: Machine) -> bool:
        """Deletes the Job, its pods and its Secrets. A job that is released has saved, so its pods get no more time."""
        kubectl, existed, give_up_at = _kubectl(machine.offer), False, time.monotonic() + _EXIT_WAIT_S
        while kubectl.run("get", _KINDS, _selector(machine), "--output=name").strip():
            if time.monotonic() > give_up_at:
                raise ProviderError("Kubernetes still lists its pods.")
            existed = True
            kubectl.run("delete", _KINDS, _selector(machine), "--wait=false", "--grace-period=1", "--ignore-not-found")
            time.sleep(_EXIT_POLL_S)
        return existed

    def machine_names(self, offer: Offer) -> Iterable[str]:
        template = "{range .items[*]}{.metadata.labels." + MACHINE_LABEL + '}{" "}{end}'
        return set(
            _kubectl(offer).run("get", _KINDS, f"--selector={MACHINE_LABEL}", f"--output=jsonpath={template}").split()
        )

    def scope_of(self, offer: Offer) -> tuple[object, ...]:
        return offer.region, offer.zone

    def login(self, machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
        if not (pod := _running_pod(machine, node)):
            return None
        options = ["--stdin", f"--tty={str(terminal).lower()}", f"--container={manifests.CONTAINER}"]
        return _kubectl(machine.offer).command("exec", *options, pod, "--", "bash", "-c")

    def tunnel(self, machine: Machine, port: int) -> list[str] | None:
        pod = _running_pod(machine, 0)
        return _kubectl(machine.offer).command("port-forward", "--address=127.0.0.1", pod, str(port)) if pod else None


def _settings_of(compute: Compute) -> Kubernetes:
    settings = compute.kubernetes or Kubernetes()
    return settings.model_copy(update={"image": settings.image or compute.image})


def _is_on_a_volume(folder: Path, settings: Kubernetes) -> bool:
    return any(folder.is_relative_to(path) for path in settings.volumes)


def _kubectl(offer: Offer) -> Kubectl:
    return Kubectl(queue_of(offer).address, offer.zone or "")


def _selector(machine: Machine) -> str:
    return f"--selector={MACHINE_LABEL}={machine.name}"


def _running_pod(machine: Machine, node: int) -> str | None:
    with suppress(ProviderError):
        for pod in _kubectl(machine.offer).items("pods", _selector(machine), "--field-selector=status.phase=Running"):
            if pod["metadata"]["annotations"].get("batch.kubernetes.io/job-completion-index") == str(node):
                return f"pod/{pod['metadata']['name']}"
    return None


def _container_states(pods: Sequence[Resource], state: str) -> list[Resource]:
    statuses = (status for pod in pods for status in pod["status"].get("containerStatuses", ()))
    return [status["state"][state] for status in statuses if state in status["state"]]


def _has_lost_its_node(pod: Resource) -> bool:
    """Returns whether the pod's node has fallen silent. Kubernetes replaces it only once the node is removed."""
    is_unready = any(
        (entry["type"], entry["status"]) == ("Ready", "False") for entry in pod["status"].get("conditions", ())
    )
    were_ready = [status["ready"] for status in pod["status"].get("containerStatuses", ())]
    return is_unready and bool(were_ready) and all(were_ready) and not pod["spec"].get("readinessGates")


def _why_ended(pods: Sequence[Resource]) -> str:
    failures = [state for state in _container_states(pods, "terminated") if state["exitCode"]]
    if not (last := max(failures, key=lambda state: state.get("finishedAt") or "", default=None)):
        return ""
    return strip_control_codes(f"Its pod ended early ({last.get('reason')}). {last.get('message', '')[-1500:]}").strip()


def _why_pending(pods: Sequence[Resource]) -> Sighting:
    for state in _container_states(pods, "waiting"):
        if state.get("reason") in _HOPELESS:
            return Sighting(Presence.IDLE, f"Its pod cannot start: {state.get('message') or state['reason']}")
    for condition in (condition for pod in pods for condition in pod["status"].get("conditions", ())):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            # The scheduler's message goes on to say why it could free no node either.
            message = re.split(" no new claims| preemption:", condition.get("message") or "no node has room.")[0]
            return Sighting(Presence.QUEUED, message)
    return Sighting(Presence.QUEUED, "its pod is starting, which includes fetching its image.")


def _why_no_pod(kubectl: Kubectl, machine: Machine) -> Sighting:
    """Returns why the Job lacks a pod. That a pod was refused shows only in the Job's events."""
    events: list[Resource] = []
    with suppress(ClusterRefusal):
        events = kubectl.items("events", f"--field-selector=involvedObject.name={machine.name},reason=FailedCreate")
    if not events:
        return Sighting(Presence.QUEUED, "Kubernetes has yet to make its pod.")
    _, is_forbidden, reason = str(events[-1]["message"]).rpartition("forbidden: ")
    if is_forbidden and offers.QUOTA_IN_USE not in reason:
        return Sighting(Presence.IDLE, f"Its pod is refused: {reason}")
    return Sighting(Presence.QUEUED, reason)
