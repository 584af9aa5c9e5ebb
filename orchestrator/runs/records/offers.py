"""Ways to run a job: a machine on offer, how the job is laid out on it, and what that would cost."""

from typing import Annotated, Literal

from pydantic import model_validator

from orchestrator.recipe.schema import Precision
from orchestrator.runs.records import migrations
from orchestrator.runs.records.codec import Value, or_fallback, stored_as

LOCAL, HOST, SLURM, KUBERNETES = "local", "host", "slurm", "kubernetes"
# No scheduler can say how long a queue will take. This is assumed only to rank a busy cluster against other offers.
_ASSUMED_WAIT_HOURS = 4.0
_LARGE_VCPUS = 16  # A CPU machine of this size prepares data, and is named by its size. A supervisor's is smaller.


class Capabilities(Value):
    """What an offer's provider is like. Other code asks these, and never the provider's name or whether it is free."""

    billed: bool = True  # The machine spends the budget, so it is planned and agreed to first.
    owned: bool = False  # The machine is the user's own, so it is never deleted and has no metadata service.
    remote: bool = True  # The machine shares no files or cores with the supervisor's computer.
    # The machine is a job at a cluster. It waits in a queue at no cost, and goes back there when its allocation ends.
    queued: bool = False

    @property
    def shared(self) -> bool:
        """Whether other jobs use the same machines, so that a run gets an allocation there and may find it busy."""
        return self.owned and self.remote


THIS_COMPUTER, RENTED = Capabilities(billed=False, owned=True, remote=False), Capabilities()


class HostAllocation(Value):
    """The part of the user's own host that a run may use, and what was free there when the run was planned."""

    folder: str  # orch keeps its own folder inside this one.
    gpu_uuids: tuple[str, ...]  # The run may take any of these GPUs.
    gpu_gib: float  # Each GPU had this much free memory.
    capability: float  # This is the GPUs' CUDA compute capability.
    disk_gb: float
    models: tuple[str, ...] = ()  # Earlier runs have left these hub models on the host.
    driver: int | None = None  # This is the major version of NVIDIA's driver.
    has_packages: bool = False
    has_compiler: bool = True
    busy: bool = False  # Too few of the GPUs were free.


class Queue(Value):
    """The part of a cluster at which a job would queue, and what was free there when the run was planned."""

    address: str  # This is Slurm's login node, which is empty for this computer, or the kubeconfig's context.
    user: str = ""  # The job belongs to this account on the login node.
    folder: str = ""  # orch keeps its own folder inside this one.
    selector: dict[str, str] = {}  # These options of `sbatch`, or labels of nodes, pick the offer's GPUs.
    nodes: int = 1  # This many nodes have enough of those GPUs.
    free_nodes: int = 1
    disk_gb: float | None = None  # A node has this much disk for pods, of which the GPUs' share may be asked for.
    disk_share_gb: float | None = None
    time_limit_s: float | None = None
    grace_s: float = 30.0  # A job that is preempted is killed this long after its SIGTERM.


class Offer(Value):
    """One priced way to rent: the same machine on spot and on-demand is two offers."""

    provider: str
    region: str = ""
    zone: str | None = None
    instance_type: str | None = None
    gpu: str = ""  # This is the GPU's name in the provider's catalog.
    gpu_count: int = 0  # Each node has this many GPUs.
    nodes: int = 1
    spot: bool = False
    usd_per_hour: float = 0.0  # This is the price of the machine alone. It and the three rates below are for all nodes.
    disk_usd_per_hour: float = 0.0
    address_usd_per_hour: float = 0.0
    max_usd_per_hour: float | None = None  # A moving spot price can reach this much. It is None for a fixed price.
    in_catalog: bool = False  # Its price came from the provider's catalog, and not from a price file.
    vcpus: float | None = None
    ram_gib: float | None = None
    # Only an offer of the user's own host has an allocation. Its `region` is then the host's address.
    allocation: Annotated[HostAllocation | None, stored_as("lodging")] = None
    # Only a cluster's offer has a queue. Its `region` is then the cluster, and its `zone` the partition or namespace.
    queue: Queue | None = None
    capabilities: Annotated[Capabilities, stored_as("traits")] = RENTED

    _migrate = model_validator(mode="before")(migrations.migrate_offer)

    @property
    def place(self) -> str:
        """The provider, region and zone. The region is left out if the zone's name contains it, as most do."""
        region = "" if self.region.lower() in (self.zone or "").lower() else self.region
        return "/".join(filter(None, (self.provider, region, self.zone)))

    @property
    def key(self) -> str:
        return f"{self.place}/{self.instance_type}/{self.gpu}:{self.gpu_count}x{self.nodes}/{self.market}"

    @property
    def total_gpus(self) -> int:
        return self.gpu_count * self.nodes

    @property
    def market(self) -> str:
        return "spot" if self.spot else "on-demand"

    @property
    def is_on_demand(self) -> bool:
        """Whether the machine is rented and cannot be preempted, which makes it a run's last resort."""
        return not (self.spot or self.capabilities.owned)

    @property
    def is_busy(self) -> bool:
        """Whether this is a cluster that had no room for the job when the run was planned."""
        return self.queue is not None and self.queue.free_nodes < self.nodes

    @property
    def extras_usd_per_hour(self) -> float:
        """The price of the disks and public addresses, which are billed beside the machine."""
        return self.disk_usd_per_hour + self.address_usd_per_hour

    @property
    def total_usd_per_hour(self) -> float:
        return self.usd_per_hour + self.extras_usd_per_hour

    def seconds_for(self, usd: float) -> float:
        """Returns the seconds of machine time that this many dollars buy, or 0 on a free machine."""
        return usd / self.total_usd_per_hour * 3600 if self.usd_per_hour else 0.0

    def allowance_s_for(self, usd: float) -> float:
        """Returns the seconds of allowance that this many dollars buy. Allowances assume the highest possible price."""
        rate = (self.max_usd_per_hour or self.usd_per_hour) + self.extras_usd_per_hour
        return usd / rate * 3600 if rate else 0.0

    def __str__(self) -> str:
        if not self.gpu and self.vcpus and (self.spot or self.vcpus >= _LARGE_VCPUS):
            return f"{self.vcpus:g} CPUs {self.market} at {self.place}"
        if not self.gpu:
            return f"a small machine at {self.place}" if self.capabilities.remote else "this computer"
        if self.allocation:
            return f"{self.gpu_count}x {self.gpu} at {self.region}"
        nodes = f"{self.nodes} nodes of " if self.nodes > 1 else ""
        market = "" if self.queue else f" {self.market}"
        return f"{nodes}{self.gpu_count}x {self.gpu}{market} at {self.place}"


class ExecutionConfig(Value):
    """How the trainer uses a machine. The worker fills in any None from its hardware.

    Ask a `ParallelLayout` what `zero_stage`, `offload` and `context_parallel` imply.
    """

    micro_batch_size: int | None = None
    activation_checkpointing: bool = False
    precision: Annotated[Precision | None, or_fallback(None)] = None
    zero_stage: Annotated[Literal[0, 2, 3], or_fallback(0)] = 0
    offload: bool = False
    tiled_mlp: bool = False
    activation_offload: bool = False  # This needs `activation_checkpointing`.
    context_parallel: int = 1


class Fallback(Value):
    """A leaner execution config that also fits the machine, for when the planned one runs out of GPU memory."""

    execution: Annotated[ExecutionConfig, stored_as("shape")]
    slowdown: float  # A step takes this many times as long as planned.


class Candidate(Value):
    """An offer that the job fits, with enough figures to price any remaining share of the job."""

    offer: Offer
    execution: Annotated[ExecutionConfig, stored_as("shape")] = ExecutionConfig()
    work_hours: float = 0.0  # This is the time of the whole job, without interruptions or set-up.
    setup_hours: float = 0.0
    evaluation_hours: float = 0.0  # The `eval` section runs on the same machine after the last step.
    rework_share: float = 0.0  # Preemptions are expected to add this share of the work to the machine's time.
    overhead_usd_per_hour: float = 0.0  # This pays for checkpoint egress and storage.
    fixed_usd: float = 0.0  # This pays for one-off transfers, such as the inputs and the final model.
    upload_usd_per_gb: float = 0.0  # This is the price of sending from this machine to the store.
    download_usd_per_gb: float = 0.0
    soft_delete_usd_per_gb: float = 0.0  # The store goes on charging this much for a GB after its deletion.
    checkpoint_gb: float = 0.0
    inputs_gb: float = 0.0  # The store holds this much beside checkpoints: data, uploads and cached base weights.
    preemptions_per_hour: float = 0.0
    tokens_per_second: float | None = None  # This is the total over all GPUs.
    peak_gib_per_gpu: float | None = None
    gpu_gib: float = 0.0
    disk_gb: int = 0
    measured: bool = False  # The speed comes from a bench or an earlier run.
    fallbacks: tuple[Fallback, ...] = ()  # They are in order from the quickest to the leanest.
    least_link_gb_s: float = 0.0  # A host whose GPUs communicate more slowly than this is replaced.

    def transfer_usd(self, up_gb: float = 0.0, down_gb: float = 0.0) -> float:
        """Returns what moving these bytes commits the run to, which includes their soft deletion."""
        return up_gb * (self.upload_usd_per_gb + self.soft_delete_usd_per_gb) + down_gb * self.download_usd_per_gb

    def hours(self, remaining: float = 1.0) -> float:
        """Returns the machine time, with set-up, to finish the `remaining` share of the job."""
        return self.setup_hours + self.work_hours * remaining * (1 + self.rework_share) + self.evaluation_hours

    def hours_with_wait(self, remaining: float = 1.0) -> float:
        """Returns the time by which candidates are ranked, which allows for the queue of a busy cluster."""
        return self.hours(remaining) + _ASSUMED_WAIT_HOURS * self.offer.is_busy

    def max_total_usd(self) -> float:
        """Returns the cost of the whole job if a spot price stood at its ceiling throughout."""
        rise_usd_per_hour = (self.offer.max_usd_per_hour or self.offer.usd_per_hour) - self.offer.usd_per_hour
        return self.total_usd() + rise_usd_per_hour * self.hours()

    def total_usd(self, remaining: float = 1.0) -> float:
        """Returns the cost, with set-up, of finishing the `remaining` share of the job."""
        overhead_usd = self.overhead_usd_per_hour * self.work_hours * remaining
        return self.offer.total_usd_per_hour * self.hours(remaining) + overhead_usd + self.fixed_usd
