"""A model's tokenizer and chat template, loaded from its files without transformers."""

import codecs
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.data import tokenizer_limits as limits
from orchestrator.data.chat.answers import Renderer
from orchestrator.data.chat.template import DEFAULT_TEMPLATE, ChatTemplate, TemplateRefused
from orchestrator.files import hub
from orchestrator.messages.errors import InputError
from orchestrator.models.config import parse_settings
from orchestrator.recipe.schema import Recipe
from orchestrator.text.decoding import read_bytes, read_text

_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
_WITH_TEMPLATES = (_CONFIG, _TEMPLATE, _FOR_TOOLS, "chat_template.json")
_FILES = ("tokenizer.json", "special_tokens_map.json", "config.json", *_WITH_TEMPLATES)
_MAX_TEMPLATE_BYTES = 10_000_000
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(recipe: Recipe) -> "ModelTokenizer":
    name = recipe.tokenizer or recipe.model
    if not name:
        raise InputError("Preparing data needs a tokenizer. Set `model` or `tokenizer` in the recipe.")
    revision = recipe.revision if name == recipe.model else None
    files = _model_files(name, revision, _FILES)
    if "tokenizer.json" not in files:
        raise InputError(
            f"{name} has no tokenizer.json. Name a model that has one with --set tokenizer=ID_OR_FOLDER. "
            "transformers writes one with AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)."
        )
    borrowed = recipe.data and recipe.data.chat_template
    added = recipe.data.add_tokens if recipe.data else ()
    return ModelTokenizer(name, files, added, _templates_of(borrowed) if borrowed else None)


def _model_files(name: str, revision: str | None, wanted: tuple[str, ...]) -> dict[str, bytes]:
    paths = {file: hub.model_file(name, revision, file) for file in wanted}
    return {Path(file).name: _read(file, path) for file, path in paths.items() if path}


def _read(file: str, path: Path) -> bytes:
    most = limits.MAX_DEFINITION_BYTES if file == "tokenizer.json" else limits.MAX_OTHER_FILE_BYTES
    return read_bytes(path, f"a model's {file}", most)


def _templates_of(location: str) -> dict[str, str]:
    """Of `data.chat_template`: a Jinja file, a tokenizer's JSON file, or a model."""
    if hub.is_remote(location) or os.path.isdir(location):
        files = _model_files(location, None, _WITH_TEMPLATES)
    else:
        text = read_text(Path(location), "the chat template", _MAX_TEMPLATE_BYTES)
        files = {_CONFIG if location.lower().endswith(".json") else _TEMPLATE: text.encode()}
    templates = ModelTokenizer(location, files).own_templates
    if not templates.get("default", "").strip():
        raise InputError(f"data.chat_template: {location} has no chat template. Name a Jinja file or a chat model.")
    return templates


@dataclass(frozen=True)
class ModelTokenizer:
    """Nothing is parsed until it is used, so that finding prepared data in the cache stays quick."""

    name: str
    files: dict[str, bytes]
    added: tuple[str, ...] = ()  # By the recipe.
    borrowed: dict[str, str] | None = None  # The recipe's templates, in place of its own.

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process parses the files for itself."""
        return ModelTokenizer, (self.name, self.files, self.added, self.borrowed)

    @cached_property
    def backend(self) -> Any:
        """A `tokenizers.Tokenizer` that adds nothing of its own, and whose offsets are not trimmed."""
        return self._loaded[0]

    @cached_property
    def size(self) -> int:
        """One more than the highest id. Some vocabularies have gaps."""
        if (highest := int(max(self.backend.get_vocab().values()))) > limits.MAX_TOKEN_ID:
            raise InputError(f"{self.name} has a token id of {highest:,}, and the limit is {limits.MAX_TOKEN_ID:,}.")
        return highest + 1

    @property
    def text_prefix(self) -> list[int]:
        """What the tokenizer puts before plain text: the beginning-of-text token, for models that have one."""
        return self._loaded[1]

    @cached_property
    def eos_id(self) -> int:
        if "eos_token" not in self.special_tokens:
            raise InputError(f"{self.name} names no end-of-text token. Set eos_token in its {_CONFIG}.")
        return int(self.backend.token_to_id(self.special_tokens["eos_token"]))

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        tokens = dict(self._named_tokens)
        for role in ("bos_token", "eos_token"):  # GPT-2's are only in the model's own config.
            ids = self._settings("config.json").get(f"{role}_id")
            first = ids[0] if isinstance(ids, list) and ids else ids
            if role not in tokens | self._config and isinstance(first, int) and 0 <= first < 2**31:
                tokens[role] = self.backend.id_to_token(first)
        return {role: token for role, token in tokens.items() if token}

    @cached_property
    def own_templates(self) -> dict[str, str]:
        """By name: `default`, and for some models `tool_use`."""
        if self.borrowed:
            return self.borrowed
        if _TEMPLATE in self.files:
            saved = {"default": self.files[_TEMPLATE], "tool_use": self.files.get(Path(_FOR_TOOLS).name)}
            texts = {name: each.decode("utf-8-sig", "replace") for name, each in saved.items() if each is not None}
            return {name: text.replace("\r\n", "\n") for name, text in texts.items()}
        found = self._config.get("chat_template") or self._settings("chat_template.json").get("chat_template")
        if isinstance(found, list):
            found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
        named = found if isinstance(found, dict) else {"default": found}
        return {name: source for name, source in named.items() if source and isinstance(source, str)}

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        return {number: token.content for number, token in self.backend.get_added_tokens_decoder().items()}

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """Finds the added tokens in a text, but for those that are only spaces."""
        tokens = sorted(filter(str.strip, self.added_tokens.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def template_stops(self) -> set[int]:
        """The tokens with which its own templates end an answer."""
        stops: set[str] = set()
        for source in self.own_templates.values():
            with suppress(TemplateRefused):
                stops |= Renderer(self._compiled(source), self.markers).stops
        return set(map(self.backend.token_to_id, stops))

    @cached_property
    def possible_stops(self) -> set[int]:
        """In rows of any template. Not what it adds for spaces or tags, nor what its templates use for other things."""
        sources, eos = "".join(self.own_templates.values()), self.special_tokens.get("eos_token")
        return self.template_stops | {
            number
            for number, token in self.backend.get_added_tokens_decoder().items()
            if token.content == eos or ((token.special or token.content in self.added) and token.content not in sources)
        }

    def foreign_markers(self) -> list[str]:
        """What a borrowed template means as single tokens, and this tokenizer would take apart."""
        found = re.findall(r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|<\w+_of_turn>", "".join((self.borrowed or {}).values()))
        return [marker for marker in dict.fromkeys(found) if self.backend.token_to_id(marker) is None]

    def renderer(self, *, tools: bool) -> Renderer:
        return self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]

    def files_for_export(self, *, chat: bool) -> dict[str, bytes]:
        """Files from which transformers builds exactly this tokenizer, with the template that training used."""
        left_out = ("chat_template", "auto_map", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy")
        config = {key: value for key, value in self._config.items() if key not in left_out} | self.special_tokens
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # The class that takes tokenizer.json as it is.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        _ = self.size  # Writing a vocabulary visits every id up to its highest.
        files = {"tokenizer.json": self._whole()[0].to_str().encode() if self._loaded[2] else self._definition}
        sources = self._sources if chat else self.own_templates
        if sources.keys() == {"default"}:
            files[_TEMPLATE] = sources["default"].encode()
        elif sources:
            config["chat_template"] = [{"name": name, "template": source} for name, source in sources.items()]
        return files | {_CONFIG: json.dumps(config, indent=2, sort_keys=True).encode()}

    @cached_property
    def _sources(self) -> dict[str, str]:
        if "default" in self.own_templates:
            return self.own_templates
        _ = self.eos_id
        starts_with_bos = self.text_prefix and "bos_token" in self.special_tokens
        return {"default": ("{{- bos_token }}\n" if starts_with_bos else "") + DEFAULT_TEMPLATE} | self.own_templates

    @cached_property
    def _templates(self) -> dict[str, Renderer]:
        try:
            compiled = {name: self._compiled(source) for name, source in self._sources.items()}
        except TemplateRefused as error:
            raise InputError(f"The chat template of {self.template_owner} is not valid Jinja: {error}") from error
        return {name: Renderer(template, self.markers) for name, template in compiled.items()}

    def _compiled(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self.special_tokens, self.template_owner)

    @property
    def template_owner(self) -> str:
        return "data.chat_template" if self.borrowed else self.name

    def _settings(self, file: str) -> dict[str, Any]:
        return parse_settings(self.files.get(file, b"{}"), f"{self.name}/{file}")

    @cached_property
    def _config(self) -> dict[str, Any]:
        config = self._settings(_CONFIG)
        # As in transformers, the older file counts only where the newer one does not list the added tokens.
        return config if "added_tokens_decoder" in config else config | self._settings("special_tokens_map.json")

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        values = {
            key: value.get("content") if isinstance(value, dict) else value for key, value in self._config.items()
        }
        return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}

    @cached_property
    def _definition(self) -> bytes:
        return self.files["tokenizer.json"].removeprefix(codecs.BOM_UTF8)

    def _whole(self) -> tuple[Any, bool]:
        """Returns it with the tokens that only the other files or the recipe name, and whether its file must change."""
        from tokenizers import AddedToken, Tokenizer

        from orchestrator.data.added_tokens import add_tokens, check_round_trip, mend_decoder

        declared = self._config.get("added_tokens_decoder") or {}
        extra = self._config.get("extra_special_tokens") or self._config.get("additional_special_tokens") or []
        limits.check_steps(self._definition, self.name)
        try:
            backend = Tokenizer.from_buffer(self._definition)
            tokens = [token for _, token in sorted(declared.items(), key=lambda item: int(item[0]))]
            # In one call, since each call builds the matcher of all added tokens anew.
            backend.add_tokens([AddedToken(t["content"], **{f: t[f] for f in _TOKEN_FLAGS if f in t}) for t in tokens])
            known = {token.content for token in backend.get_added_tokens_decoder().values()}
            named = [*self._named_tokens.values(), *(extra.values() if isinstance(extra, dict) else extra)]
            backend.add_special_tokens([token for token in named if isinstance(token, str) and token not in known])
        except Exception as error:  # The library raises plain exceptions.
            raise InputError(f"Cannot load the tokenizer of {self.name}: {error}. Copy its files again.") from error
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        add_tokens(backend, new := [token for token in self.added if token not in known])
        with limits.named_failures(self.name):
            is_mended = mend_decoder(backend)
            check_round_trip(backend, new, self.name)
        return backend, is_mended or bool(self.added)

    @cached_property
    def _loaded(self) -> tuple[Any, list[int], bool]:
        backend, is_changed = self._whole()
        backend.no_truncation()
        backend.no_padding()
        sample = backend.encode("a")
        prefix = sample.ids[: sample.special_tokens_mask.index(0)] if 0 in sample.special_tokens_mask else []
        backend.post_processor = None
        return backend, prefix, is_changed
