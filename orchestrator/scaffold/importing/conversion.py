"""The state of one import, and the conversions of the keys that axolotl and LLaMA-Factory have in common."""

import json
import math
import re
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from orchestrator.data.formats.row import Row
from orchestrator.data.rows.shapes import shape_of
from orchestrator.files import hub
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.config import BNB_4BIT, DEQUANTISED_FORMATS, quantisation, read_settings
from orchestrator.recipe.schema import DataSource

# These keys say how, where or how fast to train, and not what is trained. orch's plan chooses such things.
_PERFORMANCE_KEYS = re.compile(
    r"bf16|fp16|tf32|bfloat16|float16|pure_bf16|deepspeed|fsdp.*|ddp_.*|gradient_checkpointing.*|.*_attention|flash_attn.*"
    r"|attn_implementation|.*liger.*|cut_cross_entropy|lora_\w+_kernel|torch_compile|pad_to_sequence_len|use_unsloth.*"
    r"|.*num_workers|dataset_processes|dataset_num_proc|dataloader_.*|eval_sample_packing|(per_device_)?eval_batch_size"
    r"|local_rank|plugins|neat_packing|trust_remote_code|model_type|tokenizer_type|strict|debug|group_by_length"
    r"|activation_(checkpointing|offloading)|use_kernels|experimental_skip_move_to_device"
)
# These keys say where logs and checkpoints go. In orch they go to the store.
_OUTPUT_KEYS = re.compile(
    r"output_dir|overwrite_.*|dataset_prepared_path|logging_.*|plot_loss|report_to|resume_from_checkpoint|do_train|do_eval"
    r"|auto_resume.*|save_(strategy|only_model|safetensors|first_step)|(eval|evaluation)_strategy"
    r"|loss_watchdog_.*"
)
_NOT_QUITE_ADAMW = re.compile(r"galore|apollo|schedule_free|adopt|stable|4bit")
_ADAM_EPSILON = 1e-8  # orch's AdamW always has this value.
_QUANTISED_NAME = re.compile(r"(?<![a-z])(gptq|awq|aqlm|hqq|eetq|gguf|exl[23])(?![a-z])", re.IGNORECASE)
# Held-out data must agree with the training data in these keys of a source.
_LAYOUT_KEYS = ("subset", "prompt", "completion", "rejected", "text")
_USUAL_COLUMNS = {"prompt": "instruction", "completion": "output"}
_SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
}


class _Dumper(yaml.SafeDumper):
    """Writes a string of several lines as a YAML block."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


@dataclass
class Conversion:
    """Records which keys of the imported file became which recipe keys, and what happened to the others."""

    unconverted: dict[str, Any]  # These settings of the imported file are not yet converted.
    file: Path
    gpus: int | None = None  # The other tool ran on this many GPUs, if that is known.
    # This maps each dotted recipe key to its value, and to a comment that says where the value came from.
    settings: dict[str, tuple[Any, str]] = field(default_factory=dict)
    # These are the data sets, as entries of `data.mix`.
    sources: list[dict[str, Any]] = field(default_factory=list)
    extra_files: dict[str, bytes] = field(default_factory=dict)  # These files are written beside the recipe.
    notes: list[str] = field(default_factory=list)  # These notes say what orch does differently.
    left_out: list[str] = field(default_factory=list)  # These keys were not carried over.
    refusals: list[str] = field(default_factory=list)  # Any of these reasons stops the import.
    # This is a number of rows to hold out, and the key that gave it. It becomes a share once the data is measured.
    held_out_rows: tuple[int, str] | None = None

    def take(self, key: str, default: Any = None) -> Any:
        """Returns the value of an imported key, and marks the key as converted."""
        value = self.unconverted.pop(key, None)
        return default if value is None else value

    def set(self, key: str, value: Any, origin: str) -> None:
        """Sets a recipe key, unless the value is None. `origin` becomes the comment beside it."""
        if value is not None:
            self.settings[key] = value, origin

    def carry(self, imported_key: str, recipe_key: str, default: Any = None) -> None:
        """Copies an imported key's value to a recipe key. `default` is the other tool's default."""
        origin = imported_key if self.unconverted.get(imported_key) is not None else f"the default of {imported_key}"
        self.set(recipe_key, self.take(imported_key, default), origin)

    def refuse(self, key: str, why: str) -> None:
        self.refusals.append(f"{key}: {why}")

    def refuse_if_set(self, *keys: str) -> None:
        for key in keys:
            if self.take(key):
                self.refuse(key, "orch does not have it.")

    def resolve_path(self, location: str, *folders: Path) -> str:
        """Returns the absolute path of a location if it exists, and otherwise the location as it is.

        The other tools read a path from the folder where they were started, which is often above the config file.
        """
        bases = (*folders, Path.cwd(), *self.file.resolve().parents[:3])
        existing = next((path for folder in bases if (path := folder / Path(location).expanduser()).exists()), None)
        return str(existing.resolve()) if existing and "://" not in location else location

    def convert_model(self, key: str) -> None:
        """Sets the model, and refuses a quantised one. A folder's config tells that, and on the hub the name does."""
        self.set("model", model := self.resolve_path(self.take(key)), key)
        saved_as = match[0] if (match := _QUANTISED_NAME.search(Path(model).name)) else None
        if Path(model).is_dir():
            with suppress(OrchError):
                saved_as = quantisation(read_settings(model, None) or {})
        if saved_as not in (None, BNB_4BIT, *DEQUANTISED_FORMATS):
            self.refuse(key, f"orch cannot train weights that are saved in {saved_as}. Name the original model.")

    def columns(self, where: str, **parts: str | None) -> dict[str, str | None]:
        """Returns a source's `prompt` and `completion`, and refuses other columns that orch would not recognise.

        orch reads a named prompt column without the input column, so the prompt is left unnamed if there is an input.
        """
        named = {"prompt": None if parts.get("input") else parts.get("prompt"), "completion": parts.get("completion")}
        for part, column in parts.items():
            if column and not (named.get(part) or _is_read_as(part, column)):
                self.refuse(where, f"rename the column {column} to {_USUAL_COLUMNS.get(part, part)}.")
        return named

    def convert_batch(self, per_gpu_key: str, default: int, gpus_per_replica: int = 1) -> None:
        """Sets the global batch size. `gpus_per_replica` GPUs work together on the same sequences."""
        accumulation_key, gpus = "gradient_accumulation_steps", self.gpus or gpus_per_replica
        size, accumulation_steps = int(self.take(per_gpu_key, default)), int(self.take(accumulation_key, 1))
        if gpus % gpus_per_replica:
            self.refuse("--gpus", f"the file uses GPUs in groups of {gpus_per_replica}, which {gpus} do not make.")
        origin = f"{per_gpu_key} {size} x {accumulation_key} {accumulation_steps} x GPUs {gpus}"
        self.set(
            "train.batch_size",
            size * accumulation_steps * gpus // gpus_per_replica,
            origin + f" / {gpus_per_replica} that share" * (gpus_per_replica > 1),
        )
        if not self.gpus:
            machine = "one GPU" if gpus == 1 else f"{gpus} GPUs"
            self.notes.append(
                f"The global batch is {size * accumulation_steps}, as on {machine}. "
                "If you used more, say so with --gpus N."
            )

    def convert_length(self, epochs_key: str, default: float) -> float:
        """Sets the run's steps or epochs. Returns the imported number of epochs, even if the steps overrule it."""
        count = float(self.unconverted.get(epochs_key) or default)
        if int(self.unconverted.get("max_steps") or 0) > 0:
            self.take(epochs_key)
            self.carry("max_steps", "train.steps")
        else:
            self.take("max_steps")
            self.carry(epochs_key, "train.epochs", default)
        return count

    def convert_schedule(self, key: str, default: str) -> None:
        """Sets the learning rate's schedule, minimum and warm-up."""
        if (name := self.take(key, default)) not in _SCHEDULES:
            self.refuse(key, f"orch has the schedules cosine, linear and constant, and not {name}.")
        self.set("train.schedule", _SCHEDULES.get(name), key)
        self._convert_min_rate(name)
        steps, ratio = self.take("warmup_steps"), self.take("warmup_ratio")
        # transformers reads `warmup_steps` below 1 as a share of the run.
        if steps and float(steps) < 1:
            steps, ratio = None, steps
        if name == "constant" or steps or not ratio:
            self.set("train.warmup_steps", 0 if name == "constant" else steps or 0, "warmup_steps")
        else:
            self.set("train.warmup_ratio", ratio, "warmup_ratio")

    def _convert_min_rate(self, schedule: str) -> None:
        """Sets the minimum learning rate.

        Call it after the rate is set, since the minimum may be a share of the rate.
        """
        given = self.take(key := "lr_scheduler_kwargs", {})
        options, lowest, share = dict(json.loads(given) if isinstance(given, str) else given), None, None
        if schedule == "cosine_with_min_lr":
            lowest, share = options.pop("min_lr", None), options.pop("min_lr_rate", None)
        if options:
            self.refuse(key, f"orch does not have {next(iter(options))} for the schedule {schedule}.")
        # axolotl ignores this key under other schedules.
        if (ratio := self.take("cosine_min_lr_ratio")) and schedule == "cosine":
            share, key = ratio, "cosine_min_lr_ratio"
        if share and float(share) == 1:
            self.set("train.schedule", "constant", f"{key}: 1")
        elif share:
            self.set(
                "train.min_learning_rate",
                float(f"{float(share) * float(self._recipe_value('train.learning_rate')):g}"),
                key,
            )
        elif lowest:
            self.set("train.min_learning_rate", lowest, key)

    def _recipe_value(self, key: str) -> Any:
        return self.settings.get(key, (None,))[0]

    def convert_precision(self) -> None:
        if self.take("fp8"):
            self.set("train.precision", "fp8", "fp8")

    def convert_optimizer(self, key: str) -> None:
        if "adamw" not in (name := str(self.take(key, "adamw"))) or _NOT_QUITE_ADAMW.search(name):
            self.refuse(key, f"orch trains with AdamW, and not with {name}.")
        elif "8bit" in name:
            self.set("train.optimizer", "adamw8bit", f"{key}: {name}")
        if float(self.take("adam_epsilon", _ADAM_EPSILON)) != _ADAM_EPSILON:
            self.refuse("adam_epsilon", f"orch's AdamW has {_ADAM_EPSILON:g}.")
        self.carry("adam_beta1", "train.adam_beta1")
        self.carry("adam_beta2", "train.adam_beta2")
        self.refuse_if_set("optim_args", "neftune_noise_alpha")
        self.carry("weight_decay", "train.weight_decay")
        self.carry("max_grad_norm", "train.max_grad_norm")
        self.carry("seed", "train.seed")

    def convert_intervals(self, patience_key: str, epochs: float) -> None:
        """Sets when to save, evaluate and stop early.

        Call it after the run's length and its data are converted. `epochs` is the result of `convert_length`.
        """
        steps, per_epoch, key = self._interval("save", "saves_per_epoch", epochs)
        self.set("checkpoint.every_steps", steps or (per_epoch and "auto"), key if steps else "as spot machines need")
        self.set("checkpoint.every_epoch", per_epoch and True, key)
        if (per_epoch or 0) > 1:
            self.notes.append(f"{key}: it saves at each epoch's end, and between as often as pays.")
        self.carry("save_total_limit", "checkpoint.keep")
        if self.held_out_rows or self.settings.keys() & {"data.eval_fraction", "data.eval_path"}:
            steps, per_epoch, key = self._interval("eval", "evals_per_epoch", epochs)
            self.set("train.eval_every_steps", steps, key)
            self.set("train.evals_per_epoch", per_epoch, key)
            self.carry(patience_key, "train.early_stop")
            if self.take("load_best_model_at_end") and not self._recipe_value("train.early_stop"):
                self.set("train.early_stop", 10**9, "load_best_model_at_end: it never stops, and gives the best")

    def _interval(self, action: str, per_epoch_key: str, epochs: float) -> tuple[int | None, float | None, str]:
        """Reads how often to "save" or to "eval". A number of steps below 1 is a share of the run.

        Returns the interval in steps, the number of times in an epoch (at most one of the two), and the imported key.
        """
        key, total = f"{action}_steps", self._recipe_value("train.steps")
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
        by_epoch = [name for name in self.unconverted if re.fullmatch(rf"{action}(uation)?_strategy", str(name))]
        return (None, 1, by_epoch[0]) if by_epoch and self.take(by_epoch[0]) == "epoch" else (None, None, key)

    def convert_held_out(self, key: str) -> None:
        """Converts the size of the validation set, which is a share if it is below 1 and otherwise a number of rows."""
        if 0 < float(self.unconverted.get(key) or 0) < 1:
            self.carry(key, "data.eval_fraction")
        elif float(self.unconverted.get(key) or 0) >= 1:
            self.held_out_rows = int(self.take(key)), key

    def convert_eval_source(self, key: str, source: dict[str, Any]) -> None:
        """Sets `data.eval_path`.

        By default the other tools read a hub's `train` split, and orch its validation split.
        """
        if any(source.get(part) != first.get(part) for first in self.sources[:1] for part in _LAYOUT_KEYS):
            self.left_out.append(f"{key}, whose subset or columns are not the trained data's")
            return
        usual = "train" if hub.is_hub_id(source["path"]) else None
        self.set("data.eval_path", source["path"], key)
        self.set("data.eval_split", source.get("split", usual), "")
        if source.get("max_rows"):
            self.left_out.append(f"the slice of {key}")

    def account_for_the_rest(self) -> None:
        """Puts each remaining key in a note if orch has its own way for it, and otherwise among the keys left out."""
        rest = [str(key) for key, value in self.unconverted.items() if value not in (None, False, "", [], {})]
        for pattern, text in (
            (_PERFORMANCE_KEYS, "The plan chooses these"),
            (_OUTPUT_KEYS, "The store takes the place of"),
        ):
            if matching := list(filter(pattern.fullmatch, rest)):
                self.notes.append(f"{text}: {', '.join(matching)}.")
                rest = [key for key in rest if key not in matching]
        self.left_out += rest

    def to_yaml(self, heading: str) -> str:
        """Returns the recipe as YAML, under a comment with the heading and the notes."""
        notes = [
            heading,
            *self.notes,
            *([f"Not carried over: {', '.join(self.left_out)}."] if self.left_out else []),
        ]
        lines = [f"# {line}" for note in notes for line in textwrap.wrap(note, 110)]
        by_section: dict[str, list[str]] = {}
        for key, (value, origin) in self.settings.items():
            section, _, leaf = key.rpartition(".")
            first, *more = yaml.dump(
                {leaf: value}, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=10**6
            ).splitlines()
            by_section.setdefault(section, []).extend(
                [f"{first:<34}  # {' '.join(origin.split())}" if origin else first, *more]
            )
        for section, section_lines in sorted(by_section.items(), key=lambda item: bool(item[0])):
            lines += ["", f"{section}:", *(f"  {line}" for line in section_lines)] if section else ["", *section_lines]
        return "\n".join(lines) + "\n"


def _is_read_as(part: str, column: str) -> bool:
    row = Row("", dict.fromkeys((_USUAL_COLUMNS | {part: column}).values(), "text"))
    try:
        return shape_of(row, DataSource(path="-")).columns.get(part) == column
    except InputError:
        return False
