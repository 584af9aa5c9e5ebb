"""Writes an export's tokenizer and config files so that other programs use it correctly with no extra arguments."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from orchestrator.models.config import text_part
from trainers.export.check import failed

_TOKENIZER_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_PROBE_TEXT = "It'S (camelCase).\n\n1. 12345 cafe\u0301  \u6771\u4eac,\t x_y = 3.14 \n end"
_PLAIN_MODULE = "tokenization_plain"


def write_tokenizer(folder: Path, files: Mapping[str, bytes], stop_tokens: Collection[int]) -> int | None:
    """Writes the tokenizer's files, set up for generation, and returns the id of the padding token."""
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)
    config, definition = (json.loads(files[name]) for name in (_TOKENIZER_CONFIG, "tokenizer.json"))
    if visible_stops := [
        token for token in definition["added_tokens"] if token["id"] in stop_tokens and not token["special"]
    ]:
        for (
            token
        ) in visible_stops:  # Decoding leaves out only special tokens, and a stop token is no part of an answer.
            token["special"] = True
            (config.get("added_tokens_decoder") or {}).get(str(token["id"]), {})["special"] = True
        (folder / "tokenizer.json").write_text(json.dumps(definition))
    # Generation continues from the end of each row, so padding goes on the left. Decoding must keep the spaces that the
    # model was trained on.
    config |= {"padding_side": "left", "clean_up_tokenization_spaces": False}
    if not config.get("pad_token") and config.get("eos_token"):
        config["pad_token"] = config["eos_token"]
    if _TEMPLATE in files:  # Ollama looks for the chat template only in tokenizer_config.json.
        config["chat_template"] = files[_TEMPLATE].decode()
    write_json(folder / _TOKENIZER_CONFIG, config)
    pad: int | None = AutoTokenizer.from_pretrained(folder).pad_token_id
    return pad


def pin_tokenizer_class(folder: Path) -> None:
    """Makes sure that AutoTokenizer splits text as the folder's tokenizer.json does. Call it once config.json exists.

    For some model types, AutoTokenizer ignores the tokenizer class that a folder names. It respects that class if the
    folder also names a module in `auto_map`, and it loads that module only with `trust_remote_code`.
    """
    if _matches_tokenizer_json(folder):
        return
    config = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
    write_json(folder / _TOKENIZER_CONFIG, config | {"auto_map": {"AutoTokenizer": [None, f"{_PLAIN_MODULE}.Plain"]}})
    source = "from transformers import PreTrainedTokenizerFast\n\n\nclass Plain(PreTrainedTokenizerFast):\n    pass\n"
    (folder / f"{_PLAIN_MODULE}.py").write_text(source)
    if not _matches_tokenizer_json(folder):
        raise failed("AutoTokenizer splits text otherwise than its tokenizer.json does")


def _matches_tokenizer_json(folder: Path) -> bool:
    from_file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    from_file.no_padding()
    from_file.no_truncation()
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return bool(
        loaded.encode(_PROBE_TEXT, add_special_tokens=False)
        == from_file.encode(_PROBE_TEXT, add_special_tokens=False).ids
    )


def complete_config(folder: Path, *, caps_attention: bool) -> None:
    """Adds to config.json the older RoPE keys that Ollama and other converters read, unless transformers would mind.

    With `caps_attention`, it also asks for eager attention.
    """
    path = folder / "config.json"
    config, expected = json.loads(path.read_bytes()), AutoConfig.from_pretrained(folder).to_dict()
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for key, value in _legacy_rope_keys(text_part(config).get("rope_parameters")).items():
        if key not in text_config:
            text_config[key] = value
            write_json(path, config)
            if not _reads_the_same(folder, expected, key):
                del text_config[key]
            expected = _write_and_reload(path, config)
    if caps_attention:  # SDPA, which transformers would choose, ignores the soft cap on attention scores.
        _write_and_reload(path, config | {"attn_implementation": "eager"})


def _reads_the_same(folder: Path, expected: dict[str, Any], added_key: str) -> bool:
    """Returns whether transformers still reads the expected config, apart from the added key."""
    try:
        loaded = AutoConfig.from_pretrained(folder).to_dict()
    except Exception:  # Each model family rejects a key in its own way. Gemma 4 raises a KeyError.
        return False
    return _without_key(loaded, added_key) == _without_key(expected, added_key)


def _write_and_reload(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Writes config.json, and returns it as transformers reads it."""
    write_json(path, config)
    return dict(AutoConfig.from_pretrained(path.parent).to_dict())


def _legacy_rope_keys(parameters: Any) -> dict[str, Any]:
    """Returns `rope_parameters` in the keys that older versions of transformers wrote."""
    if not isinstance(parameters, dict):
        return {}
    rope, local = parameters.get("full_attention") or parameters, parameters.get("sliding_attention") or {}
    older = {"rope_theta": rope.get("rope_theta"), "rope_local_base_freq": local.get("rope_theta")}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {key: value for key, value in older.items() if value is not None}


def _without_key(config: dict[str, Any], key: str) -> dict[str, Any]:
    inner = (
        {"text_config": _without_key(config["text_config"], key)} if isinstance(config.get("text_config"), dict) else {}
    )
    return {name: value for name, value in (config | inner).items() if name != key}


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True))
