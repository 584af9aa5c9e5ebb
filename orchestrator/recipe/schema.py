"""Every recipe key, with its type, effect, default and meaning. The manual's reference is generated from these."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from orchestrator.recipe.cluster_settings import Kubernetes, Slurm
from orchestrator.recipe.objective_settings import Distill, Dpo, Grpo, Kto
from orchestrator.recipe.tags import DATA, IF_SET, LIVE, MACHINE, SCRIPT, SHARED, SPEED, TUNING, WEIGHTS, WORK
from orchestrator.recipe.training import (
    DPO,
    DPO_LOSSES,
    METHODS,
    OBJECTIVES,
    OWN_SCRIPT,
    SFT,
    Method,
    Objective,
    ObjectiveName,
    Training,
)
from orchestrator.recipe.values import (
    Address,
    Choices,
    Columns,
    CommaSeparated,
    Count,
    Deadline,
    Digit,
    Gpu,
    Lowercased,
    Metric,
    Name,
    Natural,
    Positive,
    Rate,
    Section,
    Share,
    Spans,
    Text,
    Tokens,
    Usd,
    Variable,
)

Market = Literal["auto", "spot", "on-demand", "deadline"]
Precision = Literal["fp32", "bf16", "fp16", "fp8"]

MAX_EVAL_ROWS, MAX_EVAL_NEW_TOKENS = 10_000, 32_768
DEFAULT_ALPHA = 32.0
IMAGE_KEYS = ("images", "image_folder", "fetch_urls")  # Every section that names rows has these keys.


class DataSource(Section):
    """An entry of `data.mix`. Its keys mean what they do under `data`."""

    options: ClassVar[str] = "data.{}"  # Messages name a setting by this pattern.

    path: Annotated[Text, DATA | SPEED]
    weight: Annotated[float, Field(ge=1e-9, le=1e15), DATA | SPEED] = 1.0
    """Its share of the sequences is this over the sum of the weights."""
    prompt: Annotated[Text | None, DATA] = None
    completion: Annotated[Text | None, DATA] = None
    rejected: Annotated[Text | None, DATA] = None
    text: Annotated[Text | None, DATA] = None
    subset: Annotated[Text | None, DATA | SPEED] = None
    split: Annotated[Text, DATA] = "train"
    revision: Annotated[Text | None, DATA] = None
    max_rows: Annotated[Count | None, DATA] = None
    sample_rows: Annotated[Count | None, DATA] = None
    eval_path: Annotated[Text | None, DATA] = None
    eval_split: Annotated[Text | None, DATA] = None
    images: Annotated[Columns | None, DATA | IF_SET] = None
    image_folder: Annotated[Text | None, DATA | IF_SET] = None
    fetch_urls: Annotated[bool | None, DATA | IF_SET] = None


class Data(Section):
    path: Annotated[Text | None, DATA | SPEED] = None
    """A file, a folder, an `s3://` address or a hub id. Relative to the recipe."""
    mix: Annotated[tuple[DataSource, ...], Field(max_length=100), DATA | SPEED | IF_SET] = ()
    """Several sources in place of `path`, like `[{path: a.jsonl, weight: 3}, {path: owner/name}]`."""
    seq_len: Annotated[Count | None, Field(ge=2), DATA | SPEED] = None
    """Tokens in a sequence, a side of a pair, or a prompt to answer. Longer examples are cut. Derived unless set."""
    prompt: Annotated[Text | None, DATA] = None
    """The prompt's column, where it cannot be recognised."""
    completion: Annotated[Text | None, DATA] = None
    """The answer's column, where it cannot be recognised. `chosen` trains on that side of preference pairs."""
    rejected: Annotated[Text | None, DATA | IF_SET] = None
    """For `dpo`, the rejected answer's column, where it cannot be recognised. `completion` is then the chosen one's."""
    text: Annotated[Text | None, DATA] = None
    """The column of plain text, where it cannot be recognised."""
    subset: Annotated[Text | None, DATA | SPEED] = None
    """The configuration of a hub data set."""
    split: Annotated[Text, DATA] = "train"
    """The split of a hub data set or a folder. `all` takes every file of a folder."""
    revision: Annotated[Text | None, DATA] = None
    """The revision of a hub data set. Pinned at launch."""
    pack: Annotated[bool | None, DATA | SPEED] = None
    """Fill each sequence with several examples, which do not attend to each other. Derived unless set."""
    eval_fraction: Annotated[Share, DATA] = 0.0
    """The share of rows held out for the evaluation loss."""
    eval_path: Annotated[Text | None, DATA] = None
    """Rows for the evaluation loss, which are never trained. Anything that `path` can be."""
    eval_split: Annotated[Text | None, DATA] = None
    """The split of `eval_path`. Default: the one for validation, or else for testing."""
    max_rows: Annotated[Count | None, DATA] = None
    """Use only the first rows of each source."""
    sample_rows: Annotated[Count | None, DATA] = None
    """Use only about so many rows of each source, spread over all of it."""
    chat_template: Annotated[Text | None, DATA] = None
    """A Jinja file, or a model to take the template from. Default: the tokenizer's."""
    add_tokens: Annotated[tuple[Text, ...], CommaSeparated, DATA] = ()
    """Text to become single new tokens, like `["<plan>", "</plan>"]`. Their rows are trained under any method."""
    images: Annotated[Columns | None, DATA | IF_SET] = None
    """The columns of images, where they cannot be recognised. `none` trains on the text alone."""
    image_folder: Annotated[Text | None, DATA | IF_SET] = None
    """The folder that the images' paths start from. Default: that of their row's file, or else `path`."""
    fetch_urls: Annotated[bool, DATA | IF_SET] = False
    """Download the images that rows give as URLs."""
    max_image_pixels: Annotated[Count | None, Field(ge=1024), DATA | SPEED | IF_SET] = None
    """Larger images are scaled down, also by the export's processor. Default: its own size, or 1,048,576 for Qwen."""

    @property
    def image_settings(self) -> dict[str, Any]:
        """The settings for images that are given. In a mixture they are the defaults of its entries."""
        return self.model_dump(include=set(IMAGE_KEYS), exclude_defaults=True)

    @property
    def image_columns(self) -> tuple[str, ...] | None:
        """The columns of images that the sources name. Rows that the model is asked later are read alike."""
        given = [source.images for source in self.sources]
        named = tuple(dict.fromkeys(name for columns in given for name in columns or ()))
        return named if named or None not in given else None

    @property
    def sources(self) -> tuple[DataSource, ...]:
        """The entries of `mix`, or the single source that `path` describes, each with its limits on rows."""
        if not self.mix:
            settings = self.model_dump(include=set(DataSource.model_fields))
            return (DataSource.model_construct(**settings),) if self.path else ()

        def lower_limit(source: DataSource, limit: str) -> int | None:
            return min(filter(None, (getattr(source, limit), getattr(self, limit))), default=None)

        def changes(source: DataSource) -> dict[str, object]:
            own = source.model_dump(include=set(IMAGE_KEYS), exclude_defaults=True)
            return self.image_settings | own | {key: lower_limit(source, key) for key in ("max_rows", "sample_rows")}

        return tuple(source.model_copy(update=changes(source)) for source in self.mix)

    def with_sources(self, change: Callable[[DataSource], dict[str, object]]) -> Self:
        """Returns a copy in which each source has the settings that `change` returns for it."""
        if self.mix:
            return self.model_copy(
                update={"mix": tuple(source.model_copy(update=change(source)) for source in self.mix)}
            )
        return self.model_copy(update=change(self.sources[0]))


class Train(Section):
    steps: Annotated[Count | Literal["auto"] | None, Lowercased, WORK] = None
    """Optimizer steps. `auto` takes as many as `limits` allow, up to `epochs` or `tokens`."""
    epochs: Annotated[Positive | None, WORK] = None
    """Passes over the data, in place of a number of steps. Derived where no length is set."""
    tokens: Annotated[Tokens | None, WORK] = None
    """Tokens to read, like `10B`, in place of a number of steps or epochs."""
    batch_size: Annotated[Count | None, WEIGHTS | SPEED] = None
    """Sequences or prompts per optimizer step, over all ranks. Derived unless set."""
    learning_rate: Annotated[Positive | None, TUNING] = None
    """The peak rate. Derived unless set."""
    schedule: Annotated[Literal["cosine", "linear", "constant", "wsd"], Lowercased, TUNING] = "cosine"
    """How the rate decays after warm-up. `wsd` holds it and then cools down, and is the schedule of `steps: auto`."""
    cooldown_ratio: Annotated[float, Field(gt=0, lt=1), TUNING] = 0.2
    """The share of the steps over which `wsd` cools down."""
    cooldown: Annotated[Spans, TUNING] = ()
    """The exact cooldown of a run to repeat, as `[[after, last]]` steps. Each further pair shortens it. Filled in."""
    min_learning_rate: Annotated[float, Field(ge=0), TUNING] = 0.0
    """The rate that it decays to."""
    warmup_steps: Annotated[Natural | None, TUNING] = None
    """Steps of linear warm-up. Derived where neither this nor `warmup_ratio` is set."""
    warmup_ratio: Annotated[float | None, Field(ge=0, le=1), TUNING] = None
    """Warm-up as a share of the steps, rounded up."""
    adam_beta1: Annotated[Share, TUNING] = 0.9
    """How slowly AdamW's mean of the gradients moves."""
    adam_beta2: Annotated[Share | None, TUNING] = None
    """The same for their squares. Default: 0.999, or 0.95 for `pretrain`."""
    weight_decay: Annotated[float, Field(ge=0), TUNING] = 0.0
    """AdamW's decay, on matrices only."""
    max_grad_norm: Annotated[float, Field(ge=0), TUNING] = 1.0
    """Clip gradients to this norm; 0 turns clipping off."""
    seed: Annotated[Natural, WEIGHTS] = 0
    """Seeds the initial weights, dropout and the order of the data."""
    eval_every_steps: Annotated[Count | None, WORK] = None
    """Steps between evaluations of the held-out rows. Derived unless set. The best step is always kept."""
    evals_per_epoch: Annotated[Positive | None, WORK] = None
    """Evaluations in each pass over the data, where `eval_every_steps` is unset."""
    early_stop: Annotated[Count | None, WORK] = None
    """End after so many evaluations without a lower held-out loss. The result is then the best step."""
    freeze_vision_tower: Annotated[bool, WEIGHTS | SPEED | IF_SET] = True
    """`false` trains the vision tower and its projector too, or gives them adapters. `pretrain` always trains them."""
    micro_batch_size: Annotated[Count | None, SPEED] = None
    """Sequences per forward pass on one GPU. Planned unless set."""
    activation_checkpointing: Annotated[bool | None, SPEED] = None
    """Recompute activations to save memory. Planned unless set."""
    precision: Annotated[Precision | None, Lowercased, SPEED | MACHINE] = None
    """Default: bf16 where the GPU has it, fp16 on older GPUs, fp32 on a CPU."""
    zero_stage: Annotated[Literal[0, 2, 3] | None, Digit, SPEED] = None
    """DeepSpeed ZeRO stage; 0 is plain data parallelism. Planned unless set."""
    offload: Annotated[bool | None, SPEED] = None
    """Keep ZeRO's optimizer state in host RAM. Planned unless set."""
    tiled_mlp: Annotated[bool | None, SPEED | IF_SET] = None
    """Run each MLP on a sixteenth of the tokens at a time, to save memory. Planned unless set."""
    activation_offload: Annotated[bool | None, SPEED | IF_SET] = None
    """Keep the inputs of recomputed layers in host RAM. Planned unless set."""
    context_parallel: Annotated[Count | None, SPEED | IF_SET] = None
    """GPUs that share each sequence. Planned unless set."""
    optimizer: Annotated[Literal["adamw", "adamw8bit"], Lowercased, WEIGHTS | SPEED | IF_SET] = "adamw"
    """`adamw8bit` keeps AdamW's moments in 8 bits, which halves a checkpoint."""
    attention: Annotated[Literal["auto", "sdpa", "flash"], Lowercased, SPEED | MACHINE] = "auto"
    """PyTorch's variable-length FlashAttention or its SDPA. `auto` takes the first on Ampere GPUs and later."""
    fused_kernels: Annotated[bool, SPEED | MACHINE | IF_SET] = True
    """Use Liger's kernels for norms, activations and rotary embeddings, on a GPU and where they apply."""
    compile: Annotated[bool, SPEED | MACHINE] = False
    """Use `torch.compile`, in place of Liger's kernels. It has no effect under ZeRO-3."""
    sampler: Annotated[Literal["transformers", "vllm"], Lowercased, SPEED | MACHINE | IF_SET] = "transformers"
    """What samples the answers of `grpo` and `distill`. vLLM is quicker, and holds a second copy of the model."""
    deterministic: Annotated[bool, SPEED] = False
    """Use only deterministic GPU kernels, so that a resumed run has the same bits."""

    @property
    def has_auto_steps(self) -> bool:
        return self.steps == "auto"

    @property
    def fixed_steps(self) -> int | None:
        """`steps`, if that is a number."""
        return self.steps if isinstance(self.steps, int) else None

    @property
    def cools_down(self) -> bool:
        """Whether the rate is held until a cooldown, so that the run need not know its length in advance."""
        return self.schedule == "wsd"


class Lora(Section):
    rank: Annotated[Count, WEIGHTS | SPEED] = 16
    """The adapters' rank."""
    alpha: Annotated[Positive | None, WEIGHTS] = None
    """The adapters' scale. Default: 32 at any rank, or 8 for rsLoRA."""
    dropout: Annotated[Share, WEIGHTS] = 0.0
    """Dropout on the adapters' input."""
    targets: Annotated[tuple[Text, ...], CommaSeparated, WEIGHTS | SPEED] = ()
    """Names of the modules to adapt. Default: every linear layer but the output."""
    experts: Annotated[bool | None, WEIGHTS | SPEED | IF_SET] = None
    """Give each expert of a mixture an adapter too. Default: yes, unless there are `targets`, dropout or DoRA."""
    use_dora: Annotated[bool, WEIGHTS | SPEED | IF_SET] = False
    """DoRA: also learn the length of each adapted row."""
    use_rslora: Annotated[bool, WEIGHTS] = False
    """rsLoRA: divide `alpha` by the rank's square root, and not by the rank."""

    @property
    def alpha_or_default(self) -> float:
        """`alpha`, or its default. The defaults of LoRA and rsLoRA give the same scale at rank 16."""
        return self.alpha or (DEFAULT_ALPHA / 4 if self.use_rslora else DEFAULT_ALPHA)

    def as_first_released(self) -> "Lora":
        """Returns the settings as the first release read them, which ignored `all-linear` beside other targets."""
        named = tuple(name for name in self.targets if name != "all-linear")
        return self.model_copy(update={"targets": named or self.targets})


class Start(Section):
    adapter: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """A PEFT folder to go on from, on top of `model`. Filled in where `model` names an adapter."""
    weights: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """A checkpoint that replaces the weights of `model`. Filled in for `run:NAME@STEP`."""
    tokens: Annotated[tuple[Natural, ...], CommaSeparated, WEIGHTS | IF_SET] = ()
    """The tokens whose rows those two have learnt. Filled in."""
    parent: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """The run that this one goes on from. Filled in."""
    parent_id: Annotated[Text | None, WEIGHTS | IF_SET] = None
    """What tells that run from others of the same name. Filled in."""


class Eval(Section):
    path: Annotated[Text | None, TUNING] = None
    """Prompts, with or without answers. Anything that `data.path` can be."""
    metric: Annotated[Metric, Lowercased, TUNING] = "exact"
    """When an answer is right: it is the reference, `contains` it, or ends in the same `number`."""
    prompt: Annotated[Text | None, TUNING] = None
    """The prompt's column, where it cannot be recognised."""
    completion: Annotated[Text | None, TUNING] = None
    """The reference's column, where it cannot be recognised."""
    subset: Annotated[Text | None, TUNING] = None
    """The configuration of a hub data set."""
    split: Annotated[Text | None, TUNING] = None
    """The split of `path`. Default: the one for validation, or else for testing."""
    max_rows: Annotated[Count, Field(le=MAX_EVAL_ROWS), TUNING] = 100
    """Use only the first rows, also of each of `tasks`."""
    max_new_tokens: Annotated[Count, Field(le=MAX_EVAL_NEW_TOKENS), TUNING] = 256
    """Where an answer is cut off. Under `grpo` and `distill`, this, `metric` and the columns follow the training."""
    tasks: Annotated[tuple[Text, ...], CommaSeparated, TUNING | MACHINE] = ()
    """Benchmarks of `lm-eval`, like `[arc_easy]`."""
    images: Annotated[Columns | None, TUNING] = None
    """The columns of images, or `none`. Default: those of `data`."""
    image_folder: Annotated[Text | None, TUNING] = None
    """The folder that the images' paths start from. Default: that of their row's file, or else `path`."""
    fetch_urls: Annotated[bool, TUNING] = False
    """Download the images that rows give as URLs."""


class Checkpoint(Section):
    store: Annotated[Text | None, LIVE | SHARED] = None
    """`s3://bucket/prefix` or a folder. `--store` and `ORCH_STORE` override it."""
    every_steps: Annotated[Count | Literal["auto"] | None, WORK] = None
    """Steps between saves. `auto`, the default with no other interval, minimises expected cost."""
    every_minutes: Annotated[Positive | None, WORK] = None
    """Minutes between saves."""
    every_epoch: Annotated[bool, WORK] = False
    """Save at the end of each epoch."""
    keep: Annotated[Count, WORK] = 2
    """How many of the latest checkpoints are kept."""
    keep_every_steps: Annotated[Count | None, WORK] = None
    """Also save at each multiple of this step, and keep those milestones for good."""
    max_unsaved_minutes: Annotated[Positive, TUNING] = 60.0
    """Stop the run when saves have failed for this long."""
    marker: Annotated[Text | None, TUNING] = None
    """The file that a `command` writes last in each checkpoint. Default: any usual name, like `DONE`."""


class OwnHost(Section):
    """An entry of `compute.hosts`. It may be only its address."""

    address: Address
    usd_per_hour: Annotated[Rate, Field(le=100_000)] = 0.0
    devices: Annotated[tuple[Natural, ...], CommaSeparated] = ()
    folder: Text = "~"

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, entry: object) -> object:
        return {"address": entry} if isinstance(entry, str) else entry


class Compute(Section):
    providers: Annotated[tuple[Annotated[Text, Lowercased], ...], CommaSeparated, MACHINE | LIVE | SHARED] = ()
    """SkyPilot's clouds, `slurm`, `kubernetes`, or `host` for `compute.hosts` alone. Default: every cloud set up."""
    hosts: Annotated[tuple[OwnHost, ...], CommaSeparated, Field(max_length=64), MACHINE | LIVE | SHARED] = ()
    """Your own GPU machines, as `ssh` names them. An entry may be `{address, usd_per_hour, devices, folder}`."""
    slurm: Slurm | None = None
    kubernetes: Kubernetes | None = None
    regions: Annotated[tuple[Text, ...], CommaSeparated, MACHINE | LIVE] = ()
    """Regions or zones to rent in. Default: any."""
    gpus: Annotated[tuple[Gpu, ...], CommaSeparated, MACHINE | LIVE] = ()
    """GPUs to consider, as `NAME` or `NAME:COUNT` per node. Default: any that fits."""
    nodes: Annotated[Count | None, MACHINE | LIVE] = None
    """Machines that train together. Default: one, or the fewest that fit."""
    market: Annotated[Market, Lowercased, MACHINE | LIVE] = "auto"
    """`auto` is the 12-hour rule. `deadline` needs `limits.deadline`."""
    spot_max_hours: Annotated[float, Field(ge=0), MACHINE | LIVE] = 12.0
    """The line of the 12-hour rule."""
    hours: Annotated[Positive | None, MACHINE | LIVE] = None
    """The expected running time of a `command`."""
    headroom: Annotated[float, Field(ge=0, le=10), MACHINE | LIVE] = 0.2
    """GPU memory that a plan keeps free, as a share of the activations."""
    disk_gb: Annotated[Count | None, MACHINE | LIVE] = None
    """Disk per machine. Planned unless set."""
    image: Annotated[Text | None, MACHINE | LIVE] = None
    """A Docker image to run in. Default: the provider's own."""


class Limits(Section):
    budget_usd: Annotated[Usd | None, LIVE | SHARED] = None
    """The most that the run may spend, over all attempts. Default: shown with the plan."""
    deadline: Annotated[Deadline | None, LIVE | SHARED] = None
    """A duration from the launch (`36h`) or a time (`2027-03-01T09:00Z`)."""
    capacity_wait_hours: Annotated[Positive, MACHINE | LIVE | SHARED] = 6.0
    """How long to keep trying when nobody has capacity."""
    stall_minutes: Annotated[Positive, TUNING | LIVE | SHARED] = 30.0
    """How long a worker may go without progress before it counts as hung."""


class Notify(Section):
    webhook: Annotated[Text | None, LIVE | SHARED] = None
    """A URL, or the name of a variable that holds one, told of finish, failure and budget."""


class SweepSettings(Section):
    parameters: Annotated[dict[str, Choices], Field(min_length=1), SHARED]
    """Recipe keys to vary. Each has a list of values, or a range: `{min: 1e-5, max: 1e-3, log: true}`."""
    trials: Annotated[Count | None, SHARED] = None
    """Draw this many trials at random, from `train.seed`. Default: the whole grid."""
    steps: Annotated[Count, SHARED] = 100
    """Optimizer steps in a trial; at most `train.steps`."""
    rows: Annotated[Count, SHARED] = 10_000
    """A trial uses only about so many rows, spread over all of the data."""
    parallel: Annotated[Count, Field(le=32), LIVE | SHARED] = 2
    """The most trials that run at once."""
    early_stop: Annotated[bool, LIVE | SHARED] = True
    """Stop trials that are clearly losing."""
    budget_usd: Annotated[Usd | None, LIVE | SHARED] = None
    """The most that all trials may spend. Default: `limits.budget_usd`, or shown with the plan."""


class Recipe(Section):
    name: Annotated[Name, WEIGHTS | SHARED]
    """The run's name. Default: the recipe's file name."""
    model: Annotated[Text | None, WEIGHTS | DATA | SPEED] = None
    """A hub id, a folder, an `s3://` folder, or `run:NAME[@STEP]`. It may be a PEFT adapter."""
    revision: Annotated[Text | None, WEIGHTS | DATA] = None
    """The model's revision on the hub. Pinned at launch."""
    tokenizer: Annotated[Text | None, DATA | SPEED] = None
    """A hub id or a folder. Default: the model's."""
    extend_context: Annotated[Count | None, WEIGHTS | DATA | IF_SET] = None
    """Extends the model's context to this many tokens, by RoPE scaling. The export carries it."""
    method: Annotated[Method | None, Lowercased, WEIGHTS | SPEED] = None
    """What to train; `pretrain` starts from random weights. Default: `lora`."""
    objective: Annotated[ObjectiveName, Lowercased, WEIGHTS | DATA | SPEED | IF_SET] = Field(
        default=SFT.name,
        description=" ".join(f"`{name}` {objective.summary}." for name, objective in OBJECTIVES.items()),
    )
    command: Annotated[Text | None, SCRIPT | WORK] = None
    """Your own shell command, in place of `method`."""
    workdir: Annotated[Text | None, SCRIPT | WORK] = None
    """The folder uploaded for `command`. Default: the recipe's. Set it too if a reward function reads other files."""
    setup: Annotated[Text | None, MACHINE] = None
    """A shell command run once on each machine before `command`."""
    requirements: Annotated[Text | None, MACHINE] = None
    """A pip requirements file in `workdir`, installed before `command` or for a reward function."""
    env: Annotated[dict[Variable, str], SCRIPT | TUNING] = {}
    """Environment variables for the worker. They are stored with the run, unless they are secrets."""
    secrets: Annotated[tuple[Variable, ...], CommaSeparated, MACHINE] = ()
    """Names of your environment variables to send to the worker. They are never stored."""
    trackers: Annotated[
        tuple[Annotated[Literal["tensorboard", "wandb"], Lowercased], ...], CommaSeparated, MACHINE
    ] = ()
    """Where else to report metrics."""
    data: Data | None = None
    train: Train = Train()
    lora: Lora = Lora()
    dpo: Dpo = Dpo()
    kto: Kto = Kto()
    grpo: Grpo = Grpo()
    distill: Distill = Distill()
    start: Start = Start()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    compute: Compute = Compute()
    limits: Limits = Limits()
    notify: Notify = Notify()
    sweep: SweepSettings | None = None

    @property
    def training(self) -> Training:
        return OWN_SCRIPT if self.command else METHODS[self.method or "lora"].with_objective(self._objective_traits)

    @property
    def _objective_traits(self) -> Objective:
        objective = DPO_LOSSES[self.dpo.loss] if self.objective == DPO.name else OBJECTIVES[self.objective]
        return replace(objective, keeps_columns=True) if self.grpo.functions else objective

    @property
    def samples(self) -> int:
        """The number of sequences that a step makes of each one that it reads."""
        return self.grpo.samples if self.training.objective.has_reward else 1

    @property
    def new_tokens(self) -> int:
        """The most tokens that a sampled answer has, or 0 if the data has the answers."""
        objective = self.training.objective
        return (self.grpo if objective.has_reward else self.distill).max_new_tokens * objective.samples_answers

    @property
    def teacher(self) -> "Recipe | None":
        """A recipe that starts from the teacher, so that it is resolved, pinned, uploaded and fetched as a base is."""
        if not (distill := self.distill).teacher:
            return None
        start = Start(adapter=distill.adapter, weights=distill.weights)
        shared = distill.model_dump(include={"revision", "tokenizer", "extend_context"})
        shared |= {"compute": self.compute, "checkpoint": self.checkpoint}
        return Recipe(name=self.name, model=distill.teacher, method="lora", start=start, **shared)

    def with_teacher(self, teacher: "Recipe") -> Self:
        """Returns a copy whose `teacher` is the given one."""
        settings = teacher.model_dump(include={"revision", "tokenizer", "extend_context"})
        start = teacher.start.model_dump(include={"adapter", "weights"})
        return self.changed("distill", teacher=teacher.model, **settings, **start)

    @property
    def sequence_tokens(self) -> int:
        """The most tokens that a sequence holds. The derived settings must have been filled in."""
        assert self.data and self.data.seq_len
        return self.data.seq_len * self.training.objective.sides + self.new_tokens

    @property
    def batch_size(self) -> int:
        """`train.batch_size`, once the derived settings have been filled in."""
        assert self.train.batch_size
        return self.train.batch_size

    @property
    def merges_adapter(self) -> bool:
        """Whether the starting adapter is merged into its base before the first step."""
        return bool(self.start.adapter) and not self.training.adapter

    @property
    def eval_as_read(self) -> "Eval":
        """The `eval` section, with the data's columns of images unless it names its own."""
        if self.eval.images is not None or not self.data:
            return self.eval
        return self.eval.model_copy(update={"images": self.data.image_columns})

    @property
    def trains_vision_tower(self) -> bool:
        return self.training.from_scratch or not self.train.freeze_vision_tower

    @property
    def wants_evaluation(self) -> bool:
        return bool(self.eval.path or self.eval.tasks)

    @property
    def wants_fused_kernels(self) -> bool:
        return self.train.fused_kernels and not (self.command or self.train.compile)

    def changed(self, section: str, **settings: object) -> Self:
        """Returns a copy with some settings of one section replaced, unchecked. Use `override` for what users type."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=settings)})

    def without_limits(self) -> Self:
        """Returns a copy with no budget or deadline, to plan something other than the run that they were set for."""
        market = "auto" if self.compute.market == "deadline" else self.compute.market
        # Without its limits, `steps: auto` is planned at its greatest length, which must not rule out spot.
        spot_max_hours = math.inf if self.train.has_auto_steps else self.compute.spot_max_hours
        recipe = self.changed("limits", budget_usd=None, deadline=None)
        return recipe.changed("compute", market=market, spot_max_hours=spot_max_hours)
