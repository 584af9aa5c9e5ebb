"""Writes an export's model card: what the model is, how it was made, what it scored and cost, and how to use it."""

import os

import yaml

from orchestrator import __version__
from orchestrator.evaluation.records import held_out_loss, latest_evaluation
from orchestrator.evaluation.scoring import ScoredEvaluation
from orchestrator.files import hub
from orchestrator.lineage.dependants import ancestors
from orchestrator.messages.units import usd
from orchestrator.models.export_formats import USAGE_WITH_IMAGES, ExportFormat
from orchestrator.models.gguf import GgufCheck
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.secrets import redactor_for
from orchestrator.runs.repeat import as_trained
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store


def model_card(
    store: Store, run: str, step: int, export_format: ExportFormat, *, name: str, check: GgufCheck | None = None
) -> str:
    """Returns the card as Markdown.

    The card may be published, so it names no bucket and no environment variable, and a folder only by its last part.
    """
    status = read_status(store, run)
    spec, recipe = status.spec, as_trained(status)
    assert recipe.data and spec.data
    base, sources = str(recipe.model), [source.path for source in recipe.data.sources]
    metadata = {
        "library_name": export_format.card.library,
        "pipeline_tag": "image-text-to-text" if spec.setup.has_images else "text-generation",
        "base_model": base if hub.is_hub_id(base) and not recipe.training.from_scratch else None,
        "datasets": [source for source in sources if hub.is_hub_id(source)],
        "tags": ["orch", *recipe.training.name.split()],
    }
    machines = dict.fromkeys(
        f"{attempt.candidate.offer.gpu_count}x {attempt.candidate.offer.gpu}"
        for attempt in status.state.attempts
        if attempt.candidate.offer.gpu_count
    )
    facts = {
        "architecture of" if recipe.training.from_scratch else "base": _public_name(base)
        if hub.is_hub_id(base) or not recipe.start.parent
        else None,
        "goes on from": ", which goes on from ".join(ancestors(store, spec)),
        "method": recipe.training.name + (", merged" if export_format.needs_merge(recipe.training) else ""),
        "data": f"{', '.join(map(_public_name, sources))}: {spec.data.rows:,} rows, {spec.data.tokens:,} tokens",
        "step": f"{step:,} of {status.total_steps or step:,}",
        "cooldown": status.cooldown.describe(),
        "machines": ", ".join(machines),
        "cost": usd(status.spent_usd) if spec.billed else None,
    }
    card = export_format.card
    usage = card.usage_with_new_tokens if spec.setup.vocabulary and card.usage_with_new_tokens else card.usage
    usage = USAGE_WITH_IMAGES if spec.setup.has_images else usage
    parts = [
        f"---\n{_as_yaml({key: value for key, value in metadata.items() if value})}---\n",
        f"# {run}\n\nTrained with orch {__version__}.\n",
        _table(("", ""), [(key, value) for key, value in facts.items() if value]),
        *_scores_section(store, status, step),
        *([f"## Quantisation\n\n{' '.join([check.summary, *check.warnings])}\n"] if check else []),
        f"## Settings\n\n```yaml\n{_settings_yaml(recipe)}```\n",
        f"## Use\n\n{usage.format(run=run, name=name, type=export_format.weight_type)}",
    ]
    return redactor_for(recipe)("\n".join(parts))


def _scores_section(store: Store, status: Status, step: int) -> list[str]:
    evaluation = latest_evaluation(store, status.spec.name, step)
    rows = ScoredEvaluation(evaluation).rows() if evaluation else []
    if (after := held_out_loss(store, status.spec.name, step)) is not None:
        objective = status.spec.recipe.training.objective
        before = "" if status.held_out_before is None else f"{status.held_out_before:.4f}"
        rows.append((f"held-out {objective.held_out_name}", before, f"{objective.held_out_value(after):.4f}"))
    verdict = (
        [f"On {evaluation.order.source}. {text}\n"]
        if evaluation and (text := ScoredEvaluation(evaluation).verdict())
        else []
    )
    return ["## Scores\n", _table(("", "before", "after"), rows), *verdict] if rows else []


def _settings_yaml(recipe: Recipe) -> str:
    sections = {
        "train": True,
        "data": {"seq_len", "pack", "max_image_pixels"},
        "lora": recipe.training.adapter,
        "extend_context": True,
    }
    of_objective = {key.partition(".")[0]: True for key in recipe.training.objective.recipe_keys}
    included = {key: value for key, value in (of_objective | sections).items() if value}
    settings = recipe.model_dump(mode="json", include=included, exclude_none=True)  # type: ignore[arg-type]
    for key in () if recipe.train.cools_down else ("cooldown", "cooldown_ratio"):  # Other schedules refuse these.
        del settings["train"][key]
    for entry in settings.get("grpo", {}).get("reward", ()):
        entry["reward"] = os.path.basename(entry["reward"])
    if recipe.distill.teacher:
        settings["distill"] = {
            "teacher": _public_name(recipe.distill.adapter or recipe.distill.teacher),
            "max_new_tokens": recipe.new_tokens,
        }
    for section, key, is_used in (
        ("train", "sampler", recipe.new_tokens),
        ("train", "freeze_vision_tower", not recipe.train.freeze_vision_tower),
        ("dpo", "simpo_gamma", recipe.dpo.loss == "simpo"),
    ):
        if not is_used:
            settings.get(section, {}).pop(key, None)
    if not recipe.training.objective.imitates:  # Such an objective trains without dropout.
        settings.get("lora", {}).pop("dropout", None)
    return _as_yaml(settings)


def _public_name(location: str) -> str:
    """Returns a hub id as it is, and only the last part of a path or a bucket's URL."""
    return location if hub.is_hub_id(location) else os.path.basename(location.rstrip("/"))


def _as_yaml(settings: object) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _table(head: tuple[str, ...], rows: "list[tuple[str, str]] | list[tuple[str, str, str]]") -> str:
    def line(cells: tuple[str, ...]) -> str:
        texts = (" ".join(cell.split()).replace("|", "\\|").replace("<", "&lt;") for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    return line(head) + "|---" * len(head) + "|\n" + "".join(map(line, rows))
