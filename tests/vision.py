"""Writes tiny models that read images, with real chat templates, and builds transformers' own processors for them."""

import importlib
import io
import json
import re
import sys
from importlib.resources import files
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.conformance.checkpoints import tokenizer_files, write_checkpoint

FIRST_CLASS = ("qwen3_5", "qwen3_vl", "gemma3", "gemma4", "gemma4/experts", "gemma4_unified", "mistral3", "idefics3")
_MEAN = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN = {
    "template": "qwen3_vl",
    "tokens": "<|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
    "roles": {"eos_token": "<|im_end|>"},
    "ids": {"image_token_id": "<|image_pad|>", "vision_start_token_id": "<|vision_start|>"},
    "processor": "qwen3_vl:Qwen3VLProcessor",
    "image_processor": "qwen2_vl:Qwen2VLImageProcessor",
    "settings": _MEAN | {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 4096, "longest_edge": 2**24}},
}
_QWEN2 = _QWEN | {
    "template": "qwen2_5_vl",
    "processor": "qwen2_vl:Qwen2VLProcessor",
    "settings": _MEAN | {"patch_size": 14, "merge_size": 2, "min_pixels": 3136, "max_pixels": 12845056},
}
_GEMMA4_ROLES = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "pad_token": "<pad>"}
_GEMMA4_ROLES |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
_GEMMA4 = {
    "template": "gemma4",
    "tokens": "<|turn> <turn|> <|channel> <channel|> <|video|>",
    "roles": _GEMMA4_ROLES | {"eos_token": "<turn|>"},
    "ids": {"image_token_id": "<|image|>"},
    "processor": "gemma4:Gemma4Processor",
    "image_processor": "gemma4:Gemma4ImageProcessor",
    "settings": {"patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 70},
    "tower": {"patch_size": 4, "position_embedding_size": 256},
    "is_nested": True,
}
_IDEFICS = {
    "template": "smolvlm",
    "tokens": "<|im_start|> <end_of_utterance> <image> <fake_token_around_image> <global-img> "
    + " ".join(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    "roles": {"eos_token": "<end_of_utterance>"},
    "ids": {"image_token_id": "<image>"},
    "processor": "idefics3:Idefics3Processor",
    "image_processor": "idefics3:Idefics3ImageProcessor",
    "settings": _MEAN | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    "options": {"image_seq_len": 4},
    "tower": {"image_size": 32, "patch_size": 8},
}
FAMILIES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN | {"template": "qwen3_5_nothink"}),
    "gemma3": {
        "template": "gemma3",
        "tokens": "<start_of_turn>",
        "roles": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        | {"eos_token": "<end_of_turn>"},
        "ids": {"image_token_index": "<image_soft_token>"},
        "processor": "gemma3:Gemma3Processor",
        "image_processor": "gemma3:Gemma3ImageProcessor",
        "settings": _MEAN | {"size": {"height": 96, "width": 96}},
        # An image is longer than the tiny model's sliding window, so that the two must be combined correctly.
        "options": {"image_seq_length": 36},
        "tower": {"image_size": 96, "patch_size": 8, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 36},
    },
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4 | {"tower": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64}},
    "mistral3": {
        "template": "mistral_medium_3_5",
        "tokens": "[INST] [/INST] [IMG] [IMG_BREAK] [IMG_END] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]",
        "roles": {},
        "ids": {"image_token_index": "[IMG]"},
        "processor": "pixtral:PixtralProcessor",
        "image_processor": "pixtral:PixtralImageProcessor",
        "settings": _MEAN | {"size": {"longest_edge": 168}, "patch_size": 14},
        "options": {"patch_size": 14, "spatial_merge_size": 2},
    },
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS | {"image_processor": "smolvlm:SmolVLMImageProcessor"},
}


def write_vision_model(name, folder):
    """Writes a tiny model of architecture `name` with its tokenizer, template and processor, and returns `folder`."""
    family, plain = FAMILIES[name.partition("/")[0]], tokenizer_files()
    tokenizer, roles = Tokenizer.from_buffer(plain["tokenizer.json"]), family["roles"]
    tokenizer.add_special_tokens([*family["tokens"].split(), *roles.values()])
    usual = {role: token for role, token in roles.items() if role in ("eos_token", "pad_token")}
    config = json.loads(plain["tokenizer_config.json"]) | {"pad_token": "</s>"} | usual
    config["extra_special_tokens"] = {role: token for role, token in roles.items() if role not in usual}
    own_files = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
    changes = {key: tokenizer.token_to_id(token) for key, token in family["ids"].items()} | family.get("config", {})
    write_checkpoint(name, folder, own_files, vision_config=family.get("tower", {}), **changes)
    _randomise_constant_weights(folder)
    template = files("trl").joinpath(f"chat_templates/{family['template']}.jinja").read_text()
    # Mistral's default system text would take thousands of the tiny tokenizer's tokens.
    template = re.sub(r"(?s)(set default_system_message = ).*? %}", r"\1'Help.' %}", template, count=1)
    (folder / "chat_template.jinja").write_text(template)
    settings = family["settings"] | {"image_processor_type": family["image_processor"].partition(":")[2]}
    options = family.get("options", {}) | {"processor_class": family["processor"].partition(":")[2]}
    if family.get("is_nested"):
        options["image_processor"] = settings
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    (folder / "processor_config.json").write_text(json.dumps(options))
    return folder


def _randomise_constant_weights(folder):
    """Gives values to the matrices that transformers begins as zeros or ones, through which no image would show."""
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for weight in weights.values():
        if weight.ndim > 1 and weight.min() == weight.max():
            weight.normal_(0, 0.1, generator=generator)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _class_named(location, module_prefix, suffix=""):
    """Imports a class of transformers. Two processors import a helper from the form that needs torchvision."""
    package, _, name = location.partition(":")
    prefix = f"transformers.models.{package}."
    stand_ins = {}
    if module_prefix == "processing" and package in ("gemma4", "pixtral"):
        pillow_form = importlib.import_module(f"{prefix}image_processing_pil_{package}")
        stand_ins[f"{prefix}image_processing_{package}"] = pillow_form
    added = stand_ins.keys() - sys.modules.keys()
    sys.modules.update({module: stand_ins[module] for module in added})
    try:
        return getattr(importlib.import_module(f"{prefix}{module_prefix}_{package}"), name + suffix)
    finally:
        for module in added:
            del sys.modules[module]


def own_processor(folder, kind=None):
    """Returns transformers' processor for the files in `folder`, without the parts for video and sound.

    Those need torchvision, which does not import beside every torch.
    """
    kind = kind or json.loads((folder / "config.json").read_text())["model_type"]
    family, path = FAMILIES[kind], folder / "processor_config.json"
    options = json.loads(path.read_text()) if path.exists() else {}
    settings = options.pop("image_processor", None) or json.loads((folder / "preprocessor_config.json").read_text())
    options.pop("processor_class", None)
    if kind == "gemma4_unified":
        settings |= {"patch_size": settings["patch_size"] * settings["pooling_kernel_size"], "pooling_kernel_size": 1}
    whole, tokenizer = (
        _class_named(family["processor"], "processing"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    parts = dict.fromkeys(whole.get_attributes()) | {
        "tokenizer": tokenizer,
        "image_processor": _class_named(family["image_processor"], "image_processing_pil", "Pil").from_dict(settings),
    }
    with mock.patch.object(whole, "check_argument_for_proper_class"):
        return whole(**parts, **options, chat_template=tokenizer.chat_template)


def picture(seed, size=(70, 50)):
    """Returns an image of random coloured squares."""
    squares = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(squares).resize(size, Image.Resampling.NEAREST)


def as_file(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def message(role, *parts):
    """Returns a message in TRL's form. None stands for an image."""
    return {"role": role, "content": [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]}


def write_rows(folder, count=12):
    """Writes rows with no image, with one and with several, of several sizes. Returns the rows."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes, rows = [(70, 50), (40, 130), (64, 64), (150, 90)], []
    for number in range(count):
        question, answer = f"What is {number}?", message("assistant", f"It is {number * 7}.")
        messages = [
            [message("user", None, question), answer],
            [message("user", question), answer],
            [message("user", None, "And", None, question), answer],
            [message("user", None, "Look."), message("assistant", "Yes."), message("user", None, question), answer],
        ][number % 4]
        slots = sum(part["type"] == "image" for each in messages for part in each["content"])
        names = [f"{number}-{slot}.png" for slot in range(slots)]
        for slot, file in enumerate(names):
            picture([number, slot], sizes[(number // 2 + slot) % 4]).save(folder / file)
        rows.append({"messages": messages, "images": names})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def write_pairs(folder, count=12):
    """Writes those rows as preference pairs. Returns each side as a row."""
    rows, worse = write_rows(folder, count), message("assistant", "No idea!")
    pairs = (
        {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": [worse], "images": row["images"]}
        for row in rows
    )
    (folder / "rows.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return rows + [row | {"messages": [*row["messages"][:-1], worse]} for row in rows]


def write_labelled(folder, count=12):
    sides = write_pairs(folder, count // 2)
    rows = [row | {"label": number < len(sides) // 2} for number, row in enumerate(sides)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


WRITERS = {"sft": write_rows, "dpo": write_pairs, "kto": write_labelled}


def own_inputs(processor, messages, images, *, is_prompt=False):
    """Returns what the processor makes of a conversation."""
    text = processor.apply_chat_template(messages, add_generation_prompt=is_prompt)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def own_inputs_by_tokens(processor, rows, folder):
    """Returns the processor's inputs for each row, and for each row up to an earlier answer, keyed by their tokens.

    Rows may differ only in their pixels, so the tokens of the rows' texts must differ.
    """
    found = {}
    for row in rows:
        for end in range(2, len(row["messages"]) + 1, 2):
            messages = row["messages"][:end]
            count = sum(part["type"] == "image" for each in messages for part in each["content"])
            inputs = own_inputs(processor, messages, [Image.open(folder / name) for name in row["images"][:count]])
            found.setdefault(tuple(inputs["input_ids"][0].tolist()), inputs)
    return found


def own_loss(model, inputs_by_tokens, examples):
    """Returns the mean loss of prepared examples, as transformers computes it from its processor's inputs."""
    total = count = 0
    for example in examples:
        tokens = tuple(example.tokens.tolist())
        # An example may lack the newline that follows its stop token.
        (inputs,) = (inputs for whole, inputs in inputs_by_tokens.items() if tokens in (whole, whole[:-1]))
        trained = np.pad(example.trained, (0, inputs["input_ids"].numel() - len(tokens)))
        labels = inputs["input_ids"].masked_fill(~torch.from_numpy(trained)[None], -100)
        total = total + model(**inputs, labels=labels, use_cache=False).loss * example.trained.sum()
        count += int(example.trained.sum())
    return total / count
