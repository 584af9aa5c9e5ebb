"""A model's tokenizer and chat template, loaded from its files without transformers."""

import codecs
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.data.chat.renderer import Renderer
from orchestrator.data.chat.template import DEFAULT_TEMPLATE, ChatTemplate, TemplateRefused
from orchestrator.data.tokenizing import limits
from orchestrator.files import hub
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.models.config import parse_settings
from orchestrator.models.files import model_file
from orchestrator.models.images import read_image_processor
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.training_inputs import ImageProcessor
from orchestrator.text.decoding import read_bytes, read_text

_CONFIG_FILE = "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_FILES_WITH_TEMPLATES = (_CONFIG_FILE, _TEMPLATE_FILE, _TOOL_TEMPLATE_FILE, "chat_template.json")
_FILES = ("tokenizer.json", "special_tokens_map.json", "config.json", *_FILES_WITH_TEMPLATES)
_MAX_TEMPLATE_BYTES = 10_000_000
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(recipe: Recipe) -> "ModelTokenizer":
    """Returns the recipe's tokenizer, with its added tokens and its chat template. Files are downloaded as needed."""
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
    recipe_templates = recipe.data and recipe.data.chat_template
    added = recipe.data.add_tokens if recipe.data else ()
    max_pixels = recipe.data.max_image_pixels if recipe.data else None
    adapter = name if name == recipe.start.adapter else None
    images = find_image_processor(recipe.model or name, recipe.revision, max_pixels, adapter)
    return ModelTokenizer(name, files, added, _templates_of(recipe_templates) if recipe_templates else None, images)


def find_image_processor(
    model: str, revision: str | None, max_pixels: int | None, adapter: str | None = None
) -> ImageProcessor | str:
    """Returns `ModelTokenizer.image_processor`. What is wrong with it matters only once a row has an image."""
    try:
        return read_image_processor(model, revision, max_pixels, adapter)
    except OrchError as error:
        return str(error).rstrip(".")


def _model_files(name: str, revision: str | None, wanted: tuple[str, ...]) -> dict[str, bytes]:
    paths = {file: model_file(name, revision, file) for file in wanted}
    return {Path(file).name: _read(file, path) for file, path in paths.items() if path}


def _read(file: str, path: Path) -> bytes:
    max_bytes = limits.MAX_DEFINITION_BYTES if file == "tokenizer.json" else limits.MAX_OTHER_FILE_BYTES
    return read_bytes(path, f"a model's {file}", max_bytes)


def _templates_of(location: str) -> dict[str, str]:
    """Returns the templates that `data.chat_template` names: a Jinja file, a tokenizer's JSON file, or a model."""
    if hub.is_hub_id(location) or os.path.isdir(location):
        files = _model_files(location, None, _FILES_WITH_TEMPLATES)
    else:
        text = read_text(Path(location), "the chat template", _MAX_TEMPLATE_BYTES)
        files = {_CONFIG_FILE if location.lower().endswith(".json") else _TEMPLATE_FILE: text.encode()}
    templates = ModelTokenizer(location, files).chat_templates
    if not templates.get("default", "").strip():
        raise InputError(f"data.chat_template: {location} has no chat template. Name a Jinja file or a chat model.")
    return templates


class _Loaded(NamedTuple):
    backend: Any
    text_prefix: list[int]
    is_changed: bool  # The export needs a rewritten tokenizer.json.


@dataclass(frozen=True)
class ModelTokenizer:
    """A tokenizer's files, and what they say. Nothing is parsed before its first use, so cache lookups stay quick."""

    name: str
    files: dict[str, bytes]
    added: tuple[str, ...] = ()  # These are the tokens of `data.add_tokens`.
    recipe_templates: dict[str, str] | None = None  # The templates of `data.chat_template` replace the model's own.
    # A text says why the model can be given no images.
    image_processor: ImageProcessor | str = "the model reads only text"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the fields, so that another process parses the files for itself."""
        return ModelTokenizer, (self.name, self.files, self.added, self.recipe_templates, self.image_processor)

    @cached_property
    def backend(self) -> Any:
        """A `tokenizers.Tokenizer` that does not pad, truncate, add special tokens or trim offsets."""
        return self._loaded.backend

    @cached_property
    def size(self) -> int:
        """The size of the vocabulary, as one more than the highest id, since some vocabularies have gaps."""
        if (highest := int(max(self.backend.get_vocab().values()))) > limits.MAX_TOKEN_ID:
            raise InputError(f"{self.name} has a token id of {highest:,}, and the limit is {limits.MAX_TOKEN_ID:,}.")
        return highest + 1

    @property
    def text_prefix(self) -> list[int]:
        """The tokens that go before plain text: the beginning-of-text token, for models that have one."""
        return self._loaded.text_prefix

    @cached_property
    def eos_id(self) -> int:
        if "eos_token" not in self.special_tokens:
            raise InputError(f"{self.name} names no end-of-text token. Set eos_token in its {_CONFIG_FILE}.")
        return int(self.backend.token_to_id(self.special_tokens["eos_token"]))

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each special token by its role, such as `eos_token`."""
        tokens = dict(self._named_tokens)
        # GPT-2 names these only in the model's config.json.
        for role in ("bos_token", "eos_token"):
            ids = self._settings("config.json").get(f"{role}_id")
            first = ids[0] if isinstance(ids, list) and ids else ids
            if role not in tokens | self._config and isinstance(first, int) and 0 <= first < 2**31:
                tokens[role] = self.backend.id_to_token(first)
        return {role: token for role, token in tokens.items() if token}

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """The Jinja source of the recipe's or else the model's templates, by name: `default`, and maybe `tool_use`."""
        if self.recipe_templates:
            return self.recipe_templates
        if _TEMPLATE_FILE in self.files:
            saved = {"default": self.files[_TEMPLATE_FILE], "tool_use": self.files.get(Path(_TOOL_TEMPLATE_FILE).name)}
            texts = {
                name: content.decode("utf-8-sig", "replace") for name, content in saved.items() if content is not None
            }
            return {name: text.replace("\r\n", "\n") for name, text in texts.items()}
        configured = self._config.get("chat_template")
        # An older model for images may have a template for text alone here, and its processor's in a file of its own.
        if not configured or (isinstance(self.image_processor, ImageProcessor) and "image" not in str(configured)):
            configured = self._settings("chat_template.json").get("chat_template") or configured
        if isinstance(configured, list):
            configured = {entry.get("name"): entry.get("template") for entry in configured if isinstance(entry, dict)}
        named = configured if isinstance(configured, dict) else {"default": configured}
        return {name: source for name, source in named.items() if source and isinstance(source, str)}

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        return {number: token.content for number, token in self.backend.get_added_tokens_decoder().items()}

    @cached_property
    def markers(self) -> re.Pattern[str]:
        """A pattern that finds the added tokens in a text, except tokens that are only whitespace."""
        tokens = sorted(filter(str.strip, self.added_tokens.values()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def template_stops(self) -> set[int]:
        """The ids of the tokens with which the chat templates end an answer."""
        stops: set[str] = set()
        for source in self.chat_templates.values():
            with suppress(TemplateRefused):
                stops |= Renderer(self._compile(source), self.markers).stops
        return set(map(self.backend.token_to_id, stops))

    @cached_property
    def possible_stops(self) -> set[int]:
        """The ids that may end an answer in rows of token ids, which may have been made with any template.

        They are the templates' stop tokens, the end-of-text token, and the special or recipe's tokens that the
        templates do not use for something else.
        """
        sources, eos = "".join(self.chat_templates.values()), self.special_tokens.get("eos_token")
        return self.template_stops | {
            number
            for number, token in self.backend.get_added_tokens_decoder().items()
            if token.content == eos or ((token.special or token.content in self.added) and token.content not in sources)
        }

    def missing_markers(self) -> list[str]:
        """Returns the marks like `<|im_end|>` in the recipe's templates that are not single tokens here."""
        marks = re.findall(
            r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|<\w+_of_turn>", "".join((self.recipe_templates or {}).values())
        )
        return [marker for marker in dict.fromkeys(marks) if self.backend.token_to_id(marker) is None]

    def renderer(self, *, tools: bool) -> Renderer:
        """Returns the renderer for conversations with, or without, definitions of tools."""
        return self._renderers["tool_use" if tools and "tool_use" in self._renderers else "default"]

    def files_for_export(self, *, chat: bool) -> dict[str, bytes]:
        """Returns files from which transformers builds exactly this tokenizer, with the template that training used."""
        left_out = ("chat_template", "auto_map", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy")
        config = {key: value for key, value in self._config.items() if key not in left_out} | self.special_tokens
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # This class takes tokenizer.json as it is.
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        _ = self.size  # This checks the highest id first, since writing a vocabulary visits every id up to it.
        files = {
            "tokenizer.json": self._build_backend()[0].to_str().encode()
            if self._loaded.is_changed
            else self._definition
        }
        sources = self._template_sources if chat else self.chat_templates
        if sources.keys() == {"default"}:
            files[_TEMPLATE_FILE] = sources["default"].encode()
        elif sources:
            config["chat_template"] = [{"name": name, "template": source} for name, source in sources.items()]
        return files | {_CONFIG_FILE: json.dumps(config, indent=2, sort_keys=True).encode()}

    @cached_property
    def _template_sources(self) -> dict[str, str]:
        """The templates' sources, with `DEFAULT_TEMPLATE` where neither the model nor the recipe has a default one."""
        if "default" in self.chat_templates:
            return self.chat_templates
        _ = self.eos_id  # This raises if there is no end-of-text token, which the default template needs.
        starts_with_bos = self.text_prefix and "bos_token" in self.special_tokens
        return {"default": ("{{- bos_token }}\n" if starts_with_bos else "") + DEFAULT_TEMPLATE} | self.chat_templates

    @cached_property
    def _renderers(self) -> dict[str, Renderer]:
        try:
            compiled = {name: self._compile(source) for name, source in self._template_sources.items()}
        except TemplateRefused as error:
            raise InputError(f"The chat template of {self.template_owner} is not valid Jinja: {error}") from error
        return {name: Renderer(template, self.markers) for name, template in compiled.items()}

    def _compile(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self.special_tokens, self.template_owner)

    @property
    def template_owner(self) -> str:
        """The name by which messages refer to the origin of the chat template."""
        return "data.chat_template" if self.recipe_templates else self.name

    def _settings(self, file: str) -> dict[str, Any]:
        return parse_settings(self.files.get(file, b"{}"), f"{self.name}/{file}")

    @cached_property
    def _config(self) -> dict[str, Any]:
        config = self._settings(_CONFIG_FILE)
        # As in transformers, special_tokens_map.json counts only if the config does not list the added tokens.
        return config if "added_tokens_decoder" in config else config | self._settings("special_tokens_map.json")

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        nested = (self._config.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens"))
        entries = [entry for part in (*nested, self._config) if isinstance(part, dict) for entry in part.items()]
        values = {key: value.get("content") if isinstance(value, dict) else value for key, value in entries}
        return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}

    @cached_property
    def _definition(self) -> bytes:
        return self.files["tokenizer.json"].removeprefix(codecs.BOM_UTF8)

    def _build_backend(self) -> tuple[Any, bool]:
        """Builds the tokenizer, adding the tokens that only the other files or the recipe name.

        Also returns whether the export needs a rewritten tokenizer.json.
        """
        from tokenizers import AddedToken, Tokenizer

        from orchestrator.data.tokenizing.added_tokens import add_tokens, check_round_trip, repair_decoder

        declared = self._config.get("added_tokens_decoder") or {}
        extra = self._config.get("extra_special_tokens") or self._config.get("additional_special_tokens") or []
        limits.check_steps(self._definition, self.name)
        try:
            backend = Tokenizer.from_buffer(self._definition)
            tokens = [token for _, token in sorted(declared.items(), key=lambda item: int(item[0]))]
            # All are added in one call, since each call rebuilds the matcher of all added tokens.
            backend.add_tokens(
                [
                    AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})
                    for entry in tokens
                ]
            )
            known = {token.content for token in backend.get_added_tokens_decoder().values()}
            named = [*self._named_tokens.values(), *(extra.values() if isinstance(extra, dict) else extra)]
            backend.add_special_tokens([token for token in named if isinstance(token, str) and token not in known])
        except Exception as error:  # The library raises plain exceptions.
            raise InputError(f"Cannot load the tokenizer of {self.name}: {error}. Copy its files again.") from error
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        add_tokens(backend, new := [token for token in self.added if token not in known])
        with limits.panics_as_errors(self.name):
            is_repaired = repair_decoder(backend)
            check_round_trip(backend, new, self.name)
        return backend, is_repaired or bool(self.added)

    @cached_property
    def _loaded(self) -> _Loaded:
        backend, is_changed = self._build_backend()
        backend.no_truncation()
        backend.no_padding()
        sample = backend.encode("a")
        prefix = sample.ids[: sample.special_tokens_mask.index(0)] if 0 in sample.special_tokens_mask else []
        backend.post_processor = None
        return _Loaded(backend, prefix, is_changed)
