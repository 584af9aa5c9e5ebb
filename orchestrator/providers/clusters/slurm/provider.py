"""Provides machines that are jobs at a Slurm cluster. job.sh is what they do there.

SkyPilot's own Slurm back end is not used. It edits the user's ~/.ssh, forbids requeueing, and without Pyxis leaves an
abandoned allocation standing until its time limit.
"""

import math
import os
import re
import shlex
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from orchestrator.messages.errors import OrchError
from orchestrator.providers import base, job_bundle
from orchestrator.providers.base import MachineJob, ProviderError
from orchestrator.providers.clusters.provider import ALLOCATED, ClusterProvider, ClusterRefusal, queue_of
from orchestrator.providers.clusters.slurm import login_node, offers
from orchestrator.providers.clusters.slurm.login_node import find_root, print_bytes, run_script
from orchestrator.providers.clusters.slurm.partitions import SEPARATOR
from orchestrator.providers.hosts.guest import OLDEST_DRIVER
from orchestrator.recipe.cluster_settings import Slurm
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.runs.records.machines import Machine, Presence, Sighting
from orchestrator.runs.records.offers import SLURM, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system.cache import nearest_existing
from orchestrator.system.gpus import CUDA_13_DRIVER, find_gpu
from orchestrator.text.cleaning import strip_control_codes

# A job asks for this many times its planned hours, and for at least these hours, since a shorter request starts sooner.
# A user's script asks for far more: its hours are a guess, and it may be unable to save.
_TIME_REQUEST, _SCRIPT_TIME_REQUEST = (1.5, 1.0), (4.0, 24.0)
_MACHINE_NAME = re.compile(r"orch-[a-z0-9]+-[a-z0-9]{6}")
_BLACKWELL = ("B200", "RTX5090", "RTXPRO6000")
_EXIT_WAIT_S, _EXIT_POLL_S = 120.0, 2.0
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "CONFIGURING")
# A job that waits for one of these reasons will never start.
_HOPELESS = re.compile(r"PerJob|PartitionTimeLimit|^Invalid|NotAllowed|BadConstraints")
_MEANINGS = {
    "Resources": "other jobs have the GPUs",
    "Priority": "other jobs are ahead of it",
    "BeginTime": "Slurm pauses before it runs a job again",
    "None": "the scheduler has not looked at it yet",
}


class SlurmProvider(ClusterProvider):
    name = SLURM
    secrets_kept_in = "a file on its shared disk that only you can read, until the job ends"

    def __init__(self, settings: Slurm | None = None) -> None:
        super().__init__()
        self._settings = settings or Slurm()

    def for_recipe(self, compute: Compute, *, is_named: bool) -> "SlurmProvider | None":
        return SlurmProvider(compute.slurm) if is_named or (compute.slurm and not compute.providers) else None

    @property
    def usd_per_gpu_hour(self) -> float:
        return self._settings.usd_per_gpu_hour

    def needs(self, recipe: Recipe | None) -> list[base.RequiredSoftware]:
        return [base.RequiredSoftware("Using Slurm", "", (), programs=["ssh"])] if self._settings.host else []

    def terms(self, name: str) -> base.Terms:
        return base.Terms(spot=False, images=False, tunnels=False)

    def check_folder_store(self, folder: Path) -> None:
        if not (address := self._settings.host or login_node.default_address()):
            return
        with tempfile.NamedTemporaryFile(dir=(nearest := nearest_existing(folder)), prefix=".orch-") as mark:
            listing = run_script(address, f"ls -A {shlex.quote(str(nearest))} 2>/dev/null || true")
        if os.path.basename(mark.name) not in listing:
            raise OrchError(
                f"{address} does not see this computer's folder {folder}. Run orch on the login node, mount the "
                "shared disk here at the same path, or use a bucket as the store."
            )

    def survey(self) -> base.PriceList:
        return offers.survey(self._settings)

    def submit(self, machine: Machine, job: MachineJob, env: dict[str, str]) -> None:
        """Sends the job's files, and starts the script that stages and submits it. That outlives this connection."""
        offer, settings = machine.offer, job.spec.recipe.compute.slurm or Slurm()
        hours = next((planned.hours() for planned in job.spec.candidates if planned.offer.key == offer.key), math.inf)
        margin, least_hours = _SCRIPT_TIME_REQUEST if job.spec.job.runs_users_script else _TIME_REQUEST
        wanted_s = max(least_hours, margin * hours) * 3600
        options = offers.sbatch_options(offer, settings, wanted_s)
        # The log lies outside the job's folder, which on NFS cannot be removed while a file in it is open.
        options += [f"--job-name={machine.name}", f"--output=../../logs/{machine.name}"]
        script_settings = {
            "machine": machine.name,
            "gpu": _gpu_for_installer(offer, settings, job.spec),
            "grace_s": f"{queue_of(offer).grace_s:g}",
            "sbatch_options": options,
        }
        archive = job_bundle.pack_guest_bundle(job, script_settings)
        script = f"""
{offers.trial_submission(options)}
umask_before=$(umask) && umask 077
mkdir -p "$root/logs" "$bundle" && cd "$bundle"
touch staging "$log"
{print_bytes(archive)} | tar --extract --gzip --no-same-owner --no-same-permissions --no-overwrite-dir --touch
{print_bytes(job_bundle.as_exports(env))} >secrets.sh
umask "$umask_before"
setsid bash code/orchestrator/providers/clusters/slurm/job.sh stage "$root" "$bundle" &>>"$log" &"""
        _run_for(machine, script)

    def send_keys(self, machine: Machine, encrypted: str) -> None:
        write = f'{print_bytes(encrypted.encode())} >"$bundle/new-keys" && mv "$bundle"/{{new,renewed}}-keys'
        _run_for(machine, f'if [ -e "$bundle/secrets.sh" ]; then {write}; fi')

    def look(self, machine: Machine) -> Sighting:
        # The staging script submits the job before it removes its file, so one of the two is always seen.
        script = f"""
find "$bundle/staging" -mmin -2 2>/dev/null || true; echo {SEPARATOR}
{_list_jobs(machine)}; echo {SEPARATOR}
ls -d "$bundle" 2>/dev/null || true; echo {SEPARATOR}
if [ -e "$bundle/failed" ] || [ -e "$bundle/staging" ]; then
    echo "Its set-up ended early."; tail -c 1500 "$log" || true
fi"""
        staging, listing, folder, log_tail = (part.strip() for part in _run_for(machine, script).split(SEPARATOR, 3))
        jobs = [line.split("|", 2) for line in listing.splitlines()]
        for job_id, state, reason in (job for job in jobs if job[1] not in _ENDED):
            if state not in _WAITING:
                return ALLOCATED
            if _HOPELESS.search(reason):
                return Sighting(Presence.IDLE, f"Slurm will never start job {job_id}: {reason}.")
            meaning = f", which means that {_MEANINGS[reason]}" if reason in _MEANINGS else ""
            return Sighting(Presence.QUEUED, f"Slurm's reason for job {job_id} is {reason}{meaning}.")
        if staging:
            return Sighting(Presence.QUEUED, "the login node is fetching its packages and its model.")
        if log_tail:
            return Sighting(Presence.IDLE, strip_control_codes(log_tail))
        last_id, last_state, _ = max(jobs, key=lambda job: int(job[0]), default=["", "", ""])
        if last_state == "CANCELLED":
            return Sighting(Presence.CANCELLED, f"Someone cancelled Slurm's job {last_id}.")
        # Slurm forgets a job some minutes after its end. A job that has ended in any other way has removed its folder.
        if folder and not jobs:
            return Sighting(Presence.CANCELLED, "Someone cancelled its job, or Slurm ended it for good.")
        if last_state in ("FAILED", "BOOT_FAIL"):
            advice = "Check that the nodes share compute.slurm.folder with the login node."
            return Sighting(Presence.IDLE, f"Slurm's job {last_id} failed, and left no log. {advice}")
        return Sighting(Presence.GONE)

    def remove(self, machine: Machine) -> bool:
        """Ends the staging, so that nothing more is submitted, then the job, and then removes its files."""
        user = shlex.quote(queue_of(machine.offer).user)
        end_job = f"""
[ "$(id -un)" = {user} ] || {{ echo Only {user} can end the job there. >&2; exit 1; }}
if [ -e "$bundle" ]; then echo found; fi
rm -f "$bundle/secrets.sh"
if [ -e "$bundle/staging" ]; then
    for _ in $(seq 10); do if [ -e "$bundle/staging" ]; then sleep 1; fi; done
    rm -f "$bundle/staging"; sleep 1
fi
listed=$({_list_jobs(machine, ended=False)})
if [ -n "$listed" ]; then
    echo found running
    scancel --quiet --user={user} --name={machine.name}
else
    rm -rf "$log" "$bundle" "$root/t/{machine.name[-6:]}"
fi"""
        existed, give_up_at = False, time.monotonic() + _EXIT_WAIT_S
        while "running" in (answer := _run_for(machine, end_job)):
            if time.monotonic() > give_up_at:
                raise ProviderError("Slurm still lists its job.")
            existed = True
            time.sleep(_EXIT_POLL_S)
        return existed or "found" in answer

    def machine_names(self, offer: Offer) -> Iterable[str]:
        script = 'squeue --noheader --all --user="$(id -un)" --format=%j; ls "$root/machines" 2>/dev/null || true'
        return set(filter(_MACHINE_NAME.fullmatch, _run_at(offer, script).split("\n")))

    def login(self, machine: Machine, node: int, *, terminal: bool) -> list[str] | None:
        """Starts a further step in the job's allocation, so that no login to a compute node is needed."""
        script = (
            f"job=$({_list_jobs(machine, ended=False)} | grep -F RUNNING | cut -d '|' -f 1); "
            'test -n "$job" || { echo The job is waiting in the queue. >&2; exit 1; }; '
            f'exec srun --jobid="$job" --overlap --nodes=1 --ntasks=1 --relative={node} --mpi=none --quiet '
            f'{"--pty " * terminal}"$@"'
        )
        return login_node.shell_prefix(queue_of(machine.offer).address, script, terminal=terminal)


def _checked_name(machine: Machine) -> str:
    """Returns the machine's name, which goes into scripts and may come from a store that others write to."""
    if not _MACHINE_NAME.fullmatch(machine.name):
        raise ClusterRefusal(f"{machine.name!r:.80} is not the name of one of orch's machines.")
    return machine.name


def _run_at(offer: Offer, script: str) -> str:
    """Runs a script on the offer's login node, with $root set."""
    queue, check = queue_of(offer), ""
    if not queue.address:  # The run was launched on a login node, and this computer may be another cluster's.
        name = shlex.quote(offer.region)
        check = f"""cluster=$(scontrol show config | sed -n 's/^ClusterName *= //p')
[ "$cluster" = {name} ] ||
{{ echo This computer is not a login node of the cluster {name}. >&2; exit 1; }}"""
    return run_script(queue.address, f"{check}\n{find_root(queue.folder)}\n{script}")


def _run_for(machine: Machine, script: str) -> str:
    """Runs a script on the machine's login node, with $root, $bundle and $log set."""
    return _run_at(
        machine.offer, f"bundle=$root/machines/{_checked_name(machine)} log=$root/logs/{machine.name}\n{script}"
    )


def _list_jobs(machine: Machine, *, ended: bool = True) -> str:
    """Returns a command that prints the id, state and reason of the machine's jobs. It skips other users' jobs."""
    options = [f"--user={queue_of(machine.offer).user}", f"--name={_checked_name(machine)}", "--format=%A|%T|%r"]
    return shlex.join(["squeue", "--noheader", "--all", *options, *["--states=all"] * ended])


def _gpu_for_installer(offer: Offer, settings: Slurm, spec: RunSpec) -> str:
    """Describes the nodes' GPU as install.sh takes it, since the login node that installs has none to ask.

    The capability only has to lie on the right side of the limits of torch's builds.
    """
    gpu = find_gpu(offer.gpu)
    if gpu and gpu.amd:
        return "amd"
    model = gpu.model if gpu else ""
    is_blackwell = model in _BLACKWELL
    needs_cuda_13 = is_blackwell or spec.job.needs_cuda_13
    driver = settings.driver or (CUDA_13_DRIVER if needs_cuda_13 else OLDEST_DRIVER)
    return f"{'10.0' if is_blackwell else '7.0' if model == 'V100' else '8.0'}, {driver}"
