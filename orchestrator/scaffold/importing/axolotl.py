"""axolotl's keys, with its defaults."""

import re
from typing import Any

from orchestrator.data.rows.conversations import ROLES
from orchestrator.data.rows.shapes import is_named_for_messages
from orchestrator.scaffold.importing.conversion import Conversion

_TEMPLATE_FILE = "chat_template.jinja"
_SPLIT = re.compile(r"(?P<name>\w+)(\[:(?P<rows>\d+)\])?")
_OWN_PROMPTS = re.compile(r"alpaca|gpteacher|oasst|(chatml|llama3|zephyr|user_defined)(\.\w+)?")
_KNOWN_TYPES = re.compile(rf"{_OWN_PROMPTS.pattern}|chat_template(\.\w+)?|sharegpt|pretrain|completion")
_PLUGINS_THAT_CHANGE_NOTHING = re.compile(
    r".*\.(Liger|CutCrossEntropy|Kernels|ExpertParallel|ContextParallel|FlaSm120Shim|LMEval|SwanLab)Plugin"
)
_OF_SOME_ROWS_OR_TURNS = ("shards", "skip", "drop_system_message", "input_transform", "message_field_training_detail")
_PLACEHOLDER = re.compile(r"\{(instruction|input|prompt|system|chosen|rejected)\}")


def convert(config: Conversion) -> None:
    config.model("base_model")
    config.carry("revision_of_model", "revision")
    config.carry("tokenizer_config", "tokenizer")
    _method(config)
    if (objective := config.take("rl")) not in (None, "dpo"):
        config.refuse("rl", f"orch has dpo, and not {objective}. Run that with a `command` of your own.")
    elif objective:
        config.set("objective", "dpo", "rl")
        config.theirs["trl.beta"] = (config.theirs.get("trl") or {}).pop("beta", None)
        config.carry(next(filter(config.theirs.get, ("trl.beta", "rl_beta")), "dpo_beta"), "dpo.beta")
        if (loss := config.take("dpo_loss_type", "sigmoid")) not in ("sigmoid", ["sigmoid"]):
            config.refuse("dpo_loss_type", f"orch has the sigmoid loss, and not {loss}.")
    _data(config)
    if config.take("batch_size"):  # Its releases read it in different ways.
        config.refuse("batch_size", "give micro_batch_size and gradient_accumulation_steps in its place.")
    along = config.take("context_parallel_size", config.take("sequence_parallel_degree", 1))
    config.batch("micro_batch_size", 1, sharing=int(along or 1) * int(config.take("tensor_parallel_size") or 1))
    epochs = config.length("num_epochs", 1)
    config.carry("learning_rate", "train.learning_rate")
    if config.theirs.get("warmup_steps") is None and config.theirs.get("warmup_ratio") is None:
        config.theirs["warmup_ratio"] = 0.03
        config.replaced.append("The warm-up is axolotl's default, 3%, without its limit of 100 steps.")
    config.schedule("lr_scheduler", "cosine")
    config.optimizer("optimizer")
    config.precision()
    config.intervals("early_stopping_patience", epochs)
    if project := config.take("wandb_project"):
        config.set("trackers", ["wandb"], "wandb_project")
        config.set("env", {"WANDB_PROJECT": project}, "")
    config.refuse_if_set(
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
    for plugin in config.theirs.get("plugins") or ():
        if not _PLUGINS_THAT_CHANGE_NOTHING.fullmatch(plugin):
            config.refuse("plugins", f"{plugin} may change what is trained, and orch does not have it.")


def _method(config: Conversion) -> None:
    adapter, in_4_bits = config.take("adapter"), config.take("load_in_4bit")
    if adapter not in (None, "lora", "qlora"):
        config.refuse("adapter", f"orch has lora and qlora, and not {adapter}.")
    config.set("method", "full" if not adapter else "qlora" if in_4_bits or adapter == "qlora" else "lora", "adapter")
    if config.take("load_in_8bit"):
        config.replaced.append("load_in_8bit: the frozen base has 16 bits here. `method: qlora` gives it 4.")
    if not adapter:
        return
    if earlier := config.take("lora_model_dir"):
        config.set("start.adapter", config.place(earlier), "lora_model_dir")
    config.carry("lora_r", "lora.rank")
    config.carry("lora_alpha", "lora.alpha")
    config.carry("lora_dropout", "lora.dropout", 0)
    config.carry("peft_use_dora", "lora.use_dora")
    config.carry("peft_use_rslora", "lora.use_rslora")
    targets = config.take("lora_target_modules")
    if config.take("lora_target_linear"):
        if re.search("embed|lm_head", str(targets)):
            config.refuse("lora_target_linear", "it leaves out the embeddings here. List every module, and unset it.")
    elif isinstance(targets, list):
        config.set("lora.targets", targets, "lora_target_modules")
    elif targets not in ("all-linear", "all"):
        config.refuse("lora_target_modules", "give a list of names, or set lora_target_linear.")
    if "lora.targets" not in config.ours and not earlier:
        config.set("lora.experts", False, "axolotl adapts only linear layers")
    if (begun := config.take("peft_init_lora_weights", True)) is not True:
        config.refuse("peft_init_lora_weights", f"orch begins an adapter in the usual way, and not by {begun}.")
    if whole := config.take("lora_modules_to_save"):
        if set(whole) <= {"embed_tokens", "lm_head"}:
            config.replaced.append("lora_modules_to_save: only the rows of new and untrained tokens learn here.")
        else:
            config.refuse("lora_modules_to_save", "orch trains no whole module beside an adapter.")


def _data(config: Conversion) -> None:
    entries, text = config.take("datasets", []), config.take("pretraining_dataset")
    if isinstance(text, list) and len(text) > 1:
        config.refuse("pretraining_dataset", "axolotl reads only the first of these. Keep one.")
    if text:
        entries = [
            {"type": "completion"} | ({"path": each} if isinstance(each, str) else each)
            for each in ([text] if isinstance(text, str) else text)
        ]
    config.sources += [_source(config, dict(entry)) for entry in entries]
    config.take("train_on_eos")
    config.carry("sequence_len", "data.seq_len", 512)
    config.carry("sample_packing", "data.pack", False)
    config.carry("tokens", "data.add_tokens")
    config.held_out("val_set_size")
    if len(config.theirs.get("test_datasets") or ()) == 1:
        config.evaluate_on("test_datasets", _source(config, dict(config.take("test_datasets")[0])))
    name, source = config.take("chat_template", "tokenizer_default"), config.take("chat_template_jinja")
    if source:
        is_file = str(source).endswith((".jinja", ".j2"))
        config.beside |= {} if is_file else {_TEMPLATE_FILE: source.encode()}
        config.set("data.chat_template", config.place(source) if is_file else _TEMPLATE_FILE, "chat_template_jinja")
    elif not name.startswith("tokenizer_default"):
        config.replaced.append(f"chat_template {name}: the tokenizer's own is used. data.chat_template names another.")
    if not text and config.take("excess_length_strategy") != "truncate":
        config.replaced.append("A row over sequence_len is cut short here, and not dropped. `orch data` counts those.")
    if set(config.theirs.get("special_tokens") or ()) == {"pad_token"}:  # Nothing is padded with a token here.
        config.take("special_tokens")


def _source(config: Conversion, entry: dict[str, Any]) -> dict[str, Any]:
    path, kind = entry.pop("path"), entry.pop("type", None) or ""
    where = f"datasets, {path}"
    if files := entry.pop("data_files", None):
        files = [files] if isinstance(files, str) else files
        if path in ("json", "csv", "parquet", "text") and len(files) == 1:
            path = files[0]
        else:
            config.refuse(where, "orch takes a whole data set or one file, and not data_files.")
    source = {"path": config.place(path), "subset": entry.pop("name", None), "revision": entry.pop("revision", None)}
    if split := _SPLIT.fullmatch(str(entry.pop("split", None) or entry.pop("train_on_split", None) or "train")):
        source |= {
            "split": split["name"] if split["name"] != "train" else None,
            "max_rows": split["rows"] and int(split["rows"]),
        }
    else:
        config.refuse(where, "orch takes a split or its first rows, like train[:1000], and no other slice.")
    if isinstance(kind, dict):
        entry |= _own_format(config, where, kind)
    elif kind and not _KNOWN_TYPES.fullmatch(kind):
        config.refuse(where, f"orch does not know the type {kind}.")
    if isinstance(kind, dict) or _OWN_PROMPTS.fullmatch(kind):
        name = "of your own" if isinstance(kind, dict) else kind
        config.replaced.append(f"type {name}: its rows are put in the model's chat template, and not in that prompt.")
    if kind in ("completion", "pretrain"):
        source["text"] = entry.pop("field", None) or entry.pop("text_column", None) or "text"
    if not is_named_for_messages(column := entry.pop("field_messages", "messages")):
        config.refuse(where, f"rename the column {column} to messages.")
    if (ends := entry.pop("train_on_eos", None) or config.theirs.get("train_on_eos") or "turn") != "turn":
        config.refuse(where, f"orch trains the end of each trained turn, and not train_on_eos: {ends}.")
    if entry.pop("roles_to_train", ["assistant"]) not in (
        ["assistant"],
        ["gpt"],
        ["gpt", "assistant"],
        ["assistant", "gpt"],
    ):
        config.refuse(where, "orch trains only the assistant's turns.")
    if (entry.pop("weight", None) or 1) < 1:
        config.refuse(where, "orch takes the first rows, like train[:1000], and no share of them by weight.")
    for key in filter(entry.get, _OF_SOME_ROWS_OR_TURNS):
        config.refuse(where, f"orch does not have {key}.")
    source["rejected"] = entry.pop("field_rejected", None)
    source |= config.columns(
        where,
        prompt=entry.pop("field_instruction", None) or entry.pop("field_prompt", None),
        completion=entry.pop("field_output", None) or entry.pop("field_chosen", None),
        **{part: entry.pop(f"field_{part}", None) for part in ("input", "system", "tools")},
    )
    _check_messages(config, where, entry)
    config.left_out += [f"{key} of {path}" for key, value in entry.items() if value and key != "ds_type"]
    return {key: value for key, value in source.items() if value}


def _own_format(config: Conversion, where: str, kind: dict[str, Any]) -> dict[str, Any]:
    """Returns its columns."""
    texts = [text for key, text in kind.items() if text and (key.endswith("format") or key == "system_prompt")]
    if any(_PLACEHOLDER.sub("", text).strip() for text in texts):
        config.refuse(
            where, "orch adds no words of its own to a prompt. Put them in the rows, or in data.chat_template."
        )
    columns = {key: value for key, value in kind.items() if key.startswith("field") and value}
    if (layout := kind.get("format")) and "{input}" not in layout:
        return {"field_instruction": "instruction"} | columns | {"field_input": None}
    return ({"field_input": "input"} if layout or columns.get("field_instruction") == "instruction" else {}) | columns


def _check_messages(config: Conversion, where: str, entry: dict[str, Any]) -> None:
    """A message's keys and speakers are read by their names here, so no mapping can give them another meaning."""
    keys = entry.pop("message_property_mappings", None) or {}
    for part, usual in (("role", ("role", "from")), ("content", ("content", "value", "text"))):
        if (key := entry.pop(f"message_field_{part}", None) or keys.get(part, part)) not in usual:
            config.refuse(where, f"rename the key {key} of its messages to {part}.")
    for role, speakers in (entry.pop("roles", None) or {}).items():
        if other := [name for name in speakers if ROLES.get(name.lower(), role) != ROLES.get(role, role)]:
            config.refuse(where, f"rename the role {other[0]} to {role} in its messages.")
