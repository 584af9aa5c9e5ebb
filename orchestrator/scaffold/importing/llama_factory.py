"""LLaMA-Factory's keys, with its defaults. Its data sets are named in a dataset_info.json."""

import json
import re
from pathlib import Path
from typing import Any

from orchestrator.data.rows.shapes import is_named_for_messages
from orchestrator.messages.errors import InputError
from orchestrator.scaffold.importing.conversion import Conversion
from orchestrator.text.decoding import read_text

_MAX_INFO_BYTES = 10_000_000


def convert(config: Conversion) -> None:
    if not config.theirs.get("dataset"):
        raise InputError(f"{config.file} names no dataset, so it trains nothing. Import the file that you train with.")
    config.model("model_name_or_path")
    config.carry("model_revision", "revision")
    if (stage := config.take("stage", "sft")) not in ("sft", "pt", "dpo"):
        config.refuse("stage", f"orch has sft, pt and dpo, and not {stage}.")
    _method(config, stage)
    if stage == "dpo":
        config.set("objective", "dpo", "stage")
        config.carry("pref_beta", "dpo.beta")
        if (loss := config.take("pref_loss", "sigmoid")) != "sigmoid":
            config.refuse("pref_loss", f"orch has the sigmoid loss, and not {loss}.")
    _data(config, stage)
    workers = config.take("ray_num_workers")
    config.gpus = config.gpus or workers
    config.batch("per_device_train_batch_size", 8)
    epochs = config.length("num_train_epochs", 3)
    config.carry("learning_rate", "train.learning_rate", 5e-5)
    config.schedule("lr_scheduler_type", "linear")
    config.optimizer("optim")
    config.precision()
    for what in ("save", "eval"):  # In transformers the strategy overrules the steps, and in axolotl they overrule it.
        if config.theirs.get(f"{what}_strategy") == "epoch":
            config.take(f"{what}_steps")
    config.intervals("early_stopping_steps", epochs)
    if config.theirs.get("report_to") in ("wandb", "tensorboard"):
        config.carry("report_to", "trackers")
    config.refuse_if_set(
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
    if config.take("enable_thinking") is False:
        config.refuse("enable_thinking", "there it takes the reasoning out of the rows. Do that in them, and unset it.")


def _method(config: Conversion, stage: str) -> None:
    kind, bits = config.take("finetuning_type", "lora"), config.take("quantization_bit")
    if kind not in ("lora", "full"):
        config.refuse("finetuning_type", f"orch has lora and full, and not {kind}.")
    config.set("method", "qlora" if kind == "lora" and bits == 4 else kind, "finetuning_type")
    if bits not in (None, 4) or config.take("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
        config.replaced.append("quantization: a frozen base has bitsandbytes' 4 bits here, under qlora, or else 16.")
    if earlier := config.take("adapter_name_or_path"):
        if stage == "dpo":
            config.refuse(
                "adapter_name_or_path", "there DPO's reference is the bare base, and here it has the adapter."
            )
        if "," in earlier:
            config.refuse("adapter_name_or_path", "orch goes on from one adapter.")
        config.set("start.adapter", config.place(earlier), "adapter_name_or_path")
    elif kind == "lora":
        config.carry("lora_rank", "lora.rank", 8)
        config.carry("lora_alpha", "lora.alpha", 2 * int(config.ours["lora.rank"][0]))
        config.carry("lora_dropout", "lora.dropout", 0)
        config.carry("use_dora", "lora.use_dora")
        config.carry("use_rslora", "lora.use_rslora")
        if (targets := _names(config.take("lora_target", "all"))) != ["all"]:
            config.set("lora.targets", targets, "lora_target")
        else:
            config.set("lora.experts", False, "LLaMA-Factory adapts only linear layers")


def _data(config: Conversion, stage: str) -> None:
    folder = Path(config.place(config.take("dataset_dir", "data")))
    if re.match("REMOTE:|ONLINE$", str(folder)):
        raise InputError(f"orch reads dataset_info.json from a folder, and not from {folder}. Name one in dataset_dir.")
    try:
        known = json.loads(read_text(folder / "dataset_info.json", "the list of data sets", _MAX_INFO_BYTES))
    except (InputError, ValueError) as error:
        raise InputError(
            f"{error} Run this where you run LLaMA-Factory, or set dataset_dir in {config.file}."
        ) from error
    config.sources += [_source(config, folder, name, known, stage) for name in _names(config.take("dataset", ""))]
    if config.take("mix_strategy", "concat") != "concat":
        for source, share in zip(config.sources, _names(config.take("interleave_probs", "")), strict=True):
            source["weight"] = float(share)
        config.replaced.append("mix_strategy: the sources keep their shares, and an epoch is as long as all of them.")
    config.carry("cutoff_len", "data.seq_len", 2048)
    config.theirs |= {"packing": True} if config.theirs.get("neat_packing") else {}
    config.carry("packing", "data.pack", stage == "pt")
    config.carry("max_samples", "data.max_rows")
    config.held_out("val_size")
    if tokens := [token for key in ("add_tokens", "add_special_tokens") for token in _names(config.take(key, ""))]:
        config.set("data.add_tokens", tokens, "add_tokens")
    if len(names := _names(config.theirs.get("eval_dataset") or "")) == 1:
        config.take("eval_dataset")
        config.evaluate_on("eval_dataset", _source(config, folder, names[0], known, stage))
    if (template := config.take("template")) and stage != "pt":
        config.replaced.append(f"template {template}: the tokenizer's own is used. data.chat_template names another.")


def _source(config: Conversion, folder: Path, name: str, known: dict[str, Any], stage: str) -> dict[str, Any]:
    entry, where = known.get(name) or {}, f"dataset {name}"
    if not (path := entry.get("hf_hub_url") or (entry.get("file_name") and str(folder / entry["file_name"]))):
        config.refuse(where, f"{folder}/dataset_info.json gives it neither a file_name nor an hf_hub_url.")
    if others := [key for key in ("folder", "num_samples", "script_url") if entry.get(key)]:
        config.refuse(where, f"orch does not have {others[0]}.")
    columns = dict(entry.get("columns") or {})
    source = {"path": path or name, "subset": entry.get("subset"), "split": entry.get("split")}
    beside = {part: columns.pop(part, None) for part in ("system", "tools")}
    if stage == "pt":
        source["text"] = columns.pop("prompt", "instruction")
    elif entry.get("formatting") in ("sharegpt", "openai"):
        if not is_named_for_messages(column := columns.pop("messages", "conversations")):
            config.refuse(where, f"rename the column {column} to messages.")
        config.columns(where, **beside)
    else:
        if columns.pop("history", None):
            config.refuse(where, "orch does not train the answers in a column of history. Write the rows as messages.")
        prompt, query, response = (columns.pop(part, None) for part in ("prompt", "query", "response"))
        source |= config.columns(where, prompt=prompt, input=query, completion=response, **beside)
    chosen, rejected = columns.pop("chosen", None), columns.pop("rejected", None)
    if stage == "dpo":
        source |= {"completion": chosen, "rejected": rejected}
    for part in filter(columns.get, columns):
        config.refuse(where, f"orch trains on no {part}.")
    return {key: value for key, value in source.items() if value}


def _names(listed: Any) -> list[str]:
    parts = listed if isinstance(listed, list) else str(listed).split(",")
    return [name for part in parts if (name := str(part).strip())]
