"""Judge answers by their references, and say how sure the result is. Pure."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from orchestrator.evaluation.records import Answers, Evaluation
from orchestrator.recipe.schema import Metric

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])-?\.\d+")
_Z = 1.96  # For 95%.
_CHANCE = 0.05


def is_right(answer: str, reference: str, metric: Metric) -> bool | None:
    """None if the reference cannot judge. Reasoning does not count, nor do case and spacing."""
    given, wanted = (" ".join(text.rpartition("</think>")[2].casefold().split()) for text in (answer, reference))
    if metric == "number":
        number = _last_number(wanted)
        return None if number is None else _last_number(given) == number
    if metric == "contains":
        numbers = [found.span() for found in _NUMBER.finditer(given)]
        return any(
            not any(start < edge < end for edge in found.span() for start, end in numbers)  # 5 is not in 2.5 or -5.
            for found in re.finditer(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9])", given)
        )
    return given == wanted


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(found[-1].replace(",", "")) if found else None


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
        pairs = zip(answers.texts, order.prompts, strict=True)
        return [is_right(text, each.reference, order.metric) if each.reference else None for text, each in pairs]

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
            "tasks": answers.tasks if answers else {},
        }

    def samples_json(self) -> list[dict[str, Any]]:
        found = self.evaluation
        before: Sequence[str | None] = found.base.texts if found.base else [None] * len(found.tuned.texts)
        columns = before, found.tuned.texts, self.marks(found.base), self.marks(found.tuned)
        return [
            {"prompt": prompt.text, "reference": prompt.reference}
            | dict(zip(("base", "tuned", "base_right", "tuned_right"), row, strict=True))
            for prompt, *row in zip(found.order.prompts, *columns, strict=True)
        ]

    def rows(self) -> list[tuple[str, str, str]]:
        """What was measured, of the base and of the result."""
        found, rows = self.evaluation, []
        base = found.base or Answers()
        if score := self.score(found.tuned):
            rows.append((f"{found.order.metric}, {score.of:,} rows", str(self.score(found.base) or ""), str(score)))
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
