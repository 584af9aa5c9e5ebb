"""Tests how answers are judged, and how scores and their differences are reported."""

import pytest

from orchestrator.evaluation.answers import is_right
from orchestrator.evaluation.records import Answers, EvalRequest, Evaluation, Prompt
from orchestrator.evaluation.scoring import Score, ScoredEvaluation


@pytest.mark.parametrize(
    ("answer", "reference", "metric", "right"),
    [
        (" Paris\n", "paris", "exact", True),
        ("It is Paris.", "Paris", "exact", False),
        ("It is Paris.", "Paris", "contains", True),
        ("It is 112.", "12", "contains", False),
        ("\u662f\u5317\u4eac\u3002", "\u5317\u4eac", "contains", True),
        ("She makes $1,200.00.", "3 * 400 = <<3*400=1200>>1200\n#### 1200", "number", True),
        ("18, or rather 19", "#### 18", "number", False),
        ("It is -4", "4", "number", False),
        ("From 3-4", "4", "number", True),
        ("No idea", "4", "number", False),
        ("4", "four", "number", None),
    ],
)
def test_an_answer_is_judged_by_the_chosen_metric(answer, reference, metric, right):
    assert is_right(answer, reference, metric) is right


@pytest.mark.parametrize(
    ("right", "of", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))]
)
def test_the_confidence_interval_matches_newcombes_published_examples(right, of, interval):
    """The examples are from Newcombe, Statistics in Medicine 17 (1998), 857-872."""
    assert Score(right, of).interval == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("nnnnnnyy", "yyyyyyyy", "Better: 6 answers became right, and 0 wrong (p = 0.031)."),
        ("nnnnnyyy", "yyyyyyyy", "No clear difference: 5 answers became right, and 0 wrong (p = 0.062)."),
        ("yyyyyyyy", "nnnnnnny", "Worse: 0 answers became right, and 7 wrong (p = 0.016)."),
        ("yyyynnnn", "yyyynnnn", "No clear difference: 0 answers became right, and 0 wrong (p = 1)."),
    ],
)
def test_a_gain_is_claimed_only_where_chance_cannot_explain_it(before, after, verdict):
    request = EvalRequest(prompts=(Prompt(text="?", tokens=(), reference="y"),) * 8, max_new_tokens=1, max_rows=8)
    evaluation = Evaluation(
        order=request, step=1, at=0, base=Answers(texts=tuple(before)), tuned=Answers(texts=tuple(after))
    )
    assert ScoredEvaluation(evaluation).verdict() == verdict


@pytest.mark.parametrize("metric", ["contains", "number"])
def test_part_of_a_number_is_not_that_number(metric):
    assert not any(is_right(f"It is {other}.", "5", metric) for other in ("2.5", ".5", "-5", "5.25", "5,000"))
    assert all(is_right(answer, "5", metric) for answer in ("It is 5.", "so...5", "Try 4, 5", "pages 4-5", "Done.5"))
    assert is_right("It is -.5", "-0.5", "number")
