"""An export's tokenizer and config files, written so that other programs need no argument to use it rightly."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from orchestrator.models.config import text_part
from trainers.export.check import failed

_TOKENIZER_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_PROBE = "It'S (camelCase).\n\n1. 12345 cafe\u0301  \u6771\u4eac,\t x_y = 3.14 \n end"
_PLAIN_MODULE = "tokenization_plain"


def write_tokenizer(folder: Path, files: Mapping[str, bytes], stop_tokens: Collection[int]) -> int | None:
    """Returns the token that pads a batch."""
    for name, content in files.items():
        (folder / Path(name).name).write_bytes(content)
    config, definition = (json.loads(files[name]) for name in (_TOKENIZER_CONFIG, "tokenizer.json"))
    if shown := [each for each in definition["added_tokens"] if each["id"] in stop_tokens and not each["special"]]:
        for token in shown:  # Decoding leaves out only special tokens, and a stop token is no part of an answer.
            token["special"] = True
            (config.get("added_tokens_decoder") or {}).get(str(token["id"]), {})["special"] = True
        (folder / "tokenizer.json").write_text(json.dumps(definition))
    # Generation goes on from a row's last place, and decoding must not move the spaces that were trained.
    config |= {"padding_side": "left", "clean_up_tokenization_spaces": False}
    if not config.get("pad_token") and config.get("eos_token"):
        config["pad_token"] = config["eos_token"]
    if _TEMPLATE in files:  # Ollama looks for it only here.
        config["chat_template"] = files[_TEMPLATE].decode()
    write_json(folder / _TOKENIZER_CONFIG, config)
    pad: int | None = AutoTokenizer.from_pretrained(folder).pad_token_id
    return pad


def hold_to_own_tokenizer(folder: Path) -> None:
    """Call once the config is there. For some types of model, AutoTokenizer passes over the class that a folder names.

    It does not where the folder names a module too, which it then loads only if it is told to trust the folder.
    """
    if _splits_as_its_file(folder):
        return
    config = json.loads((folder / _TOKENIZER_CONFIG).read_bytes())
    write_json(folder / _TOKENIZER_CONFIG, config | {"auto_map": {"AutoTokenizer": [None, f"{_PLAIN_MODULE}.Plain"]}})
    source = "from transformers import PreTrainedTokenizerFast\n\n\nclass Plain(PreTrainedTokenizerFast):\n    pass\n"
    (folder / f"{_PLAIN_MODULE}.py").write_text(source)
    if not _splits_as_its_file(folder):
        raise failed("AutoTokenizer splits text otherwise than its tokenizer.json does")


def _splits_as_its_file(folder: Path) -> bool:
    own = Tokenizer.from_file(str(folder / "tokenizer.json"))
    own.no_padding()
    own.no_truncation()
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return bool(loaded.encode(_PROBE, add_special_tokens=False) == own.encode(_PROBE, add_special_tokens=False).ids)


def complete_config(folder: Path, *, caps_attention: bool) -> None:
    """Adds the older spellings that Ollama and other converters read, where transformers then reads the same."""
    path = folder / "config.json"
    config, meant = json.loads(path.read_bytes()), AutoConfig.from_pretrained(folder).to_dict()
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for key, value in _older_rope(text_part(config).get("rope_parameters")).items():
        if key not in text:
            text[key] = value
            write_json(path, config)
            if not _reads_the_same(folder, meant, key):
                del text[key]
            meant = _saved(path, config)
    if caps_attention:  # SDPA, which transformers would choose, leaves the cap out.
        _saved(path, config | {"attn_implementation": "eager"})


def _reads_the_same(folder: Path, meant: dict[str, Any], added_key: str) -> bool:
    try:
        found = AutoConfig.from_pretrained(folder).to_dict()
    except Exception:  # Each family refuses a spelling in its own way. Gemma 4 raises a KeyError.
        return False
    return _without(found, added_key) == _without(meant, added_key)


def _saved(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    write_json(path, config)
    return dict(AutoConfig.from_pretrained(path.parent).to_dict())


def _older_rope(parameters: Any) -> dict[str, Any]:
    if not isinstance(parameters, dict):
        return {}
    rope, local = parameters.get("full_attention") or parameters, parameters.get("sliding_attention") or {}
    older = {"rope_theta": rope.get("rope_theta"), "rope_local_base_freq": local.get("rope_theta")}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {key: value for key, value in older.items() if value is not None}


def _without(config: dict[str, Any], key: str) -> dict[str, Any]:
    inner = {"text_config": _without(config["text_config"], key)} if isinstance(config.get("text_config"), dict) else {}
    return {name: value for name, value in (config | inner).items() if name != key}


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True))
