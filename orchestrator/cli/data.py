"""`orch data`: prepares a recipe's data, and shows what the model will see."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.units import size
from orchestrator.text.cleaning import strip_control_codes

if TYPE_CHECKING:
    from orchestrator.data.preparation import Prepared
    from orchestrator.data.prepared.summary import TextSpans
    from orchestrator.recipe.schema import Recipe
    from orchestrator.runs.records.training_inputs import DataInfo

# An example is shown as spans of trained and untrained text. Unless it is shown whole, these limits shorten it.
_MAX_SPAN_CHARS = 600
_MAX_SPANS = 12
_TEMPLATE_DESCRIPTIONS = {
    "model": "the model's own",
    "recipe": "data.chat_template",
    "default": 'the default ("User: ...\\nAssistant: ..."), as the model has none',
    None: "not used",
}


def data(
    recipe: common.RecipeArg,
    sets: common.SetOpt = None,
    as_json: common.JsonOpt = False,
    row: Annotated[
        str | None, typer.Option("--row", metavar="N|FILE:LINE", help="Show this row in full, and prepare nothing.")
    ] = None,
    remote: Annotated[bool, typer.Option("--remote", help="Prepare it on a rented machine without GPUs.")] = False,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    yes: common.YesOpt = False,
) -> None:
    """Prepare a recipe's data, and show what is trained."""
    from orchestrator.lineage.resolve import resolve_recipe
    from orchestrator.recipe.load import load_recipe

    loaded_recipe = resolve_recipe(load_recipe(recipe, sets or ()), store)
    if remote and row is not None:
        raise InputError("--row reads one row on this computer. Leave out --remote.")
    if not remote and (provider or (store and not loaded_recipe.start.parent)):
        raise InputError("--store and --provider say where --remote works. Add that, or leave them out.")
    if row is not None:
        _show_row(loaded_recipe, row, as_json)
    elif remote:
        from orchestrator.cli.data_remote import prepare_remotely

        _show_prepared(
            loaded_recipe, prepare_remotely(loaded_recipe, store, provider, yes=yes, as_json=as_json), as_json
        )
    else:
        from orchestrator.data.lookup import find_or_prepare

        with output.show_progress("Preparing the data") as progress:
            prepared = find_or_prepare(loaded_recipe, None, progress, output.warn)
        _show_prepared(loaded_recipe, prepared, as_json)


def _show_row(recipe: "Recipe", row: str, as_json: bool) -> None:
    from orchestrator.data.row_view import view_row

    with output.show_progress(f"Looking for row {row:.80}"):
        view = view_row(recipe, row)
    if as_json:
        output.show_json({"where": view.where, **_examples_json(view.examples), "warnings": view.notes})
    elif view.examples:
        _show_examples(strip_control_codes(view.where), view.examples, whole=True)
    else:
        output.show(f"Nothing of {strip_control_codes(view.where)} is trained.", "bold")
    for note in view.notes:
        output.warn(note)


def _show_prepared(recipe: "Recipe", prepared: "Prepared", as_json: bool) -> None:
    from orchestrator.data.preparation import epochs_per_source, warnings_for
    from orchestrator.defaults import display
    from orchestrator.defaults.training import derive_settings, total_steps

    recipe, derived = derive_settings(recipe, prepared.info)
    try:
        warnings = warnings_for(recipe, prepared)
    except OrchError as error:  # The data is still worth showing. Only `orch launch` refuses it.
        warnings = [*prepared.notes, str(error)]
    steps, summary = total_steps(recipe, prepared.info), prepared.summary
    examples = [summary.example, *summary.more_examples]
    epochs = epochs_per_source(recipe, prepared)
    sources = [
        source.model_dump() | {"epochs": source_epochs}
        for source, source_epochs in zip(summary.sources, epochs, strict=True)
    ]
    if as_json:
        extras = {"steps": steps, "template": summary.template, "split": summary.split, "sources": sources}
        settings = {"batch_size": recipe.batch_size, "derived": display.as_json(derived)}
        info = prepared.info.model_dump(exclude={"format", "examples", "images"})
        if images := prepared.info.images:
            counts = images.model_dump(include={"shown", "stored", "stored_bytes"})
            info["images"] = counts | {"tokens": images.features}
        output.show_json(info | extras | settings | _examples_json(examples) | {"warnings": warnings})
    else:
        _show_examples("The first example" if len(examples) == 1 else "The first row", examples, whole=False)
        _show_counts(prepared, steps, recipe)
        _show_sources(sources)
        if derived:
            output.show("")
            output.show_table(display.HEADERS, display.as_rows(derived))
    for warning in warnings:
        output.warn(warning)


def _examples_json(examples: Sequence["TextSpans"]) -> dict[str, Any]:
    listed = [[{"text": text, "trained": trained} for text, trained in spans] for spans in examples]
    return {"example": listed[0] if listed else [], "examples": listed}


def _show_examples(title: str, examples: Sequence["TextSpans"], *, whole: bool) -> None:
    from rich.text import Text

    console = output.console()
    coloured = console.color_system is not None and not console.no_color
    output.show(f"{title}, with the trained tokens {'in green' if coloured else 'in [[ ]]'}:\n", "bold")
    for number, spans in enumerate(examples, 1):
        if len(examples) > 1:
            output.show(f"Example {number}:", "bold")
        styled, shown_spans = Text(), spans if whole else spans[:_MAX_SPANS]
        for text, trained in shown_spans:
            if len(text) > _MAX_SPAN_CHARS and not whole:
                text = f"{text[: _MAX_SPAN_CHARS // 2]} ... {text[-_MAX_SPAN_CHARS // 2 :]}"
            styled.append(
                strip_control_codes(f"[[{text}]]" if trained and not coloured else text), "green" if trained else "dim"
            )
        console.print(styled.append(" ..." if len(spans) > len(shown_spans) else ""), end="\n\n")


def _show_counts(prepared: "Prepared", steps: int, recipe: "Recipe") -> None:
    info, summary, batch_size = prepared.info, prepared.summary, recipe.batch_size
    held_out = f"; {info.eval_sequences:,} more held out" if info.eval_sequences else ""
    filled, trained = info.tokens / (info.sequences * info.seq_len), info.trained_tokens / info.tokens
    split = f"{summary.split:,} into several examples, as the template rewrites earlier turns"
    facts = {
        "Rows": f"{info.rows:,} read, {info.skipped:,} skipped with nothing to train, {info.truncated:,} truncated",
        "Removed": f"{info.removed:,} from training, as they are evaluated" if info.removed else "",
        "Split": split if summary.split else "",
        "Read as": "; ".join(summary.shapes),
        "Not used": ", ".join(summary.unused_columns),
        "Template": _TEMPLATE_DESCRIPTIONS[summary.template],
        "Tokens": f"{info.tokens:,}, of which {info.trained_tokens:,} trained ({trained:.0%})",
        "Images": _describe_images(info) if info.images else "",
        "Sequences": f"{info.sequences:,} of up to {info.seq_len:,} tokens, {filled:.1%} full{held_out}",
        "Steps": f"{steps:,} of {batch_size:,} sequences: {steps * batch_size / info.sequences:,.2f} epochs",
        "Labels": f"{info.undesirable_share:.0%} false" if recipe.training.objective.rows == "labelled" else "",
        "Fingerprint": info.fingerprint,
    }
    if recipe.new_tokens:
        answers = f"{recipe.samples:,} to each prompt, of up to {recipe.new_tokens:,} tokens"
        facts["Tokens"] = f"{info.tokens:,} in the prompts. What is trained is the model's own answers: {answers}"
    output.show_table(["", ""], [fact for fact in facts.items() if fact[1]])


def _describe_images(info: "DataInfo") -> str:
    assert info.images
    images = info.images
    each = f", {images.features / images.shown:,.0f} each" if images.shown else ""
    return (
        f"{images.shown:,} in the trained rows, which fill {images.features:,} tokens{each}; "
        f"{images.stored:,} stored in {size(images.stored_bytes)}"
    )


def _show_sources(sources: Sequence[dict[str, Any]]) -> None:
    columns = {"rows": "rows", "skipped": "skipped", "tokens": "tokens", "held out": "eval_sequences"}
    rows = [
        (
            source["name"],
            *(f"{source[key]:,}" for key in columns.values()),
            f"{source['share']:.1%}",
            f"{source['epochs']:,.2f}",
        )
        for source in sources
    ]
    if rows:
        output.show("")
        output.show_table(["Source", *(f">{title}" for title in (*columns, "share", "epochs"))], rows)
