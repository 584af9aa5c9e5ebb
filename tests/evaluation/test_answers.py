"""Tests that only a finished, final answer is judged, in any script and in any way of writing a number."""

import pytest

from orchestrator.evaluation.answers import chosen_option, final_answer, is_right
from orchestrator.evaluation.records import Answers, EvalRequest, Evaluation, Prompt, ThoughtMarks
from orchestrator.evaluation.scoring import ScoredEvaluation
from tests.data.real_templates import NAMES, RealTemplate

FORMULAS = (r"2 + \sqrt{3}", "(1,2)", "[2,5)", "x^2+1", "6 - 5i", r"\left( 3, \frac{\pi}{2} \right)", r"90^\circ")


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ("1/4", "3/4", False),
        ("1/2", "0.5", True),
        ("1 1/2 cups", "1.5", True),
        ("1\u00bd", "3/2", True),
        ("The answer is -\u00bd", "-1/2", True),
        ("The answer is \u2212\u00bd", "1/2", False),
        ("1000000/3", "1000001/3", False),
        ("0.333333", "1/3", True),
        ("0.33", "1/3", False),
        ("1000001", "1000000", False),
        ("7e-3", "2e-3", False),
        ("7e-9", "2e-9", False),
        ("2E-3 grams", "0.002", True),
        ("2 x 10^-3", "0.002", True),
        (r"$2 \times 10^{-3}$", "2e-3", True),
        (r"$7 \times 10^{-9}$", "2e-9", False),
        (r"\boxed{7e-3}", "0.007", True),
        (r"\boxed{\frac{5}{7}}", r"\frac{2}{7}", False),
        (r"So \frac{2}{7}.", "2/7", True),
        (r"\boxed{\dfrac{4}{14}} after 3 steps", r"\frac{2}{7}", True),
        (r"\boxed{12{,}500}", "500", False),
        ("12{,}500", "12500", True),
        (r"\boxed{31{,}200}", "31200", True),
        (r"\boxed{\$18.00}", "#### 18", True),
        (r"\boxed{18 \text{ dollars}}", "18", True),
        ("It costs $5, and then $12.", "12", True),
        ("-$5", "5", False),
        ("\u22126", "-6", True),
        ("50%", "0.5", True),
        ("50%", "50", True),
        (r"$\sqrt{8}$", r"2\sqrt{2}", True),
        (r"\sqrt{2}", "2", False),
        (r"3\pi", "3", False),
        ("2^10", "1024", True),
        ("2^10", "10", False),
        ("$x = 3$", "3", True),
        ("There are 4 values of $x$.", "4", True),
        (r"\boxed{x^2 + 2x + 1}", r"\boxed{(x+1)^2}", True),
        ("The answer is 5. No, wait: 7", "7", True),
        ("\u7b54\u6848\u662f-42\u3002", "-42", True),
        ("\u0664\u0662", "42", True),
        ("\uff14\uff12", "42", True),
        *((rf"So $\boxed{{{formula}}}$.", formula, True) for formula in FORMULAS),
        (r"\boxed{\sqrt{3}}", r"2 + \sqrt{3}", False),
        (r"\boxed{5}", "6 - 5i", False),
        (r"\boxed{-2}", "1,-2", False),
        ("4, 5", "5", False),
        ("A: 18", "18", True),
        ("2x+1", "3x+1", False),
        ("(1, 2)", "(3, 2)", False),
        (r"\[ 200,000 - 130,000 = 70,000 \]", "70000", True),
        (r"So \[ \text{Total cost} = 200 - 130 = 70 \text{ dollars} \]", "70", True),
        ("So $x = 1,200$", "1200", True),
        (r"\boxed{\text{70,000}}", "70000", True),
        ("The area is 25 m^2.", "25", True),
        ("25 cm\u00b2", "25", True),
        ("5 m", "5", True),
        (r"The answer is 5. Put it in \boxed{}", "5", True),
        ("At 3:45", "2:45", False),
        ("At 3:45.", "3:45", True),
        ("2\u221a3", "5\u221a3", False),
        ("It is \u221a8", r"2\sqrt{2}", True),
        ("3\u03c0", "3", False),
        ("5\u00b2", "25", True),
        ("\u20135", "5", False),
        ("50%", "0.5%", False),
        ("1 000 000", "1000000", True),
        ("1/0", "0", False),
        ("0", "#DIV/0!", None),
        ("502", "Err:502", None),
        ("4500.5", "4500,5", True),
        ("It is 4,500.50", "4.500,5", True),
        ("Das sind 4 500,5 kg.", "4500,5", True),
        ("-0.25", "-0,25", True),
        ("0.25", "-0,25", False),
        ("0.125", "12,5 %", True),
        ("5", "4,5 kg", False),
        ("Es sind 3,5 kg.", "4,5 kg", False),
        ("4.5", "4,5 kg", True),
        ("4.5", "4,500", False),
        (r"\boxed{2, 1}", "1,2", True),
        ("1.2", "(1,2)", False),
        ("9" * 5000, "9", False),
        (r"\boxed{12", "12", False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_numbers_and_formulas_are_compared_by_value(answer, reference, right):
    assert is_right(answer, reference, "number") is right


@pytest.mark.parametrize(
    ("answer", "reference", "metric", "right"),
    [
        ("\u042d\u0442\u043e \u043a\u043e\u0442\u0451\u043b.", "\u043a\u043e\u0442", "contains", False),
        ("\u042d\u0442\u043e \u041a\u041e\u0422.", "\u043a\u043e\u0442", "contains", True),
        ("Un caf\u00e9.", "caf", "contains", False),
        ("Un cafe\u0301.", "caf\u00e9", "contains", True),
        ("\u0915\u092e\u0932\u093e", "\u0915\u092e\u0932", "contains", False),  # A vowel sign continues the word.
        ("\uc11c\uc6b8\uc785\ub2c8\ub2e4", "\uc11c\uc6b8", "contains", True),
        ("\u7b54\u3048\u306fTokyo\u3067\u3059", "tokyo", "contains", True),
        ("\uff34\uff4f\uff4b\uff59\uff4f", "Tokyo", "exact", True),
        ("STRASSE", "Stra\u00dfe", "exact", True),
        ("It is 3/4.", "4", "contains", False),
        ("It is 40%.", "40", "contains", True),
    ],
    ids=ascii,
)
def test_words_are_whole_in_every_script(answer, reference, metric, right):
    assert is_right(answer, reference, metric) is right


@pytest.mark.parametrize(
    ("text", "final"),
    [
        ("<think>11?</think>99", "99"),
        ("11?</think>99", "99"),
        ("<think>Perhaps 11, but", None),
        ("<think>1</think>2<think>3", None),
        ("[THINK]11[/THINK]99", "99"),
        ("[THINK]11", None),
        ("<think>11</think><answer>99</answer>", "99"),
        ("<|channel|>analysis<|message|>11<|end|><|start|>assistant<|channel|>final<|message|>99", "99"),
        ("<|channel|>analysis<|message|>11", None),
        ("<|channel|>final<|message|>99", "99"),
    ],
)
def test_reasoning_is_not_taken_for_the_final_answer(text, final):
    assert final_answer(text) == final


@pytest.mark.parametrize("name", NAMES)
def test_the_reasoning_marks_of_real_templates_are_recognised(name):
    template = RealTemplate(name)
    row = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "99", "reasoning": "Is 11"}]}
    answers, _, tally = template.trained_answers(row)
    mark_texts = template.tokenizer.renderer(tools=False).dialect.written_thought_marks
    marks = mark_texts and ThoughtMarks(start=mark_texts[0], end=mark_texts[1])
    for prompt, answer in answers:
        for stop in template.stops(tally):
            answer = answer.removesuffix(stop)
        in_thought = prompt.rstrip().endswith(("<think>", *([marks.start] if marks else [])))
        assert final_answer(answer, marks, begins_in_thought=in_thought).strip() == "99"
        if "Is 11" in answer:
            assert final_answer(answer[: answer.index("Is 11") + 5], marks, begins_in_thought=in_thought) is None


def test_an_answer_that_was_cut_off_is_wrong_and_counted():
    request = EvalRequest(
        max_new_tokens=2, max_rows=3, metric="number", prompts=[Prompt(text="", tokens=(), reference="12")] * 3
    )
    tuned = Answers(texts=("12", "12", "<think>12"), cut_off=1, cut_off_at=(1,))
    scored = ScoredEvaluation(Evaluation(order=request, step=1, at=0, tuned=tuned))
    marks = [(sample["tuned_right"], sample["tuned_cut_off"]) for sample in scored.samples_json()]
    assert marks == [(True, False), (False, True), (False, True)]
    assert ("answers cut off", "", "2") in scored.rows() and scored.side_json(tuned)["cut_off"] == 2


@pytest.mark.parametrize(
    ("answer", "chosen"),
    [
        ("C", 2),
        ("(c)", 2),
        ("C. Pollock", 2),
        ("**C**", 2),
        ("pollock.", 2),
        ("A heron is a bird, so the answer is C.", 2),
        ("The answer is A fish called Pollock", 2),
        (r"\boxed{C}", 2),
        ("\u7b54\u6848\u662f\uff23", 2),
        ("It is the sea otter.", 3),
        ("A. Heron\nB. Otter\nC. Pollock", None),
        ("Heron or Pollock", None),
        ("Answer: C\n\nExplanation:\n- Option A: wrong\n- Option D: wrong", 2),
        ("C. Pollock\n\nOption A (Heron) is a bird.", 2),
        ("The answer is C because a heron flies.", 2),
        ("Option C is correct.", 2),
        ("C\n\nA heron flies.", 2),
        ("A is correct.", 0),
        ("The answer is: $C$", 2),
        (r"\boxed{\textbf{(C)}}", 2),
        ("I think it's (C).", 2),
        ("answer: c", 2),
        ("\u9009C\u3002", 2),
        ("\u041e\u0442\u0432\u0435\u0442: C", 2),
        ("Answer: A, C", None),
        ("B or C", None),
        ("E", None),
        ("", None),
    ],
    ids=ascii,
)
def test_an_option_is_named_by_its_letter_or_its_text(answer, chosen):
    assert chosen_option(answer, ["Heron", "Otter", "Pollock", "Sea otter"]) == chosen
