"""The books of one import: which of their keys became which of ours, and what became of the others."""

import json
import math
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from orchestrator.data.formats import Row
from orchestrator.data.rows.shapes import shape_of
from orchestrator.files import hub
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.config import BNB_4BIT, WIDENED_FORMATS, quantisation, read_settings
from orchestrator.recipe.schema import DataSource

# Keys that say how, where or how fast, and not what is trained.
_OF_THE_MACHINE = re.compile(
    r"bf16|fp16|tf32|bfloat16|float16|pure_bf16|deepspeed|fsdp.*|ddp_.*|gradient_checkpointing.*|.*_attention|flash_attn.*"
    r"|attn_implementation|.*liger.*|cut_cross_entropy|lora_\w+_kernel|torch_compile|pad_to_sequence_len|use_unsloth.*"
    r"|.*num_workers|dataset_processes|dataset_num_proc|dataloader_.*|eval_sample_packing|(per_device_)?eval_batch_size"
    r"|local_rank|plugins|neat_packing|trust_remote_code|model_type|tokenizer_type|strict|debug|group_by_length"
    r"|activation_(checkpointing|offloading)|use_kernels|experimental_skip_move_to_device"
)
_OF_THE_RECORDS = re.compile(
    r"output_dir|overwrite_.*|dataset_prepared_path|logging_.*|plot_loss|report_to|resume_from_checkpoint|do_train|do_eval"
    r"|auto_resume.*|save_(strategy|only_model|safetensors|first_step)|(eval|evaluation)_strategy"
    r"|loss_watchdog_.*"
)
_NOT_QUITE_ADAMW = re.compile(r"galore|apollo|schedule_free|adopt|stable|4bit")
_ADAMS_OWN = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
_QUANTISED_NAME = re.compile(r"(?<![a-z])(gptq|awq|aqlm|hqq|eetq|gguf|exl[23])(?![a-z])", re.IGNORECASE)
_OF_A_LAYOUT = ("subset", "prompt", "completion", "rejected", "text")
_USUAL_COLUMNS = {"prompt": "instruction", "completion": "output"}
_SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


@dataclass
class Conversion:
    theirs: dict[str, Any]  # Those that are not yet accounted for.
    file: Path
    gpus: int | None = None
    ours: dict[str, tuple[Any, str]] = field(default_factory=dict)  # By dotted key: the value, and where it is from.
    sources: list[dict[str, Any]] = field(default_factory=list)  # Entries of `data.mix`.
    beside: dict[str, bytes] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    held_out_rows: tuple[int, str] | None = None  # A count and its key. The data's size makes it a share.

    def take(self, key: str, default: Any = None) -> Any:
        value = self.theirs.pop(key, None)
        return default if value is None else value

    def set(self, key: str, value: Any, origin: str) -> None:
        if value is not None:
            self.ours[key] = value, origin

    def carry(self, theirs: str, ours: str, default: Any = None) -> None:
        """`default` is their tool's."""
        origin = theirs if self.theirs.get(theirs) is not None else f"the default of {theirs}"
        self.set(ours, self.take(theirs, default), origin)

    def refuse(self, key: str, why: str) -> None:
        self.refusals.append(f"{key}: {why}")

    def refuse_if_set(self, *keys: str) -> None:
        for key in keys:
            if self.take(key):
                self.refuse(key, "orch does not have it.")

    def place(self, location: str, *folders: Path) -> str:
        """Their tools read a path from where they were started, which is often above the file."""
        near = (*folders, Path.cwd(), *self.file.resolve().parents[:3])
        found = next((path for folder in near if (path := folder / Path(location).expanduser()).exists()), None)
        return str(found.resolve()) if found and "://" not in location else location

    def model(self, key: str) -> None:
        """A folder's config says whether it is quantised. Of a model on the hub, its name does."""
        self.set("model", model := self.place(self.take(key)), key)
        saved_as = found[0] if (found := _QUANTISED_NAME.search(Path(model).name)) else None
        if Path(model).is_dir():
            with suppress(OrchError):
                saved_as = quantisation(read_settings(model, None) or {})
        if saved_as not in (None, BNB_4BIT, *WIDENED_FORMATS):
            self.refuse(key, f"orch cannot train weights that are saved in {saved_as}. Name the original model.")

    def columns(self, where: str, **parts: str | None) -> dict[str, str | None]:
        """A source's keys for these columns. A prompt that is named is read alone, so one with an input is not."""
        named = {"prompt": None if parts.get("input") else parts.get("prompt"), "completion": parts.get("completion")}
        for part, column in parts.items():
            if column and not (named.get(part) or _is_read_as(part, column)):
                self.refuse(where, f"rename the column {column} to {_USUAL_COLUMNS.get(part, part)}.")
        return named

    def batch(self, per_gpu: str, default: int, sharing: int = 1) -> None:
        """`sharing` GPUs work together on the same sequences."""
        accumulation, gpus = "gradient_accumulation_steps", self.gpus or sharing
        size, passes = int(self.take(per_gpu, default)), int(self.take(accumulation, 1))
        if gpus % sharing:
            self.refuse("--gpus", f"the file uses GPUs in groups of {sharing}, which {gpus} do not make.")
        origin = f"{per_gpu} {size} x {accumulation} {passes} x GPUs {gpus}"
        self.set(
            "train.batch_size", size * passes * gpus // sharing, origin + f" / {sharing} that share" * (sharing > 1)
        )
        if not self.gpus:
            machine = "one GPU" if gpus == 1 else f"{gpus} GPUs"
            self.replaced.append(
                f"The global batch is {size * passes}, as on {machine}. If you used more, say so with --gpus N."
            )

    def length(self, epochs: str, default: float) -> float:
        """Returns their epochs."""
        count = float(self.theirs.get(epochs) or default)
        if int(self.theirs.get("max_steps") or 0) > 0:
            self.take(epochs)
            self.carry("max_steps", "train.steps")
        else:
            self.take("max_steps")
            self.carry(epochs, "train.epochs", default)
        return count

    def schedule(self, key: str, default: str) -> None:
        if (name := self.take(key, default)) not in _SCHEDULES:
            self.refuse(key, f"orch has the schedules cosine, linear and constant, and not {name}.")
        self.set("train.schedule", _SCHEDULES.get(name), key)
        self._lowest_rate(name)
        steps, ratio = self.take("warmup_steps"), self.take("warmup_ratio")
        if steps and float(steps) < 1:  # transformers takes a share there too.
            steps, ratio = None, steps
        if name == "constant" or steps or not ratio:
            self.set("train.warmup_steps", 0 if name == "constant" else steps or 0, "warmup_steps")
        else:
            self.set("train.warmup_ratio", ratio, "warmup_ratio")

    def _lowest_rate(self, schedule: str) -> None:
        """Call once the rate is carried. Both tools may give the lowest as a share of it."""
        given = self.take(key := "lr_scheduler_kwargs", {})
        options, lowest, share = dict(json.loads(given) if isinstance(given, str) else given), None, None
        if schedule == "cosine_with_min_lr":
            lowest, share = options.pop("min_lr", None), options.pop("min_lr_rate", None)
        if options:
            self.refuse(key, f"orch does not have {next(iter(options))} for the schedule {schedule}.")
        if (ratio := self.take("cosine_min_lr_ratio")) and schedule == "cosine":  # axolotl ignores it for others.
            share, key = ratio, "cosine_min_lr_ratio"
        if share and float(share) == 1:
            self.set("train.schedule", "constant", f"{key}: 1")
        elif share:
            self.set(
                "train.min_learning_rate", float(f"{float(share) * float(self._our('train.learning_rate')):g}"), key
            )
        elif lowest:
            self.set("train.min_learning_rate", lowest, key)

    def _our(self, key: str) -> Any:
        return self.ours.get(key, (None,))[0]

    def precision(self) -> None:
        if self.take("fp8"):
            self.set("train.precision", "fp8", "fp8")

    def optimizer(self, key: str) -> None:
        if "adamw" not in (name := str(self.take(key, "adamw"))) or _NOT_QUITE_ADAMW.search(name):
            self.refuse(key, f"orch trains with AdamW, and not with {name}.")
        elif "8bit" in name:
            self.set("train.optimizer", "adamw8bit", f"{key}: {name}")
        for setting, ours in _ADAMS_OWN.items():
            if float(self.take(setting, ours)) != ours:
                self.refuse(setting, f"orch's AdamW has {ours:g}.")
        self.refuse_if_set("optim_args", "neftune_noise_alpha")
        self.carry("weight_decay", "train.weight_decay")
        self.carry("max_grad_norm", "train.max_grad_norm")
        self.carry("seed", "train.seed")

    def intervals(self, patience: str, epochs: float) -> None:
        """Call once the run's length and its data are carried. `epochs` are theirs, even where steps overrule them."""
        steps, per_epoch, key = self._interval("save", "saves_per_epoch", epochs)
        self.set("checkpoint.every_steps", steps or (per_epoch and "auto"), key if steps else "as spot machines need")
        self.set("checkpoint.every_epoch", per_epoch and True, key)
        if (per_epoch or 0) > 1:
            self.replaced.append(f"{key}: it saves at each epoch's end, and between as often as pays.")
        self.carry("save_total_limit", "checkpoint.keep")
        if self.held_out_rows or self.ours.keys() & {"data.eval_fraction", "data.eval_path"}:
            steps, per_epoch, key = self._interval("eval", "evals_per_epoch", epochs)
            self.set("train.eval_every_steps", steps, key)
            self.set("train.evals_per_epoch", per_epoch, key)
            self.carry(patience, "train.early_stop")
            if self.take("load_best_model_at_end") and not self._our("train.early_stop"):
                self.set("train.early_stop", 10**9, "load_best_model_at_end: it never stops, and gives the best")

    def _interval(self, what: str, per_epoch_key: str, epochs: float) -> tuple[int | None, float | None, str]:
        """Returns the steps between two, or else how many an epoch has, and their key. Below 1, steps are a share."""
        key, total = f"{what}_steps", self._our("train.steps")
        steps = float(self.take(key) or 0)
        if per_epoch := self.take(per_epoch_key):
            key, steps = per_epoch_key, 1 / (float(per_epoch) * epochs)
            if not total:
                return None, per_epoch, key
            steps = steps if steps < 1 else total
        if steps >= 1 or (steps and total):
            return math.ceil(steps if steps >= 1 else steps * int(total)), None, key
        if steps:
            return None, float(f"{1 / (steps * epochs):.4g}"), key
        by_epoch = [name for name in self.theirs if re.fullmatch(rf"{what}(uation)?_strategy", str(name))]
        return (None, 1, by_epoch[0]) if by_epoch and self.take(by_epoch[0]) == "epoch" else (None, None, key)

    def held_out(self, key: str) -> None:
        if 0 < float(self.theirs.get(key) or 0) < 1:
            self.carry(key, "data.eval_fraction")
        elif float(self.theirs.get(key) or 0) >= 1:
            self.held_out_rows = int(self.take(key)), key

    def evaluate_on(self, key: str, source: dict[str, Any]) -> None:
        """Their tools take a hub's `train` split unless told, and ours the one for validation."""
        if any(source.get(part) != first.get(part) for first in self.sources[:1] for part in _OF_A_LAYOUT):
            self.left_out.append(f"{key}, whose subset or columns are not the trained data's")
            return
        usual = "train" if hub.is_remote(source["path"]) else None
        self.set("data.eval_path", source["path"], key)
        self.set("data.eval_split", source.get("split", usual), "")
        if source.get("max_rows"):
            self.left_out.append(f"the slice of {key}")

    def account_for_the_rest(self) -> None:
        rest = [str(key) for key, value in self.theirs.items() if value not in (None, False, "", [], {})]
        for pattern, text in (
            (_OF_THE_MACHINE, "The plan chooses these"),
            (_OF_THE_RECORDS, "The store takes the place of"),
        ):
            if found := list(filter(pattern.fullmatch, rest)):
                self.replaced.append(f"{text}: {', '.join(found)}.")
                rest = [key for key in rest if key not in found]
        self.left_out += rest

    def text(self, heading: str) -> str:
        notes = [
            heading,
            *self.replaced,
            *([f"Not carried over: {', '.join(self.left_out)}."] if self.left_out else []),
        ]
        lines = [f"# {line}" for note in notes for line in textwrap.wrap(note, 110)]
        by_section: dict[str, list[str]] = {}
        for key, (value, origin) in self.ours.items():
            section, _, leaf = key.rpartition(".")
            first, *more = yaml.dump(
                {leaf: value}, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=10**6
            ).splitlines()
            by_section.setdefault(section, []).extend(
                [f"{first:<34}  # {' '.join(origin.split())}" if origin else first, *more]
            )
        for section, own in sorted(by_section.items(), key=lambda item: bool(item[0])):
            lines += ["", f"{section}:", *(f"  {line}" for line in own)] if section else ["", *own]
        return "\n".join(lines) + "\n"


def _is_read_as(part: str, column: str) -> bool:
    row = Row("", dict.fromkeys((_USUAL_COLUMNS | {part: column}).values(), "text"))
    try:
        return shape_of(row, DataSource(path="-")).columns.get(part) == column
    except InputError:
        return False
