"""Tests that an evaluation's prompt is what the model gets at inference."""

import pytest
from transformers import AutoTokenizer

from orchestrator.data.tokenizing.tokenizer import load_tokenizer
from orchestrator.evaluation.prompts import build_request, without_trained
from orchestrator.messages.errors import InputError
from orchestrator.recipe.schema import Eval
from tests.data.test_pairs import TEMPLATE
from tests.data.workspace import DataWorkspace, turns, user


@pytest.fixture
def chat(tmp_path, tiny_model):
    """Returns a workspace whose model has a chat template."""
    return DataWorkspace(tmp_path, tiny_model).with_template(TEMPLATE)


def eval_request(chat, content, name="test.jsonl", **settings):
    """Writes a file of prompts, and returns the request that evaluates it."""
    path = chat.write(content, name)
    return build_request(Eval(path=str(path), **settings), load_tokenizer(chat.recipe(path)))


@pytest.mark.parametrize(
    ("content", "name", "asked", "reference"),
    [
        ([{"question": "Q", "answer": "A"}], "test.jsonl", [user("Q")], "A"),
        ([{"prompt": "Q"}], "test.jsonl", [user("Q")], None),
        ([{"prompt": "Q", "completion": ""}], "test.jsonl", [user("Q")], None),
        ([{"text": "Q"}], "test.jsonl", [user("Q")], None),
        ([{"messages": turns("Hi", "Hello", "Q", "A")}], "test.jsonl", turns("Hi", "Hello", "Q"), "A"),
        ([{"messages": turns("Hi", "Hello", "Q")}], "test.jsonl", turns("Hi", "Hello", "Q"), None),
        ([{"conversations": [{"from": "human", "value": "Q"}]}], "test.jsonl", [user("Q")], None),
        ("\ufeffprompt,answer\r\nQ,A\r\n", "test.csv", [user("Q")], "A"),
        ("prompt\nQ\n", "test.csv", [user("Q")], None),
        ("\nQ\n\n", "prompts.txt", [user("Q")], None),
    ],
)
def test_a_prompt_has_the_tokens_that_transformers_gives_the_row(chat, content, name, asked, reference):
    (prompt,) = eval_request(chat, content, name).prompts
    tokenizer = AutoTokenizer.from_pretrained(chat.model)
    assert list(prompt.tokens) == tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert (prompt.text, prompt.reference) == ("Q", reference)
    assert tokenizer.decode(prompt.reference_tokens) == ("A<|eot|>" if reference else "")


def test_only_the_first_rows_are_read_and_a_row_that_is_left_out_is_named(chat):
    request = eval_request(
        chat, [{"prompt": "Q" * 40_000, "answer": "A"}, *[{"prompt": "Q", "answer": "A"}] * 9], max_rows=4
    )
    assert len(request.prompts) == 3 and "test.jsonl:1" in request.notes[0]


def test_unknown_columns_are_refused(chat):
    with pytest.raises(InputError, match=r"test.jsonl:1: .*foo"):
        eval_request(chat, [{"foo": "Q", "bar": "A"}])


OPTIONS = ["Heron", "Otter", "Pollock"]
LISTED = "Fish?\n\nA. Heron\nB. Otter\nC. Pollock"


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Fish?", "subject": "zoo", "choices": OPTIONS, "answer": 2},
        {"question": "Fish?", "options": OPTIONS, "answer": "C", "answer_index": 2},
        {"question": "Fish?", "choices": {"text": OPTIONS, "label": ["A", "B", "C"]}, "answerKey": "C"},
        {"question": "Fish?", "choices": {"text": OPTIONS, "label": ["1", "2", "3"]}, "answerKey": "3"},
        {
            "question": "Fish?",
            "choices": [{"label": k, "text": v} for k, v in zip("ABC", OPTIONS, strict=True)],
            "answer": "C",
        },
        {
            "question": "Fish?",
            "options": dict(zip("ABC", OPTIONS, strict=True)),
            "answer": "Pollock",
            "answer_idx": "C",
        },
        {"question": "Fish?", "options": ["A)Heron", "B)Otter", "C)Pollock"], "correct": "C"},
        {"question": "Fish?", "choices": OPTIONS, "answer": "Pollock"},
        {"question": "Fish?", "choices": OPTIONS, "answer": 3},
        {"question": "Fish?", "A": "Heron", "B": "Otter", "C": "Pollock", "answer": "C"},
        {"question": "Fish?", "opa": "Heron", "opb": "Otter", "opc": "Pollock", "cop": 2},
        {"question": "Fish?", "answerA": "Heron", "answerB": "Otter", "answerC": "Pollock", "label": "3"},
        {"sentence": "Fish?", "option1": "Heron", "option2": "Otter", "option3": "Pollock", "answer": "3"},
        {"ctx": "Fish?", "ctx_a": "", "endings": OPTIONS, "label": "2"},
        {"question": "Fish?", "mc1_targets": {"choices": OPTIONS[::-1], "labels": [1, 0, 0]}},
        "question,choices,answer\nFish?,\"['Heron' 'Otter' 'Pollock']\",2\n",
        "question,A,B,C,answerKey\nFish?,Heron,Otter,Pollock,C\n",
    ],
)
def test_multiple_choice_is_read_as_data_sets_store_it(chat, row):
    (prompt,) = (eval_request(chat, row, "test.csv") if isinstance(row, str) else eval_request(chat, [row])).prompts
    assert prompt.text.startswith(LISTED) and (prompt.options, prompt.right_option) == (tuple(OPTIONS), 2)
    assert prompt.reference in ("C", "Pollock")


def test_all_rows_together_decide_whether_answers_count_from_zero(chat):
    def right_options(*answers, choices=OPTIONS):
        rows = [{"question": "Fish?", "choices": choices, "answer": answer} for answer in answers]
        return [prompt.right_option for prompt in eval_request(chat, rows).prompts]

    assert (right_options(1, 2), right_options(1, 3), right_options(1, 7, choices=[7, 5, 1])) == (
        [1, 2],
        [0, 2],
        [2, 0],
    )
    with pytest.raises(InputError, match="neither from 0 nor from 1"):
        right_options(0, 3)


@pytest.mark.parametrize(
    ("rows", "answers"),
    [
        ([{"choices": ["1", "2", "3"], "answer": "2"}, {"choices": ["3", "4", "5"], "answer": "3"}], ["2", "3"]),
        ([{"choices": ["1", "2", "3"], "answer": "2"}, {"choices": ["7", "4", "5"], "answer": "0"}], ["A", "C"]),
        ([{"options": OPTIONS, "answer": 1}, {"options": OPTIONS, "answer": 3}], ["A", "C"]),
        ([{"A": "x", "B": None, "C": "z", "D": None, "answer": "C"}], ["C"]),
        ([{"premise": "He fell.", "choice1": "Ice", "choice2": "Sun", "label": n} for n in (0, 1)], ["A", "B"]),
        ([{"option1": "x", "option2": "y", "answer": n} for n in ("1.0", 2.0, "2.00E+00")], ["A", "B", "B"]),
        ([{"option1": "x", "option2": "y", "answer": n} for n in ("unknown", "2")], ["B", "u"]),
        ([{"A": "x", "B": "y", "answer": n} for n in ("A", "B", "n/a")], ["A", "B", "n"]),
        ([{"a": 1, "b": 0, "answer": 1}], ["1"]),
    ],
)
def test_training_interprets_multiple_choice_answers_from_all_rows_together(chat, rows, answers):
    texts = chat.texts(chat.prepare([{"question": "Q?"} | row for row in rows]))
    assert sorted(text.partition("[[")[2][0] for text in texts) == answers
    assert all(
        ("A. " in text) != ("a" in row) and row.get("premise", "") in text
        for row, text in zip(rows, texts, strict=True)
    )


def test_a_question_with_no_answer_is_skipped_in_training(chat):
    rows = [{"question": f"{n}?", "choices": OPTIONS, "answer": n % 3 if n else None} for n in range(30)]
    assert chat.prepare(rows).info.examples == 29


@pytest.mark.parametrize("answer", [{}, {"answer": ""}, {"label": None}])
def test_a_question_with_no_answer_is_asked_and_not_scored(chat, answer):
    (prompt,) = eval_request(chat, [{"question": "Fish?", "choices": OPTIONS} | answer]).prompts
    assert (prompt.reference, prompt.right_option) == (None, None) and "\nA. " in prompt.text


def test_options_are_listed_unless_the_question_has_them_under_their_letters(chat):
    row = {"option1": "Brett", "option2": "Adam", "answer": "1"}
    asked = [row | {"sentence": "Brett beat Adam as _ was faster."}, row | {"sentence": "Who? (A) Brett (B) Adam"}]
    assert ["A. Brett" in prompt.text for prompt in eval_request(chat, asked).prompts] == [True, False]


def test_training_gets_the_prompt_that_an_evaluation_does(chat):
    row = {"question": "Fish?", "choices": OPTIONS, "answer": 2}
    (prompt,), prepared = eval_request(chat, [row]).prompts, chat.prepare([row])
    ((tokens, _),) = chat.examples(prepared)
    assert tokens[: len(asked := [*prompt.tokens, *prompt.reference_tokens])] == asked
    assert "options are listed" in prepared.notes[0]


def test_columns_that_only_look_like_options_are_left_alone(chat):
    rows = [
        {"prompt": "Q", "completion": "Yes", "options": {"temperature": 1}},
        {"prompt": "Q", "answer": "No", "a": 1, "b": 2},
    ]
    assert [(prompt.text, prompt.options) for prompt in eval_request(chat, rows).prompts] == [("Q", None)] * 2


def test_a_prompt_that_opens_the_reasoning_is_marked(tmp_path, tiny_model):
    thinking = DataWorkspace(tmp_path, tiny_model).with_template(
        TEMPLATE + "{% if add_generation_prompt %}<think>\n{% endif %}"
    )
    (prompt,) = eval_request(thinking, [{"prompt": "Q", "completion": "<think>\nHm</think>A"}]).prompts
    assert prompt.begins_thought


def test_prompts_that_are_given_after_training_leave_out_the_trained_rows(chat):
    rows = [{"prompt": f"Q{n}", "completion": "A"} for n in range(9)]
    reader = chat.reader(chat.prepare(rows[:6]))
    some, every = (
        without_trained(eval_request(chat, asked), reader.training_sequences()) for asked in (rows[4:], rows[:2])
    )
    assert [prompt.text for prompt in some.prompts] == ["Q6", "Q7", "Q8"] and some.notes[0].endswith(
        "trained on them: 2."
    )
    assert len(every.prompts) == 2 and "trained on all" in every.notes[0]


def test_a_worked_answer_beside_the_letter_is_not_dropped(chat):
    row = {"question": "Fish?", "choices": OPTIONS, "answer": 2, "response": "It swims, so C."}
    with pytest.raises(InputError, match="several columns could be the completion"):
        chat.prepare([row])
    (text,) = chat.texts(chat.prepare([row], completion="response"))
    assert LISTED in text and "It swims, so C." in text
