"""Convert an axolotl config to a recipe. Keys that the config leaves out take axolotl's defaults."""

import re
from typing import Any

from orchestrator.data.rows.conversations import ROLES
from orchestrator.data.rows.shapes import is_named_for_messages
from orchestrator.scaffold.importing.conversion import Conversion

_TEMPLATE_FILE = "chat_template.jinja"
_SPLIT = re.compile(r"(?P<name>\w+)(\[:(?P<rows>\d+)\])?")
# With these types of data set, axolotl writes a prompt of its own instead of using the chat template.
_TYPES_WITH_OWN_PROMPT = re.compile(r"alpaca|gpteacher|oasst|(chatml|llama3|zephyr|user_defined)(\.\w+)?")
_KNOWN_TYPES = re.compile(rf"{_TYPES_WITH_OWN_PROMPT.pattern}|chat_template(\.\w+)?|sharegpt|pretrain|completion")
_PLUGINS_THAT_CHANGE_NOTHING = re.compile(
    r".*\.(Liger|CutCrossEntropy|Kernels|ExpertParallel|ContextParallel|FlaSm120Shim|LMEval|SwanLab)Plugin"
)
# These keys of a data set select or change some of its rows or turns, which orch cannot do.
_ROW_FILTER_KEYS = ("shards", "skip", "drop_system_message", "input_transform", "message_field_training_detail")
_PLACEHOLDER = re.compile(r"\{(instruction|input|prompt|system|chosen|rejected)\}")


def convert(conversion: Conversion) -> None:
    conversion.convert_model("base_model")
    conversion.carry("revision_of_model", "revision")
    conversion.carry("tokenizer_config", "tokenizer")
    _convert_method(conversion)
    if (objective := conversion.take("rl")) not in (None, "dpo"):
        conversion.refuse(
            "rl", f"only dpo is imported, and not {objective}. `orch init --objective` starts a recipe for kto or grpo."
        )
    elif objective:
        conversion.set("objective", "dpo", "rl")
        conversion.unconverted["trl.beta"] = (conversion.unconverted.get("trl") or {}).pop("beta", None)
        conversion.carry(next(filter(conversion.unconverted.get, ("trl.beta", "rl_beta")), "dpo_beta"), "dpo.beta")
        if (loss := conversion.take("dpo_loss_type", "sigmoid")) not in ("sigmoid", ["sigmoid"]):
            conversion.refuse("dpo_loss_type", f"only the sigmoid loss is imported, and not {loss}. See dpo.loss.")
    _convert_data(conversion)
    # axolotl's releases read this key in different ways.
    if conversion.take("batch_size"):
        conversion.refuse("batch_size", "give micro_batch_size and gradient_accumulation_steps in its place.")
    context_parallel = conversion.take("context_parallel_size", conversion.take("sequence_parallel_degree", 1))
    conversion.convert_batch(
        "micro_batch_size",
        1,
        gpus_per_replica=int(context_parallel or 1) * int(conversion.take("tensor_parallel_size") or 1),
    )
    epochs = conversion.convert_length("num_epochs", 1)
    conversion.carry("learning_rate", "train.learning_rate")
    if conversion.unconverted.get("warmup_steps") is None and conversion.unconverted.get("warmup_ratio") is None:
        conversion.unconverted["warmup_ratio"] = 0.03
        conversion.notes.append("The warm-up is axolotl's default, 3%, without its limit of 100 steps.")
    conversion.convert_schedule("lr_scheduler", "cosine")
    conversion.convert_optimizer("optimizer")
    conversion.convert_precision()
    conversion.convert_intervals("early_stopping_patience", epochs)
    if project := conversion.take("wandb_project"):
        conversion.set("trackers", ["wandb"], "wandb_project")
        conversion.set("env", {"WANDB_PROJECT": project}, "")
    conversion.refuse_if_set(
        *("train_on_inputs", "reward_model", "process_reward_model", "unfrozen_parameters", "relora", "relora_steps"),
        *("lisa_n_layers", "kd_trainer", "qat", "peft_layers_to_transform", "lora_target_parameters", "processor_type"),
        *("dpo_label_smoothing", "dpo_use_weighting", "rpo_alpha", "overrides_of_model_config", "model_config"),
        *(
            "use_dft",
            "use_eaft",
            "liger_use_token_scaling",
            "dpo_ld_alpha",
            "diffusion_lm",
            "trainer_cls",
            "reinit_weights",
        ),
        *(
            "peft",
            "peft_layer_replication",
            "lora_rank_pattern",
            "lora_alpha_pattern",
            "loraplus_lr_ratio",
            "lr_groups",
        ),
        *("default_system_message", "chat_template_kwargs", "added_tokens_overrides", "dataset_exact_deduplication"),
        *("dataset_shard_num", "s2_attention", "use_pose", "scaling_softmax", "use_onebitllms"),
        *("gptq", "cosine_constant_lr_ratio", "lr_quadratic_warmup", "embedding_lr", "embedding_lr_scale"),
        *("curriculum_sampling", "min_sample_len"),
    )
    for plugin in conversion.unconverted.get("plugins") or ():
        if not _PLUGINS_THAT_CHANGE_NOTHING.fullmatch(plugin):
            conversion.refuse("plugins", f"{plugin} may change what is trained, and orch does not have it.")


def _convert_method(conversion: Conversion) -> None:
    adapter, in_4_bits = conversion.take("adapter"), conversion.take("load_in_4bit")
    if adapter not in (None, "lora", "qlora"):
        conversion.refuse("adapter", f"orch has lora and qlora, and not {adapter}.")
    conversion.set(
        "method", "full" if not adapter else "qlora" if in_4_bits or adapter == "qlora" else "lora", "adapter"
    )
    if conversion.take("load_in_8bit"):
        conversion.notes.append("load_in_8bit: the frozen base has 16 bits here. `method: qlora` gives it 4.")
    if not adapter:
        return
    if start_adapter := conversion.take("lora_model_dir"):
        conversion.set("start.adapter", conversion.resolve_path(start_adapter), "lora_model_dir")
    conversion.carry("lora_r", "lora.rank")
    conversion.carry("lora_alpha", "lora.alpha")
    conversion.carry("lora_dropout", "lora.dropout", 0)
    conversion.carry("peft_use_dora", "lora.use_dora")
    conversion.carry("peft_use_rslora", "lora.use_rslora")
    targets = conversion.take("lora_target_modules")
    if conversion.take("lora_target_linear"):
        if re.search("embed|lm_head", str(targets)):
            conversion.refuse(
                "lora_target_linear", "it leaves out the embeddings here. List every module, and unset it."
            )
    elif isinstance(targets, list):
        conversion.set("lora.targets", targets, "lora_target_modules")
    elif targets not in ("all-linear", "all"):
        conversion.refuse("lora_target_modules", "give a list of names, or set lora_target_linear.")
    if "lora.targets" not in conversion.settings and not start_adapter:
        conversion.set("lora.experts", False, "axolotl adapts only linear layers")
    if (initialisation := conversion.take("peft_init_lora_weights", True)) is not True:
        conversion.refuse(
            "peft_init_lora_weights", f"orch begins an adapter in the usual way, and not by {initialisation}."
        )
    if whole_modules := conversion.take("lora_modules_to_save"):
        if set(whole_modules) <= {"embed_tokens", "lm_head"}:
            conversion.notes.append("lora_modules_to_save: only the rows of new and untrained tokens learn here.")
        else:
            conversion.refuse("lora_modules_to_save", "orch trains no whole module beside an adapter.")


def _convert_data(conversion: Conversion) -> None:
    entries, pretraining = conversion.take("datasets", []), conversion.take("pretraining_dataset")
    if isinstance(pretraining, list) and len(pretraining) > 1:
        conversion.refuse("pretraining_dataset", "axolotl reads only the first of these. Keep one.")
    if pretraining:
        entries = [
            {"type": "completion"} | ({"path": dataset} if isinstance(dataset, str) else dataset)
            for dataset in ([pretraining] if isinstance(pretraining, str) else pretraining)
        ]
    conversion.sources += [_convert_source(conversion, dict(entry)) for entry in entries]
    conversion.take("train_on_eos")
    conversion.carry("sequence_len", "data.seq_len", 512)
    conversion.carry("sample_packing", "data.pack", False)
    conversion.carry("tokens", "data.add_tokens")
    conversion.convert_held_out("val_set_size")
    if len(conversion.unconverted.get("test_datasets") or ()) == 1:
        conversion.convert_eval_source(
            "test_datasets", _convert_source(conversion, dict(conversion.take("test_datasets")[0]))
        )
    name, source = conversion.take("chat_template", "tokenizer_default"), conversion.take("chat_template_jinja")
    if source:
        is_file = str(source).endswith((".jinja", ".j2"))
        conversion.extra_files |= {} if is_file else {_TEMPLATE_FILE: source.encode()}
        conversion.set(
            "data.chat_template", conversion.resolve_path(source) if is_file else _TEMPLATE_FILE, "chat_template_jinja"
        )
    elif not name.startswith("tokenizer_default"):
        conversion.notes.append(f"chat_template {name}: the tokenizer's own is used. data.chat_template names another.")
    if not pretraining and conversion.take("excess_length_strategy") != "truncate":
        conversion.notes.append("A row over sequence_len is cut short here, and not dropped. `orch data` counts those.")
    # orch pads with no token, so this key changes nothing.
    if set(conversion.unconverted.get("special_tokens") or ()) == {"pad_token"}:
        conversion.take("special_tokens")


def _convert_source(conversion: Conversion, entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the entry of `data.mix` for one of axolotl's `datasets`."""
    path, kind = entry.pop("path"), entry.pop("type", None) or ""
    where = f"datasets, {path}"
    if files := entry.pop("data_files", None):
        files = [files] if isinstance(files, str) else files
        if path in ("json", "csv", "parquet", "text") and len(files) == 1:
            path = files[0]
        else:
            conversion.refuse(where, "orch takes a whole data set or one file, and not data_files.")
    source = {
        "path": conversion.resolve_path(path),
        "subset": entry.pop("name", None),
        "revision": entry.pop("revision", None),
    }
    if split := _SPLIT.fullmatch(str(entry.pop("split", None) or entry.pop("train_on_split", None) or "train")):
        source |= {
            "split": split["name"] if split["name"] != "train" else None,
            "max_rows": split["rows"] and int(split["rows"]),
        }
    else:
        conversion.refuse(where, "orch takes a split or its first rows, like train[:1000], and no other slice.")
    if isinstance(kind, dict):
        entry |= _custom_format_columns(conversion, where, kind)
    elif kind and not _KNOWN_TYPES.fullmatch(kind):
        conversion.refuse(where, f"orch does not know the type {kind}.")
    if isinstance(kind, dict) or _TYPES_WITH_OWN_PROMPT.fullmatch(kind):
        name = "of your own" if isinstance(kind, dict) else kind
        conversion.notes.append(f"type {name}: its rows are put in the model's chat template, and not in that prompt.")
    if kind in ("completion", "pretrain"):
        source["text"] = entry.pop("field", None) or entry.pop("text_column", None) or "text"
    if not is_named_for_messages(column := entry.pop("field_messages", "messages")):
        conversion.refuse(where, f"rename the column {column} to messages.")
    if (ends := entry.pop("train_on_eos", None) or conversion.unconverted.get("train_on_eos") or "turn") != "turn":
        conversion.refuse(where, f"orch trains the end of each trained turn, and not train_on_eos: {ends}.")
    if entry.pop("roles_to_train", ["assistant"]) not in (
        ["assistant"],
        ["gpt"],
        ["gpt", "assistant"],
        ["assistant", "gpt"],
    ):
        conversion.refuse(where, "orch trains only the assistant's turns.")
    if (entry.pop("weight", None) or 1) < 1:
        conversion.refuse(where, "orch takes the first rows, like train[:1000], and no share of them by weight.")
    for key in filter(entry.get, _ROW_FILTER_KEYS):
        conversion.refuse(where, f"orch does not have {key}.")
    source["rejected"] = entry.pop("field_rejected", None)
    source |= conversion.columns(
        where,
        prompt=entry.pop("field_instruction", None) or entry.pop("field_prompt", None),
        completion=entry.pop("field_output", None) or entry.pop("field_chosen", None),
        **{part: entry.pop(f"field_{part}", None) for part in ("input", "system", "tools")},
    )
    _check_messages(conversion, where, entry)
    conversion.left_out += [f"{key} of {path}" for key, value in entry.items() if value and key != "ds_type"]
    return {key: value for key, value in source.items() if value}


def _custom_format_columns(conversion: Conversion, where: str, kind: dict[str, Any]) -> dict[str, Any]:
    """Checks a user-defined prompt format, and returns the `field_*` keys that name its columns."""
    texts = [text for key, text in kind.items() if text and (key.endswith("format") or key == "system_prompt")]
    if any(_PLACEHOLDER.sub("", text).strip() for text in texts):
        conversion.refuse(
            where, "orch adds no words of its own to a prompt. Put them in the rows, or in data.chat_template."
        )
    columns = {key: value for key, value in kind.items() if key.startswith("field") and value}
    if (layout := kind.get("format")) and "{input}" not in layout:
        return {"field_instruction": "instruction"} | columns | {"field_input": None}
    return ({"field_input": "input"} if layout or columns.get("field_instruction") == "instruction" else {}) | columns


def _check_messages(conversion: Conversion, where: str, entry: dict[str, Any]) -> None:
    """Refuses mappings of a message's keys or roles. orch reads those by their names, and cannot be told otherwise."""
    keys = entry.pop("message_property_mappings", None) or {}
    for part, usual in (("role", ("role", "from")), ("content", ("content", "value", "text"))):
        if (key := entry.pop(f"message_field_{part}", None) or keys.get(part, part)) not in usual:
            conversion.refuse(where, f"rename the key {key} of its messages to {part}.")
    for role, speakers in (entry.pop("roles", None) or {}).items():
        if misread := [name for name in speakers if ROLES.get(name.lower(), role) != ROLES.get(role, role)]:
            conversion.refuse(where, f"rename the role {misread[0]} to {role} in its messages.")
