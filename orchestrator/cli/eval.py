"""`orch eval`: shows a run's answers and scores, and generates them first if they are not stored."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import common, output
from orchestrator.messages.errors import OrchError

if TYPE_CHECKING:
    from orchestrator.evaluation.records import Evaluation
    from orchestrator.results.evaluate import RunEvaluation

_SHOWN_CHARS = 300


def eval(
    run: common.RunArg,
    path: Annotated[
        str | None, typer.Option("--path", metavar="FILE", help="Prompts, with or without answers.")
    ] = None,
    metric: Annotated[str | None, typer.Option("--metric", metavar="M", help="exact, contains or number.")] = None,
    step: common.StepOpt = None,
    samples: Annotated[int, typer.Option("--samples", metavar="N", min=0, help="How many answers to show.")] = 3,
    sets: common.SetOpt = None,
    store: common.StoreOpt = None,
    provider: common.ProviderOpt = None,
    prices: common.PricesOpt = None,
    yes: common.YesOpt = False,
    as_json: common.JsonOpt = False,
) -> None:
    """Show a run's answers and scores beside its base's. Those that are not stored yet are generated."""
    with output.show_progress(f"Reading {run}"):
        from orchestrator.launch.options import LaunchOptions
        from orchestrator.results.evaluate import RunEvaluation
        from orchestrator.runs.locate import find_store

        all_sets = [
            *(sets or ()),
            *(f"eval.{key}={value}" for key, value in (("path", path), ("metric", metric)) if value),
        ]
        eval_sets = [setting.strip() for setting in all_sets if setting.strip().startswith("eval.")]
        request = RunEvaluation(find_store(store, run), run, step, eval_sets)
        evaluation = request.find_stored()
    if request.order and not evaluation:
        from orchestrator.cli.inference import run_inference
        from orchestrator.evaluation.records import latest_evaluation

        with output.show_progress("Planning"):
            launch_plan = request.plan(
                LaunchOptions(provider=provider, prices=prices),
                [setting for setting in all_sets if setting.strip() not in eval_sets],
            )
        run_inference(launch_plan, yes)
        # If only the benchmarks failed, the answers are stored without them, with a note of the failure.
        if not (evaluation := request.find_stored() or latest_evaluation(request.store, run, request.result.step)):
            raise OrchError(f"The answers of {run} are missing from the store. Run this again.")
    try:
        rewards = request.rewards(evaluation)
    except OrchError as error:  # The other scores hold, although these rows may lack a column that a function needs.
        rewards = (None, None)
        output.warn(f"The answers get no reward. {error}")
    if as_json:
        output.show_json(request.to_json(evaluation, rewards))
    else:
        _show(request, evaluation, rewards, samples)


def _show(
    request: "RunEvaluation", evaluation: "Evaluation | None", rewards: tuple[float | None, float | None], samples: int
) -> None:
    from orchestrator.evaluation.scoring import ScoredEvaluation

    rows = ScoredEvaluation(evaluation).rows() if evaluation else []
    objective = request.result.spec.recipe.training.objective
    held_out = [None if loss is None else objective.held_out_value(loss) for loss in request.held_out()]
    for name, values in (("reward", rewards), (f"held-out {objective.held_out_name}", held_out)):
        if any(value is not None for value in values):
            before, after = ("" if value is None else f"{value:.4f}" for value in values)
            rows.append((name, before, after))
    if rows:
        output.show_table(("", ">base", f">{request.run} at step {request.result.step:,}"), rows)
    if not evaluation:
        output.show(f"For answers and a score, give prompts: orch eval {request.run} --path FILE")
        return
    scored = ScoredEvaluation(evaluation)
    if verdict := scored.verdict():
        output.show(f"{verdict} The ranges hold with 95% confidence.", "bold")
    for note in evaluation.order.notes:
        output.warn(note)
    for name, answers in (("base", evaluation.base), ("result", evaluation.tuned)):
        if answers and (count := scored.cut_off_count(answers)):
            output.warn(f"{count:,} answers of the {name} were cut off, and count as wrong. Raise eval.max_new_tokens.")
    if evaluation.in_4_bits:
        output.show(f"The base was in 4 bits, as in training. For an export's 16: orch eval {request.run} --path FILE")
    for sample in sorted(scored.samples_json(), key=lambda pair: pair["base_right"] == pair["tuned_right"])[:samples]:
        output.show()
        for key in ("prompt", "reference", "base", "tuned"):
            if (text := sample[key]) is not None:
                mark = {True: " (right)", False: " (wrong)"}.get(sample.get(f"{key}_right"), "")  # type: ignore[arg-type]
                line = " ".join(text.split())
                output.show(f"{key:<10}{line[:_SHOWN_CHARS]}{'...' * (len(line) > _SHOWN_CHARS)}{mark}")
