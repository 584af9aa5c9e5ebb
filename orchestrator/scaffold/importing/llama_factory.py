"""Convert a LLaMA-Factory config to a recipe. Keys that the config leaves out take LLaMA-Factory's defaults.

The config names its data sets, and a dataset_info.json says where they are and which columns they have.
"""

import json
import re
from pathlib import Path
from typing import Any

from orchestrator.data.rows.shapes import is_named_for_messages
from orchestrator.messages.errors import InputError
from orchestrator.scaffold.importing.conversion import Conversion
from orchestrator.text.decoding import read_text

_MAX_INFO_BYTES = 10_000_000


def convert(conversion: Conversion) -> None:
    if not conversion.unconverted.get("dataset"):
        raise InputError(
            f"{conversion.file} names no dataset, so it trains nothing. Import the file that you train with."
        )
    conversion.convert_model("model_name_or_path")
    conversion.carry("model_revision", "revision")
    if (stage := conversion.take("stage", "sft")) not in ("sft", "pt", "dpo"):
        conversion.refuse("stage", f"only sft, pt and dpo are imported, and not {stage}.")
    _convert_method(conversion, stage)
    if stage == "dpo":
        conversion.set("objective", "dpo", "stage")
        conversion.carry("pref_beta", "dpo.beta")
        if (loss := conversion.take("pref_loss", "sigmoid")) != "sigmoid":
            conversion.refuse("pref_loss", f"only the sigmoid loss is imported, and not {loss}. See dpo.loss.")
    _convert_data(conversion, stage)
    workers = conversion.take("ray_num_workers")
    conversion.gpus = conversion.gpus or workers
    conversion.convert_batch("per_device_train_batch_size", 8)
    epochs = conversion.convert_length("num_train_epochs", 3)
    conversion.carry("learning_rate", "train.learning_rate", 5e-5)
    conversion.convert_schedule("lr_scheduler_type", "linear")
    conversion.convert_optimizer("optim")
    conversion.convert_precision()
    # In transformers the strategy overrules the steps. `convert_intervals` follows axolotl, where the steps win.
    for action in ("save", "eval"):
        if conversion.unconverted.get(f"{action}_strategy") == "epoch":
            conversion.take(f"{action}_steps")
    conversion.convert_intervals("early_stopping_steps", epochs)
    if conversion.unconverted.get("report_to") in ("wandb", "tensorboard"):
        conversion.carry("report_to", "trackers")
    conversion.refuse_if_set(
        *("train_on_prompt", "mask_history", "train_from_scratch", "use_galore", "use_apollo", "use_badam", "use_muon"),
        *(
            "use_adam_mini",
            "use_llama_pro",
            "pissa_init",
            "loraplus_lr_ratio",
            "additional_target",
            "create_new_adapter",
        ),
        *("pref_ftx", "dpo_label_smoothing", "ref_model", "default_system", "rope_scaling", "mixture_of_depths"),
        *("use_dft_loss", "use_asft_loss", "use_eaft_loss", "label_smoothing_factor", "pref_bco_weight", "ld_alpha"),
        *("ref_model_adapters", "tokenized_path", "freeze_language_model", "shift_attn", "new_special_tokens_config"),
        "disable_shuffling",
    )
    if conversion.take("enable_thinking") is False:
        conversion.refuse(
            "enable_thinking", "there it takes the reasoning out of the rows. Do that in them, and unset it."
        )


def _convert_method(conversion: Conversion, stage: str) -> None:
    kind, bits = conversion.take("finetuning_type", "lora"), conversion.take("quantization_bit")
    if kind not in ("lora", "full"):
        conversion.refuse("finetuning_type", f"orch has lora and full, and not {kind}.")
    conversion.set("method", "qlora" if kind == "lora" and bits == 4 else kind, "finetuning_type")
    if bits not in (None, 4) or conversion.take("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
        conversion.notes.append("quantization: a frozen base has bitsandbytes' 4 bits here, under qlora, or else 16.")
    if start_adapter := conversion.take("adapter_name_or_path"):
        if stage == "dpo":
            conversion.refuse(
                "adapter_name_or_path", "there DPO's reference is the bare base, and here it has the adapter."
            )
        if "," in start_adapter:
            conversion.refuse("adapter_name_or_path", "orch goes on from one adapter.")
        conversion.set("start.adapter", conversion.resolve_path(start_adapter), "adapter_name_or_path")
    elif kind == "lora":
        conversion.carry("lora_rank", "lora.rank", 8)
        conversion.carry("lora_alpha", "lora.alpha", 2 * int(conversion.settings["lora.rank"][0]))
        conversion.carry("lora_dropout", "lora.dropout", 0)
        conversion.carry("use_dora", "lora.use_dora")
        conversion.carry("use_rslora", "lora.use_rslora")
        if (targets := _names(conversion.take("lora_target", "all"))) != ["all"]:
            conversion.set("lora.targets", targets, "lora_target")
        else:
            conversion.set("lora.experts", False, "LLaMA-Factory adapts only linear layers")


def _convert_data(conversion: Conversion, stage: str) -> None:
    folder = Path(conversion.resolve_path(conversion.take("dataset_dir", "data")))
    if re.match("REMOTE:|ONLINE$", str(folder)):
        raise InputError(f"orch reads dataset_info.json from a folder, and not from {folder}. Name one in dataset_dir.")
    try:
        dataset_info = json.loads(read_text(folder / "dataset_info.json", "the list of data sets", _MAX_INFO_BYTES))
    except (InputError, ValueError) as error:
        raise InputError(
            f"{error} Run this where you run LLaMA-Factory, or set dataset_dir in {conversion.file}."
        ) from error
    conversion.sources += [
        _convert_source(conversion, folder, name, dataset_info, stage)
        for name in _names(conversion.take("dataset", ""))
    ]
    if conversion.take("mix_strategy", "concat") != "concat":
        for source, share in zip(conversion.sources, _names(conversion.take("interleave_probs", "")), strict=True):
            source["weight"] = float(share)
        conversion.notes.append("mix_strategy: the sources keep their shares, and an epoch is as long as all of them.")
    conversion.carry("cutoff_len", "data.seq_len", 2048)
    conversion.unconverted |= {"packing": True} if conversion.unconverted.get("neat_packing") else {}
    conversion.carry("packing", "data.pack", stage == "pt")
    conversion.carry("max_samples", "data.max_rows")
    conversion.convert_held_out("val_size")
    if tokens := [token for key in ("add_tokens", "add_special_tokens") for token in _names(conversion.take(key, ""))]:
        conversion.set("data.add_tokens", tokens, "add_tokens")
    if len(names := _names(conversion.unconverted.get("eval_dataset") or "")) == 1:
        conversion.take("eval_dataset")
        conversion.convert_eval_source(
            "eval_dataset", _convert_source(conversion, folder, names[0], dataset_info, stage)
        )
    if (template := conversion.take("template")) and stage != "pt":
        conversion.notes.append(f"template {template}: the tokenizer's own is used. data.chat_template names another.")


def _convert_source(
    conversion: Conversion, folder: Path, name: str, dataset_info: dict[str, Any], stage: str
) -> dict[str, Any]:
    """Returns the entry of `data.mix` for the data set that has this name in dataset_info.json."""
    entry, where = dataset_info.get(name) or {}, f"dataset {name}"
    if not (path := entry.get("hf_hub_url") or (entry.get("file_name") and str(folder / entry["file_name"]))):
        conversion.refuse(where, f"{folder}/dataset_info.json gives it neither a file_name nor an hf_hub_url.")
    if others := [key for key in ("folder", "num_samples", "script_url") if entry.get(key)]:
        conversion.refuse(where, f"orch does not have {others[0]}.")
    columns = dict(entry.get("columns") or {})
    source = {"path": path or name, "subset": entry.get("subset"), "split": entry.get("split")}
    extra_columns = {part: columns.pop(part, None) for part in ("system", "tools")}
    if stage == "pt":
        source["text"] = columns.pop("prompt", "instruction")
    elif entry.get("formatting") in ("sharegpt", "openai"):
        if not is_named_for_messages(column := columns.pop("messages", "conversations")):
            conversion.refuse(where, f"rename the column {column} to messages.")
        conversion.columns(where, **extra_columns)
    else:
        if columns.pop("history", None):
            conversion.refuse(
                where, "orch does not train the answers in a column of history. Write the rows as messages."
            )
        prompt, query, response = (columns.pop(part, None) for part in ("prompt", "query", "response"))
        source |= conversion.columns(where, prompt=prompt, input=query, completion=response, **extra_columns)
    chosen, rejected = columns.pop("chosen", None), columns.pop("rejected", None)
    if stage == "dpo":
        source |= {"completion": chosen, "rejected": rejected}
    for part in filter(columns.get, columns):
        conversion.refuse(where, f"its column of {part} is not imported.")
    return {key: value for key, value in source.items() if value}


def _names(listed: Any) -> list[str]:
    """Returns the items of a list, or of a string that separates them with commas."""
    parts = listed if isinstance(listed, list) else str(listed).split(",")
    return [name for part in parts if (name := str(part).strip())]
