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
from orchestrator.messages.units import list_some
from orchestrator.providers import base, job_bundle
from orchestrator.providers.base import MachineJob, ProviderError
from orchestrator.providers.clusters.provider import ClusterProvider, ClusterRefusal, queue_of
from orchestrator.providers.clusters.slurm import login_node
from orchestrator.providers.clusters.slurm.login_node import print_bytes, run_script
from orchestrator.providers.clusters.slurm.partitions import SURVEY_SCRIPT, Cluster, GpuKind, Partition, parse_survey
from orchestrator.providers.hosts.guest import FOLDER, OLDEST_DRIVER
from orchestrator.recipe.cluster_settings import Slurm
from orchestrator.recipe.schema import Compute, Recipe
from orchestrator.recipe.values import parse_gpu
from orchestrator.runs.records.machines import Machine, Presence, Sighting
from orchestrator.runs.records.offers import SLURM, Offer, Queue
from orchestrator.runs.records.spec import RunSpec
from orchestrator.system.cache import nearest_existing
from orchestrator.system.gpus import CUDA_13_DRIVER, find_gpu
from orchestrator.text.cleaning import strip_control_codes

# A job asks for this many times its planned hours, and at least an hour. A shorter request starts sooner.
_TIME_MARGIN, _LEAST_TIME_S = 1.5, 3600.0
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
        settings = self._settings
        address = settings.host or login_node.default_address()
        check_folder = f"""
command -v sbatch >/dev/null || {{ echo "It has no sbatch, so it is not a login node." >&2; exit 1; }}
{_find_root(settings.folder)}
[ -w "${{root%/*}}" ] || {{ echo "${{root%/*}} is not a folder that you can write in." >&2; exit 1; }}"""
        cluster = parse_survey(
            run_script(address, check_folder + SURVEY_SCRIPT), settings.gpu and parse_gpu(settings.gpu).gpu
        )
        pools, problems = self._pools(cluster)
        offers: list[Offer] = []
        for partition, kind in pools:
            if not settings.partition and any(offer.gpu == kind.model for offer in offers):
                continue
            found = list(self._offers_in(address, cluster, partition, kind))
            try:
                run_script(address, _test_submission(_sbatch_options(found[0], settings, _LEAST_TIME_S)))
                offers += found
            except ClusterRefusal as error:
                problems.append(f"The partition {partition.name} refuses the job: {error}")
        if not offers:
            raise ClusterRefusal(" ".join(problems) or "None of its partitions has a GPU that is up.")
        return base.PriceList(offers, problems if settings.partition else [])

    def _pools(self, cluster: Cluster) -> tuple[list[tuple[Partition, GpuKind]], list[str]]:
        """Returns the kinds of GPU in each partition that may be used, best first, and what keeps others out.

        A partition of higher priority comes last, since its jobs may preempt other people's.
        """
        named = self._settings.partition
        if absent := [name for name in named if name not in cluster.partitions]:
            raise ClusterRefusal(
                f"It has no partition {absent[0]} that is up, only {list_some([*cluster.partitions], 20)}."
            )
        partitions = sorted(
            (partition for partition in cluster.partitions.values() if not named or partition.name in named),
            key=lambda partition: (not partition.is_default, partition.priority, -partition.time_limit_s),
        )
        pools = [(partition, kind) for partition in partitions for kind in partition.nodes]
        unknown = sorted({kind.gres for _, kind in pools if not kind.model})
        problem = f"orch does not know the GPUs {list_some(unknown, 6)}. Name their model in compute.slurm.gpu."
        return [(partition, kind) for partition, kind in pools if kind.model], [problem] if unknown else []

    def _offers_in(self, address: str, cluster: Cluster, partition: Partition, kind: GpuKind) -> Iterable[Offer]:
        settings = self._settings
        limit_s = cluster.time_limit_s(partition, settings.account, settings.qos)
        limit_s = min(limit_s, (settings.max_hours or math.inf) * 3600)
        queue = Queue(
            address=address,
            user=cluster.user,
            folder=settings.folder,
            selector={"gres": kind.gres, "constraint": kind.constraint},
            time_limit_s=limit_s if limit_s < math.inf else None,
            grace_s=partition.grace_s,
        )
        template = Offer(
            provider=SLURM,
            region=cluster.name,
            zone=partition.name,
            instance_type=f"{kind.gres} {kind.constraint}".strip(),
            gpu=kind.model or "",
        )
        for offer in self.offers_of(template, queue, partition.nodes[kind]):
            yield offer.replace(queue=queue_of(offer).replace(nodes=min(queue_of(offer).nodes, partition.max_nodes)))

    def submit(self, machine: Machine, job: MachineJob, env: dict[str, str]) -> None:
        """Sends the job's files, and starts the script that stages and submits it. That outlives this connection."""
        offer, settings = machine.offer, job.spec.recipe.compute.slurm or Slurm()
        hours = next((planned.hours() for planned in job.spec.candidates if planned.offer.key == offer.key), math.inf)
        wanted_s = max(_LEAST_TIME_S, _TIME_MARGIN * hours * 3600)
        options = [f"--job-name={machine.name}", *_sbatch_options(offer, settings, wanted_s)]
        script_settings = {
            "machine": machine.name,
            "gpu": _gpu_for_installer(offer, settings, job.spec),
            "grace_s": f"{queue_of(offer).grace_s:g}",
            "sbatch_options": options,
        }
        archive = job_bundle.pack_guest_bundle(job, script_settings)
        script = f"""
{_test_submission(options)}
umask_before=$(umask) && umask 077
mkdir -p "$bundle" && cd "$bundle"
touch staging
{print_bytes(archive)} | tar --extract --gzip --no-same-owner --no-same-permissions --no-overwrite-dir --touch
{print_bytes(job_bundle.as_exports(env))} >secrets.sh
umask "$umask_before"
setsid bash code/orchestrator/providers/clusters/slurm/job.sh stage "$root" "$bundle" &>>log &"""
        _run_for(machine, script)

    def send_keys(self, machine: Machine, encrypted: str) -> None:
        write = f'{print_bytes(encrypted.encode())} >"$bundle/new-keys" && mv "$bundle"/{{new,renewed}}-keys'
        _run_for(machine, f'if [ -e "$bundle/secrets.sh" ]; then {write}; fi')

    def look(self, machine: Machine) -> Sighting:
        # The staging script submits the job before it removes its file, so one of the two is always seen.
        script = f"""
find "$bundle/staging" -mmin -2 2>/dev/null || true; echo orch:next
{_list_jobs(machine)}; echo orch:next
if [ -e "$bundle/failed" ] || [ -e "$bundle/staging" ]; then
    echo "Its set-up ended early."; tail -c 1500 "$bundle/log" || true
fi"""
        staging, listing, log_tail = (part.strip() for part in _run_for(machine, script).split("orch:next", 2))
        jobs = [line.split("|", 2) for line in listing.splitlines()]
        for job_id, state, reason in (job for job in jobs if job[1] not in _ENDED):
            if state not in _WAITING:
                return Sighting(Presence.WORKING)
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
if [ -n "$({_list_jobs(machine, ended=False)})" ]; then
    echo found running
    scancel --quiet --user={user} --name={machine.name}
else
    rm -rf "$bundle" "$root/t/{machine.name[-6:]}"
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


def _find_root(folder: str) -> str:
    """Returns a command that sets $root to orch's one folder. A relative `folder` is in the home folder."""
    path = re.sub(r"^~(/|$)", "", folder)
    return f"root={'' if path.startswith('/') else '$HOME/'}{shlex.quote(os.path.join(path, FOLDER))}"


def _run_at(offer: Offer, script: str) -> str:
    """Runs a script on the offer's login node, with $root set."""
    queue, check = queue_of(offer), ""
    if not queue.address:  # The run was launched on a login node, and this computer may be another cluster's.
        name = shlex.quote(offer.region)
        check = f"""[ "$(scontrol show config | sed -n 's/^ClusterName *= //p')" = {name} ] ||
{{ echo This computer is not a login node of the cluster {name}. >&2; exit 1; }}"""
    return run_script(queue.address, f"{check}\n{_find_root(queue.folder)}\n{script}")


def _run_for(machine: Machine, script: str) -> str:
    """Runs a script on the machine's login node, with $root and $bundle set."""
    return _run_at(machine.offer, f"bundle=$root/machines/{_checked_name(machine)}\n{script}")


def _list_jobs(machine: Machine, *, ended: bool = True) -> str:
    """Returns a command that prints the id, state and reason of the machine's jobs. It skips other users' jobs."""
    options = [f"--user={queue_of(machine.offer).user}", f"--name={_checked_name(machine)}", "--format=%A|%T|%r"]
    return shlex.join(["squeue", "--noheader", "--all", *options, *["--states=all"] * ended])


def _test_submission(options: list[str]) -> str:
    """Returns a command that fails, and says why, if Slurm would refuse a job with these options."""
    return shlex.join(["sbatch", "--test-only", *options, "--wrap=true"]) + " >&2"


def _sbatch_options(offer: Offer, settings: Slurm, wanted_s: float) -> list[str]:
    queue = queue_of(offer)
    limit_s = min(wanted_s, queue.time_limit_s or 365 * 86400)
    options = {
        "partition": offer.zone,
        "account": settings.account,
        "qos": settings.qos,
        "nodes": offer.nodes,
        "ntasks-per-node": 1,
        "gres": f"{queue.selector.get('gres')}:{offer.gpu_count}",
        "constraint": queue.selector.get("constraint"),
        "cpus-per-task": offer.vcpus and max(1, int(offer.vcpus)),
        "mem": offer.ram_gib and f"{int(offer.ram_gib * 1024)}M",
        "time": max(1, round(limit_s / 60)),
        "output": "log",
        "open-mode": "append",
        "export": "ALL",
    }
    if any(option.startswith("--mem") for option in settings.options):  # Slurm takes only one option for memory.
        del options["mem"]
    return [*(f"--{name}={value}" for name, value in options.items() if value), "--requeue", *settings.options]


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
