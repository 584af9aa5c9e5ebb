"""Score an evaluation's answers, and say how sure the result is. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.evaluation.answers import chosen_option, final_answer, is_right
from orchestrator.evaluation.records import Answers, Evaluation, Prompt

_Z = 1.96  # For 95%.
_CHANCE = 0.05


@dataclass(frozen=True)
class Score:
    right: int
    of: int

    @property
    def value(self) -> float:
        return self.right / self.of

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, which holds for few rows and near 0 and 1."""
        middle, n = self.right + _Z**2 / 2, self.of + _Z**2
        half = _Z * math.sqrt(self.right * (1 - self.value) + _Z**2 / 4)
        return max(0.0, (middle - half) / n), min(1.0, (middle + half) / n)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.0%} ({low:.0%} to {high:.0%})"


@dataclass(frozen=True)
class Scored:
    evaluation: Evaluation

    def marks(self, answers: Answers | None) -> list[bool | None]:
        order = self.evaluation.order
        if answers is None:
            return [None] * len(order.prompts)
        return [self._mark(*each) for each in zip(self._finals(answers), order.prompts, strict=True)]

    def cut_off(self, answers: Answers | None) -> list[bool | None]:
        """Returns which answers were never finished. Those are never right."""
        prompts = self.evaluation.order.prompts
        return [each is None for each in self._finals(answers)] if answers else [None] * len(prompts)

    def cut_off_count(self, answers: Answers) -> int:
        return max(answers.cut_off, self.cut_off(answers).count(True))

    def _finals(self, answers: Answers) -> list[str | None]:
        order, cut_off = self.evaluation.order, set(answers.cut_off_at)
        return [
            None
            if at in cut_off
            else final_answer(text, order.thought_marks, begins_in_thought=bool(each.begins_thought))
            for at, (text, each) in enumerate(zip(answers.texts, order.prompts, strict=True))
        ]

    def _mark(self, final: str | None, prompt: Prompt) -> bool | None:
        order = self.evaluation.order
        if prompt.options and prompt.right_option is not None:
            return chosen_option(final or "", prompt.options) == prompt.right_option
        reference = final_answer(prompt.reference or "", order.thought_marks)
        return is_right(final or "", reference, order.metric) if reference else None

    def score(self, answers: Answers | None) -> Score | None:
        judged = [mark for mark in self.marks(answers) if mark is not None]
        return Score(sum(judged), len(judged)) if judged else None

    def verdict(self) -> str:
        """By an exact sign test over the rows in which the two differ."""
        if not self.score(self.evaluation.base):
            return ""
        pairs = list(zip(self.marks(self.evaluation.base), self.marks(self.evaluation.tuned), strict=True))
        gained, lost = pairs.count((False, True)), pairs.count((True, False))
        chance = min(
            1.0, 2 * sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1)) / 2 ** (gained + lost)
        )
        word = "No clear difference" if chance > _CHANCE else "Better" if gained > lost else "Worse"
        return f"{word}: {gained:,} answers became right, and {lost:,} wrong (p = {chance:.2g})."

    def side_json(self, answers: Answers | None) -> dict[str, Any]:
        score = self.score(answers)
        return {
            "loss": answers.loss if answers else None,
            "score": score.value if score else None,
            "score_range": list(score.interval) if score else None,
            "cut_off": self.cut_off_count(answers) if answers else None,
            "tasks": answers.tasks if answers else {},
        }

    def samples_json(self) -> list[dict[str, Any]]:
        found = self.evaluation
        before: Sequence[str | None] = found.base.texts if found.base else [None] * len(found.tuned.texts)
        columns = before, found.tuned.texts, self.marks(found.base), self.marks(found.tuned)
        cut_off = self.cut_off(found.base), self.cut_off(found.tuned)
        keys = "base", "tuned", "base_right", "tuned_right", "base_cut_off", "tuned_cut_off"
        return [
            {"prompt": prompt.text, "reference": prompt.reference} | dict(zip(keys, row, strict=True))
            for prompt, *row in zip(found.order.prompts, *columns, *cut_off, strict=True)
        ]

    def rows(self) -> list[tuple[str, str, str]]:
        """What was measured, of the base and of the result."""
        found, rows = self.evaluation, []
        base = found.base or Answers()
        if score := self.score(found.tuned):
            metric = "multiple choice" if all(each.options for each in found.order.prompts) else found.order.metric
            rows.append((f"{metric}, {score.of:,} rows", str(self.score(found.base) or ""), str(score)))
        if any(counts := [self.cut_off_count(each) if each else 0 for each in (found.base, found.tuned)]):
            rows.append(("answers cut off", f"{counts[0]:,}" if found.base else "", f"{counts[1]:,}"))
        if found.tuned.loss is not None:
            rows.append(("loss on the references", _figure(base.loss), _figure(found.tuned.loss)))
        for task, metrics in found.tuned.tasks.items():
            names = (name for name in metrics if "_stderr" not in name)
            rows += [
                (f"{task} {name}", _measure(base.tasks.get(task, {}), name), _measure(metrics, name)) for name in names
            ]
        return rows


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def _measure(metrics: dict[str, float], name: str) -> str:
    metric, comma, variant = name.partition(",")
    error = metrics.get(f"{metric}_stderr{comma}{variant}")
    return _figure(metrics.get(name)) + ("" if error is None else f" +/- {_Z * error:.4f}")
