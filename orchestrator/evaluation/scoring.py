"""Score an evaluation's answers, and say how certain the result is. Nothing here does I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.evaluation.answers import chosen_option, final_answer, is_right
from orchestrator.evaluation.records import Answers, Evaluation, Prompt, ThoughtMarks
from orchestrator.recipe.values import Metric

_Z = 1.96  # This is the z-score of a 95% confidence interval.
_SIGNIFICANCE_LEVEL = 0.05


def final_or_none(text: str, prompt: Prompt, marks: ThoughtMarks | None) -> str | None:
    """Returns an answer to the prompt without its reasoning, or None if that reasoning never ends."""
    return final_answer(text, marks, begins_in_thought=bool(prompt.begins_thought))


def grade(final: str | None, prompt: Prompt, metric: Metric, marks: ThoughtMarks | None) -> bool | None:
    """Returns whether a final answer is right, or None if the prompt has no reference that the metric can use."""
    if prompt.options and prompt.right_option is not None:
        return chosen_option(final or "", prompt.options) == prompt.right_option
    reference = final_answer(prompt.reference or "", marks)
    return is_right(final or "", reference, metric) if reference else None


@dataclass(frozen=True)
class Score:
    right: int
    total: int

    @property
    def value(self) -> float:
        return self.right / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval, which holds for few rows and for scores near 0 and 1."""
        middle, n = self.right + _Z**2 / 2, self.total + _Z**2
        half = _Z * math.sqrt(self.right * (1 - self.value) + _Z**2 / 4)
        return max(0.0, (middle - half) / n), min(1.0, (middle + half) / n)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.0%} ({low:.0%} to {high:.0%})"


@dataclass(frozen=True)
class ScoredEvaluation:
    """Grades the answers of an evaluation.

    Methods take the base's or the tuned model's `Answers`, or None for no base.
    """

    evaluation: Evaluation

    def grades(self, answers: Answers | None) -> list[bool | None]:
        """Returns whether each answer is right, or None where there is no answer or no reference."""
        request = self.evaluation.order
        if answers is None:
            return [None] * len(request.prompts)
        pairs = zip(self._final_answers(answers), request.prompts, strict=True)
        return [grade(final, prompt, request.metric, request.thought_marks) for final, prompt in pairs]

    def cut_off(self, answers: Answers | None) -> list[bool | None]:
        """Returns whether each answer was left unfinished. Such an answer is never right."""
        prompts = self.evaluation.order.prompts
        return [final is None for final in self._final_answers(answers)] if answers else [None] * len(prompts)

    def cut_off_count(self, answers: Answers) -> int:
        return max(answers.cut_off, self.cut_off(answers).count(True))

    def _final_answers(self, answers: Answers) -> list[str | None]:
        """Returns each answer without its reasoning, or None where it was cut off."""
        request, cut_off = self.evaluation.order, set(answers.cut_off_at)
        return [
            None if index in cut_off else final_or_none(text, prompt, request.thought_marks)
            for index, (text, prompt) in enumerate(zip(answers.texts, request.prompts, strict=True))
        ]

    def score(self, answers: Answers | None) -> Score | None:
        judged = [is_correct for is_correct in self.grades(answers) if is_correct is not None]
        return Score(sum(judged), len(judged)) if judged else None

    def verdict(self) -> str:
        """Returns a sentence on whether tuning helped, by an exact sign test over the rows where the models differ."""
        if not self.score(self.evaluation.base):
            return ""
        pairs = list(zip(self.grades(self.evaluation.base), self.grades(self.evaluation.tuned), strict=True))
        gained, lost = pairs.count((False, True)), pairs.count((True, False))
        p_value = min(
            1.0, 2 * sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1)) / 2 ** (gained + lost)
        )
        word = "No clear difference" if p_value > _SIGNIFICANCE_LEVEL else "Better" if gained > lost else "Worse"
        return f"{word}: {gained:,} answers became right, and {lost:,} wrong (p = {p_value:.2g})."

    def side_json(self, answers: Answers | None) -> dict[str, Any]:
        """Returns one model's results for `--json`."""
        score = self.score(answers)
        return {
            "loss": answers.loss if answers else None,
            "score": score.value if score else None,
            "score_range": list(score.interval) if score else None,
            "cut_off": self.cut_off_count(answers) if answers else None,
            "tasks": answers.tasks if answers else {},
        }

    def samples_json(self) -> list[dict[str, Any]]:
        """Returns each prompt with both models' answers and their grades."""
        evaluation = self.evaluation
        base_texts: Sequence[str | None] = (
            evaluation.base.texts if evaluation.base else [None] * len(evaluation.tuned.texts)
        )
        columns = base_texts, evaluation.tuned.texts, self.grades(evaluation.base), self.grades(evaluation.tuned)
        cut_off = self.cut_off(evaluation.base), self.cut_off(evaluation.tuned)
        keys = "base", "tuned", "base_right", "tuned_right", "base_cut_off", "tuned_cut_off"
        return [
            {"prompt": prompt.text, "reference": prompt.reference} | dict(zip(keys, row, strict=True))
            for prompt, *row in zip(evaluation.order.prompts, *columns, *cut_off, strict=True)
        ]

    def rows(self) -> list[tuple[str, str, str]]:
        """Returns the rows of a table: what was measured, the base's result, and the tuned model's result."""
        evaluation, rows = self.evaluation, []
        base = evaluation.base or Answers()
        if score := self.score(evaluation.tuned):
            metric = (
                "multiple choice"
                if all(prompt.options for prompt in evaluation.order.prompts)
                else evaluation.order.metric
            )
            rows.append((f"{metric}, {score.total:,} rows", str(self.score(evaluation.base) or ""), str(score)))
        if any(
            counts := [self.cut_off_count(answers) if answers else 0 for answers in (evaluation.base, evaluation.tuned)]
        ):
            rows.append(("answers cut off", f"{counts[0]:,}" if evaluation.base else "", f"{counts[1]:,}"))
        if evaluation.tuned.loss is not None:
            rows.append(("loss on the references", _format_number(base.loss), _format_number(evaluation.tuned.loss)))
        for task, metrics in evaluation.tuned.tasks.items():
            names = (name for name in metrics if "_stderr" not in name)
            rows += [
                (f"{task} {name}", _format_metric(base.tasks.get(task, {}), name), _format_metric(metrics, name))
                for name in names
            ]
        return rows


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _format_metric(metrics: dict[str, float], name: str) -> str:
    """Formats one of lm-eval's metrics, with its 95% margin if lm-eval gave a standard error."""
    metric, comma, variant = name.partition(",")
    error = metrics.get(f"{metric}_stderr{comma}{variant}")
    return _format_number(metrics.get(name)) + ("" if error is None else f" +/- {_Z * error:.4f}")
