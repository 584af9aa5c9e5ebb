"""Tells llama.cpp's converter about the trained tokenizer: its scores, its first token, its stops and its template."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.data.chat.dialect import PROBE_USER
from orchestrator.data.tokenizing.tokenizer import ModelTokenizer
from orchestrator.evaluation.chat_format import ChatFormat

_SPACE = "\u2581"  # SentencePiece writes a space as this.
_BYTE_PIECES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_UNMERGED_SCORE = -1e9


def added_bos(tokenizer: ModelTokenizer, chat: ChatFormat | None) -> str:
    """Returns the beginning-of-text token if the trained prompts begin with it, and otherwise ""."""
    bos = tokenizer.special_tokens.get("bos_token", "")
    return bos if (chat.prompt([PROBE_USER]).startswith(bos) if chat else tokenizer.text_prefix) else ""


def metadata(tokenizer: ModelTokenizer, chat: ChatFormat | None, stops: Sequence[int]) -> dict[str, Any]:
    """Returns what to set in the file, as `run_converter` takes it. `stops` come in the order of their importance."""
    bos, eos = added_bos(tokenizer, chat), tokenizer.special_tokens.get("eos_token")
    settings: dict[str, Any] = {"add_add_bos_token": bool(bos), "add_add_eos_token": False}
    # A template gets these two by name, so they must stay the tokenizer's. A file has room for two more stop tokens.
    for role in ("bos_token", "eos_token"):
        if token := tokenizer.special_tokens.get(role):
            settings[f"add_{role}_id"] = tokenizer.backend.token_to_id(token)
    others = [stop for stop in stops if tokenizer.backend.id_to_token(stop) != eos]
    settings |= dict(zip(("add_eot_token_id", "add_eom_token_id"), others, strict=False))
    # llama.cpp puts a space before the text after every special token, or else nowhere.
    pieces = tokenizer.backend.encode(f"{bos if chat else ''}a", add_special_tokens=False).tokens
    settings["add_add_space_prefix"] = any(piece.startswith(_SPACE) for piece in pieces)
    if chat:
        templates = chat.templates(for_llama_cpp=True)
        settings["add_chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    return settings


def write_sentencepiece_model(folder: Path) -> None:
    """Writes tokenizer.model if the folder's tokenizer.json came from SentencePiece, as Mistral's and Gemma's did.

    Without it the converter gives all tokens one score, and llama.cpp then splits words otherwise than in training. A
    token's score is its place in the order of merges.
    """
    # The schema that comes with sentencepiece needs a later protobuf than SkyPilot allows.
    from transformers.utils import sentencepiece_model_pb2_new

    definition = json.loads((folder / "tokenizer.json").read_bytes())
    bpe, added = definition["model"], {token["id"]: token for token in definition["added_tokens"]}
    if not (bpe["type"] == "BPE" and bpe.get("byte_fallback") and bpe["vocab"].keys() >= _BYTE_PIECES):
        return
    ranks: dict[str, int] = {}
    for merge in bpe["merges"]:
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), len(ranks))
    texts = {number: text for text, number in bpe["vocab"].items()}
    texts |= {number: token["content"] for number, token in added.items()}
    model = sentencepiece_model_pb2_new.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    kinds = model.SentencePiece
    for number in range(max(texts) + 1):
        text = texts.get(number, f"<unused_{number}>")
        kind = kinds.BYTE if text in _BYTE_PIECES else kinds.UNKNOWN if text == bpe["unk_token"] else kinds.NORMAL
        model.pieces.add(piece=text, score=-ranks.get(text, -_UNMERGED_SCORE), type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    # The converter takes the added tokens of such a model only from this list.
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    config["added_tokens_decoder"] = {
        number: {key: value for key, value in token.items() if key != "id"} for number, token in added.items()
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
