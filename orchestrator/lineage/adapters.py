"""Reads the settings of a PEFT adapter's folder, in a recipe's terms."""

import re
from typing import NamedTuple

from pydantic import ValidationError

from orchestrator.messages.errors import InputError
from orchestrator.models.config import Settings, read_settings
from orchestrator.models.files import model_file_names
from orchestrator.models.parts import is_tower
from orchestrator.models.weights import WeightFiles
from orchestrator.recipe.schema import Lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_LORA_WEIGHT_NAME = re.compile(r"(?P<path>.+)\.lora_(embedding_)?[AB](\.weight)?")
_OTHER_SUPPORTED_WEIGHTS = ("lora_magnitude_vector", "trainable_tokens_delta")
# The built-in trainer cannot reproduce an adapter that sets any of these.
_UNSUPPORTED_SETTINGS = (
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "exclude_modules",
    "layer_replication",
    "alora_invocation_tokens",
)
# These values of `init_lora_weights` leave the base unchanged. Others, such as PiSSA, rewrite it at each load.
_SUPPORTED_INITIALISATIONS = (None, True, False, "gaussian", "orthogonal", "eva")


class Adapter(NamedTuple):
    """An existing adapter, which a run can train further."""

    base: str | None
    revision: str | None
    lora: Lora
    tokens: tuple[int, ...]  # The adapter holds trained embedding rows for these tokens.


def is_adapter(location: str, revision: str | None) -> bool:
    """Returns whether a folder or hub repository holds an adapter, and no whole model."""
    names = model_file_names(location, revision)
    return CONFIG in names and not WeightFiles(location, revision).index()


def read_adapter(location: str, revision: str | None) -> Adapter:
    """Reads an adapter's settings. Raises InputError if it is no PEFT folder, or if orch cannot train it further."""
    config = read_settings(location, revision, CONFIG)
    if config is None or WEIGHTS not in model_file_names(location, revision):
        raise InputError(f"{location} is no PEFT folder: it needs {CONFIG} and {WEIGHTS}.")
    names = list(WeightFiles(location, revision, may_download=True).header(WEIGHTS))
    if reason := _why_unsupported(config, names):
        raise InputError(
            f"orch cannot go on from the adapter {location}, which {reason}. "
            "Merge it with PEFT's merge_and_unload, and name the result as `model`."
        )
    paths = [match["path"] for name in names if (match := _LORA_WEIGHT_NAME.fullmatch(name))]
    targets = {path.rpartition(".")[2] for path in paths if not path.removesuffix(".base_layer").endswith(".experts")}
    rows = config.get("trainable_token_indices") or ()
    try:
        lora = Lora(
            rank=config.get("r", 8),
            alpha=config.get("lora_alpha", 8),
            dropout=config.get("lora_dropout") or 0,
            targets=tuple(sorted(targets)),
            experts=bool(config.get("target_parameters")),
            use_dora=bool(config.get("use_dora")),
            use_rslora=bool(config.get("use_rslora")),
        )
        tokens = tuple(map(int, next(iter(rows.values())) if isinstance(rows, dict) else rows))
    except (ValidationError, TypeError, ValueError) as error:
        raise InputError(f"{location}/{CONFIG} has values that PEFT would not write. Copy it again.") from error
    return Adapter(config.get("base_model_name_or_path") or None, config.get("revision"), lora, tokens)


def _why_unsupported(config: Settings, names: list[str]) -> str | None:
    """Returns why orch cannot train this adapter further, as the end of a sentence, or None if it can."""
    if config.get("peft_type") != "LORA":
        return f"is of the type {config.get('peft_type')!r:.40}, and not LoRA"
    if setting := next((key for key in _UNSUPPORTED_SETTINGS if config.get(key) not in (None, {}, [])), None):
        return f"sets {setting}"
    if (initialisation := config.get("init_lora_weights")) not in _SUPPORTED_INITIALISATIONS:
        return f"changes its base as it loads, by {initialisation!r:.40}"
    for name in names:
        if is_tower(name):
            return f"adapts {name}, outside the text model"
        if not (_LORA_WEIGHT_NAME.fullmatch(name) or any(part in name for part in _OTHER_SUPPORTED_WEIGHTS)):
            return f"holds the whole of {name}"
    return None
