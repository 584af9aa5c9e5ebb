"""The base model that a run starts from: where it is, its configuration and class, and how to load it."""

import copy
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_utils import set_quantized_state

from orchestrator.files.hub import is_hub_id, list_repository
from orchestrator.messages.errors import OrchError
from orchestrator.models.config import read_config, text_part, token_ids, untie_embeddings, without_quantisation
from orchestrator.models.context import with_extended_context
from orchestrator.models.download import download_model
from orchestrator.models.parts import is_vision
from orchestrator.models.shrink import shrink
from orchestrator.models.support import is_multimodal, support_of
from orchestrator.models.weights import WeightFiles
from orchestrator.recipe.schema import Precision, Recipe
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP, ModelSetup
from trainers.train.kernels.recurrent import route_kernels
from trainers.train.modeling.parts import tower_predicate

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Base:
    """Describes a base model, so that training, export and evaluation all build the same one."""

    settings: dict[str, Any]  # This is the content of a config.json.
    weights: str | None = None  # This is a folder or a hub id. None means random weights, drawn from `seed`.
    revision: str | None = None
    seed: int = 0
    setup: ModelSetup = DEFAULT_SETUP
    # If true, a multimodal model's vision and audio towers are loaded but frozen. If false, the model's text-only class
    # is used where it has one, and all of it is trained. That suits random weights, which have no tower worth keeping.
    freezes_towers: bool = True
    trains_vision: bool = False  # The vision tower learns, although any other is frozen.
    # A checkpoint will replace the trained weights, so only a frozen vision tower is read from here.
    unloaded_weights: str | None = None
    adapter: Path | None = None  # The run's adapter starts as a copy of this PEFT folder.
    # This maps each token whose embedding row is initialised afresh to the tokens whose mean row it starts as.
    row_sources: Mapping[int, list[int]] = field(default_factory=dict)
    # Copying a config is many times quicker than having transformers validate it again. The key is `as_saved`.
    _configs: dict[bool, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def auto_class(self) -> Any:
        needs_towers = self.freezes_towers or self.setup.has_images or not support_of(self.settings).causal
        return AutoModelForImageTextToText if is_multimodal(self.settings) and needs_towers else AutoModelForCausalLM

    def frozen_predicate(self, lm: Any) -> Callable[[str], bool]:
        """Returns a function that tells whether a module or weight, given by its path, is in a tower that is frozen."""
        is_tower = tower_predicate(lm)
        return lambda path: self.freezes_towers and is_tower(path) and not (self.trains_vision and is_vision(path))

    def config(self, *, as_saved: bool = False) -> Any:
        """Returns a new config object each time, since building a model changes it.

        `as_saved` keeps its quantisation.
        """
        model_type, support = self.settings.get("model_type"), support_of(self.settings)
        if not (support.causal or support.multimodal):
            raise OrchError(
                f"transformers has no causal language model of the type {model_type!r}, and orch runs no code from a "
                "model's repository. Choose another model, or train this one with a `command` of your own."
            )
        if as_saved not in self._configs:
            settings = self.settings if as_saved else without_quantisation(self.settings)
            self._configs[as_saved] = CONFIG_MAPPING[str(model_type)].from_dict(copy.deepcopy(settings))
        return copy.deepcopy(self._configs[as_saved])

    def load(self, dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
        """Returns the model with its weights. Under ZeRO-3, transformers shards random ones as it builds them."""
        if self.weights is None:
            torch.manual_seed(self.seed)
            with device:
                model = self.auto_class.from_config(self.config(), dtype=dtype, **options)
            # A resumed fine-tune is built this way. Its rotary frequencies must be those that `from_pretrained`
            # computed on the CPU, and a GPU's powers differ from them in the last bit.
            for module in model.modules():
                if hasattr(module, "original_inv_freq"):
                    model._init_weights(module)
            return self.with_new_tokens(model)
        # Without this, transformers would ask the hub to open a pull request that converts the files.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        download_model(self.weights, self.revision)
        with reporting_load_errors(self.weights):
            model, report = self.auto_class.from_pretrained(
                self.weights,
                config=self.config(as_saved=True),
                revision=list_repository(self.weights, self.revision).commit if is_hub_id(self.weights) else None,
                local_files_only=True,
                dtype=dtype,
                output_loading_info=True,
                **options,
            )
        self.refuse_missing(report["missing_keys"])
        return self.with_new_tokens(model)

    def exact_attention(self) -> dict[str, Any]:
        """Returns options for `load`. transformers would choose SDPA, which leaves out a cap on attention's scores."""
        is_capped = getattr(self.config().get_text_config(), "attn_logit_softcapping", None)
        return {"attn_implementation": "eager"} if is_capped and self.setup.caps_attention else {}

    def saved_precision(self) -> Precision:
        dtype = self.config().get_text_config().dtype or self.config().dtype
        return "fp32" if dtype in (None, torch.float32) else "fp16" if dtype == torch.float16 else "bf16"

    def refuse_missing(self, names: set[str]) -> None:
        """Raises if any weights are missing from the files. transformers would carry on with random weights."""
        if missing := sorted(names):
            raise OrchError(
                f"{self.weights} lacks {len(missing)} of the weights that its config.json describes, such as "
                f"{missing[0]}. Check the model's files, or use `method: pretrain` to start from random weights."
            )

    def skeleton(self, dtype: torch.dtype = torch.float32, *, with_new_tokens: bool = True, **options: Any) -> Any:
        """Returns the model on the meta device, which has its structure and no memory."""
        with torch.device("meta"), set_quantized_state():  # The quantised state keeps ZeRO-3 from sharding the model.
            model = self.auto_class.from_config(self.config(), dtype=dtype, **options)
            route_kernels(model)
            return self.with_new_tokens(model) if with_new_tokens else model

    @cached_property
    def structure(self) -> Any:
        """A skeleton that all callers share, to read names and shapes from. It must not be changed."""
        return self.skeleton()

    def with_new_tokens(self, model: Any) -> Any:
        """Returns the model with embedding rows for new tokens, and with its optional kernels routed."""
        route_kernels(model)
        if self.setup.vocabulary:
            torch.manual_seed(self.seed)
            model.resize_token_embeddings(self.setup.vocabulary, mean_resizing=False)
        return model

    def without_new_tokens(self) -> "Base":
        return replace(self, setup=self.setup.replace(vocabulary=0))

    @contextmanager
    def on_disk(self, dtype: torch.dtype) -> Iterator["Base"]:
        """Yields a base whose weights are in files. Random weights are written to a temporary folder."""
        if self.weights:
            yield self
            return
        with tempfile.TemporaryDirectory() as folder:
            with set_quantized_state():
                self.without_new_tokens().load(dtype, CPU).save_pretrained(folder)
            yield replace(self, settings=without_quantisation(self.settings), weights=folder)


@contextmanager
def reporting_load_errors(where: str) -> Iterator[None]:
    """Turns a failure to read the weights at `where` into an error for the user."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OrchError(f"The weights of {where} could not be loaded: {error}") from error


def base_with_random_weights(settings: dict[str, Any], recipe: Recipe, setup: ModelSetup) -> Base:
    """Returns a base with random weights. `with_saved_weights` gives it saved weights."""
    freezes_towers = not (setup.first_release or recipe.training.from_scratch)
    return Base(
        settings,
        seed=recipe.train.seed,
        setup=setup,
        freezes_towers=freezes_towers,
        trains_vision=recipe.trains_vision_tower,
    )


def with_saved_weights(base: Base, where: str, revision: str | None) -> Base:
    """Returns the base with the weights at `where`. Its embeddings are untied if the files hold a separate output.

    The configs of merged models and of Mistral 3 wrongly claim tied embeddings, and transformers goes by the weights.
    """
    model, files = base.skeleton(), WeightFiles(where, revision, may_download=True)
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    settings = untie_embeddings(base.settings) if is_tied and files.has_own_head() else base.settings
    return replace(base, settings=settings, weights=where, revision=revision)


def find_base(
    recipe: Recipe,
    folder: Path | str | None,
    tokenizer_files: Mapping[str, bytes],
    *,
    smoke: bool,
    setup: ModelSetup = DEFAULT_SETUP,
    stop_tokens: tuple[int, ...] = (),
) -> Base:
    """Returns the recipe's base. `folder` is where this machine has the model, if not where the recipe says."""
    where = str(folder or recipe.model)
    base = base_with_random_weights(with_extended_context(read_config(where, recipe.revision), recipe), recipe, setup)
    if not smoke and not recipe.training.from_scratch:
        base = with_saved_weights(base, where, recipe.revision)
        sources = _row_sources(base, tokenizer_files, stop_tokens) if setup.fresh_rows or setup.vocabulary else {}
        return replace(base, row_sources=sources)
    settings = without_quantisation(base.settings)
    if smoke:
        settings = shrink(base.config().to_dict())
    return replace(base, settings=fit_tokenizer(settings, tokenizer_files, exactly=smoke))


def _row_sources(base: Base, files: Mapping[str, bytes], stop_tokens: tuple[int, ...]) -> dict[int, list[int]]:
    """Returns `Base.row_sources`. A new stop token starts as the base's stop token, and any other as its subwords."""
    definition, config = json.loads(files["tokenizer.json"]), base.config().get_text_config()
    plain_tokenizer = Tokenizer.from_str(json.dumps(definition | {"added_tokens": []}))
    texts = {token["id"]: token["content"] for token in definition["added_tokens"]}
    fresh = {*base.setup.fresh_rows, *range(config.vocab_size, base.setup.vocabulary)}

    def trained(tokens: list[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < config.vocab_size and token not in fresh]

    base_stop = trained(token_ids(text_part(base.settings).get("eos_token_id"), base.settings.get("eos_token_id")))[:1]
    return {
        token: (base_stop if token in stop_tokens else [])
        or trained(plain_tokenizer.encode(texts.get(token, ""), add_special_tokens=False).ids)
        for token in fresh
    }


def fit_tokenizer(settings: dict[str, Any], files: Mapping[str, bytes], *, exactly: bool) -> dict[str, Any]:
    """Returns the settings of a model with random weights, given the tokenizer's vocabulary and special tokens.

    Unless `exactly` is set, a larger vocabulary is kept. A padding token is set only if the architecture needs one.
    """
    with suppress(StrictDataclassError):
        Base(fitted := _with_tokenizer(settings, files, exactly, pads=False)).config()
        return fitted
    return _with_tokenizer(settings, files, exactly, pads=True)


def _with_tokenizer(
    settings: dict[str, Any], files: Mapping[str, bytes], exactly: bool, *, pads: bool
) -> dict[str, Any]:
    if isinstance(settings.get("text_config"), dict):
        return settings | {"text_config": _with_tokenizer(settings["text_config"], files, exactly, pads=pads)}
    tokenizer = Tokenizer.from_buffer(files["tokenizer.json"])
    names = json.loads(files.get("tokenizer_config.json", b"{}"))
    size = max([*tokenizer.get_vocab().values(), *map(int, names.get("added_tokens_decoder") or ())]) + 1
    size = size if exactly else max(size, settings.get("vocab_size", 0))
    fitted: dict[str, Any] = {
        key: size for key in ("vocab_size_per_layer_input", "unpadded_vocab_size") if settings.get(key)
    }
    for role in ("bos_token", "eos_token"):
        token = names.get(role)
        token = token["content"] if isinstance(token, dict) else token
        fitted[f"{role}_id"] = tokenizer.token_to_id(token) if token else None
    # A padding token's embedding never learns, and nothing is padded here. Some architectures need one, though.
    pad = settings.get("pad_token_id")
    needs_pad = isinstance(pad, int) and (
        pads or "is_decoder" in settings or "gemma4" in settings.get("model_type", "")
    )
    return settings | fitted | {"vocab_size": size, "pad_token_id": min(pad or 0, size - 1) if needs_pad else None}
