"""What the rest of orch may ask of any kind of job, so that nothing else has to tell the kinds apart."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.codec import Value
from orchestrator.runs.records.training_inputs import ModelSetup

CHART_PACKAGES = frozenset({"matplotlib"})
RAW_DATA_PACKAGES = frozenset({"ftfy", "openpyxl", "pyarrow"})


class Checkpointing(Enum):
    """How a job keeps its progress through a preemption."""

    ON_REQUEST = auto()  # It saves after any step when its worker asks, so it can be moved to another machine.
    FOLDER = auto()  # It saves when it likes, and its worker commits what appears in $ORCH_CHECKPOINT_DIR.
    OWN = auto()  # It stores its progress by itself, so its worker restores nothing.
    NONE = auto()  # It has no progress to lose.


class ResultKind(Enum):
    """What a job leaves in its own run's folder when it succeeds."""

    MODEL = auto()  # orch knows the model's architecture, and can convert, evaluate, serve and train it further.
    FILES = auto()  # orch only copies the files.
    PREPARED_DATA = auto()  # The data lies in the store's shared data folder, which the job may ask to write.
    NOTHING = auto()


@dataclass(frozen=True)
class Packages:
    """What a machine installs for a job, beyond orch's own dependencies. Extras are named as in pyproject.toml."""

    extras: tuple[str, ...] = ()
    gpu_extras: tuple[str, ...] = ()  # These are added only if the machine finds a GPU, and the job can do without.
    omitted: frozenset[str] = frozenset()  # These packages are left out, since the job never imports them.
    needs_compiler: bool = False


class CpuWork(Value):
    """The estimated size of a job that needs no GPU, from which its machine is chosen."""

    tokens: int = 0  # A job that prepares data makes this many tokens.
    core_s: float  # The job needs this many seconds of one CPU core.
    download_bytes: int
    stored_bytes: int  # This part of the download comes from a bucket.
    # A job that converts a model needs this much RAM and scratch space, and stores an output of this size.
    ram_bytes: int = 0
    scratch_bytes: int = 0
    output_bytes: int = 0


class SourceResult(Value):
    """The result of another run, which a job reads."""

    run: str
    run_uid: str | None = None
    step: int | None = None


class Job(Value):
    """What a run does. It is stored in the run's spec, and `kind` says which subclass reads it back."""

    kind: str

    activity: ClassVar[str]  # `orch status` shows this word while the job works, as in "serving on 1x L4".
    checkpointing: ClassVar[Checkpointing]
    result: ClassVar[ResultKind]
    counts_steps: ClassVar[bool] = True
    needs_cuda_13: ClassVar[bool] = False  # The job runs vLLM, whose kernels need a driver for that CUDA.
    module: ClassVar[str | None] = None  # The job's command runs this module of `trainers`, if it is orch's own.

    @property
    def runs_command(self) -> bool:
        """Whether the worker runs the recipe's `command` in a shell. Otherwise it starts the built-in trainer."""
        return True

    @property
    def runs_users_script(self) -> bool:
        return self.runs_command and self.module is None

    @property
    def source(self) -> SourceResult | None:
        """The other run whose result the job reads, which therefore cannot be deleted while the job lasts."""
        return None

    @property
    def cpu_work(self) -> CpuWork | None:
        """The size of a job that is placed on CPUs. Any other job is placed on GPUs by the planner, from its recipe."""
        return None

    @classmethod
    def command(cls, options: Mapping[str, object] = {}) -> str:
        """Returns the command line that starts the job's module with these options, for its recipe's `command`."""
        return shlex.join(["python", "-m", str(cls.module), *(f"--{name}={value}" for name, value in options.items())])

    def packages(self, recipe: Recipe, setup: ModelSetup, *, sharded: bool) -> Packages:
        """Returns what the job needs installed. By default that is all that the manual says a machine has."""
        wanted = {
            "train": True,
            "trackers": bool(recipe.trackers),
            "fp8": recipe.train.precision == "fp8",
            "linear-attention": setup.linear_attention,
        }
        extras = tuple(extra for extra, is_wanted in wanted.items() if is_wanted)
        return Packages(extras, gpu_extras=("lm-eval",) if recipe.eval.tasks else ())

    def writable_folders(self) -> list[str]:
        """Returns the folders of the store, beside its own run's, that the job's bucket keys must let it write."""
        return []

    def describe(self) -> str:
        """Returns what the run is for, in a few words. It is empty for training, which a run is taken to be."""
        return ""
