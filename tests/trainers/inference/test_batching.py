"""Tests that batching changes no answer: each equals that of transformers' `generate` on its prompt alone."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator.evaluation.generation import Answer, Sampling
from orchestrator.models.images import read_image_processor
from tests import vision
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.stages import load_with_transformers
from tests.conformance.test_conformance import MAIN_FAMILIES
from trainers.inference import batching
from trainers.inference.batching import TransformersEngine
from trainers.inference.engine import Question

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
STOPS = tuple(range(2, 250, 12))  # With so many, the answers of a random model end at varied lengths.
IN_CI = ("llama", "qwen3_5", "gemma3", "gpt2", "mamba")
OTHERS = (
    *MAIN_FAMILIES,
    "gemma2",
    "phi3",
    "mixtral",
    "bloom",
    "falcon",
    "gpt_neox",
    "opt",
    "mamba2",
    "jamba",
    "qwen2_5_vl",
)
# Doge cannot be trained. transformers scales Llama 4's queries by positions that count the padding, which shows at once
# in a tiny model, and in a real one only past 8,192 tokens.
LEFT_OUT = ("doge", "llama4")


def questions(count=12):
    random = np.random.default_rng(0)
    return [Question(number, random.integers(2, 200, random.integers(2, 30)).tolist()) for number in range(count)]


def answer_alone(model, tokens, limit):
    prompt = torch.tensor([tokens], device=model.device)
    options = {"max_new_tokens": limit + 1, "do_sample": False, "eos_token_id": list(STOPS), "pad_token_id": 0}
    new = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)[0, len(tokens) :].tolist()
    return Answer(new[:-1], new[-1] in STOPS)


def assert_answers_as_alone(model):
    answers = TransformersEngine(model).answer(questions(), Sampling(max_new_tokens=14, stops=STOPS))
    assert answers == [answer_alone(model, question.tokens, 14) for question in questions()]
    return answers


@pytest.fixture(scope="module")
def engine(tiny_model):
    return TransformersEngine(load_with_transformers(tiny_model))


@pytest.mark.parametrize(
    "name",
    [*IN_CI, *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS if name not in (*IN_CI, *LEFT_OUT))],
)
def test_each_answer_is_that_of_its_prompt_alone(name, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "_MAX_TOKENS_PER_CALL", 5)
    answers = assert_answers_as_alone(load_with_transformers(write_checkpoint(name, tmp_path)).eval())
    assert len({len(answer.tokens) for answer in answers}) > 1


def test_an_answer_is_cut_off_where_a_table_of_positions_ends(tmp_path):
    model = load_with_transformers(write_checkpoint("gpt2", tmp_path, n_positions=32)).eval()
    asked = [Question(0, [5] * 28), Question(1, [5] * 20)]
    answers = TransformersEngine(model).answer(asked, Sampling(max_new_tokens=10, stops=(0,)))
    assert [(len(answer.tokens), answer.is_finished) for answer in answers] == [(5, False), (10, False)]


def test_a_rows_draws_follow_its_number_and_the_seed_and_not_its_batch(engine):
    sampling = Sampling(max_new_tokens=12, temperature=1.0, stops=STOPS)
    together = engine.answer(questions(), sampling)
    assert together == [engine.answer([question], sampling)[0] for question in questions()]
    assert together != engine.answer(questions(), sampling.replace(seed=1))


@pytest.mark.parametrize("settings", [{"top_k": 4}, {"top_p": 0.5}])
def test_tokens_are_drawn_with_the_models_probabilities(engine, settings):
    prompt, temperature = [7, 8, 9], 0.25
    probs = (engine._model(torch.tensor([prompt])).logits[0, -1].detach() / temperature).softmax(-1)
    ranked = probs.sort(descending=True)
    count = settings.get("top_k") or int((ranked.values.cumsum(0) < 0.5).sum()) + 1
    expected = dict(
        zip(
            ranked.indices[:count].tolist(), (ranked.values[:count] / ranked.values[:count].sum()).tolist(), strict=True
        )
    )
    sampling = Sampling(max_new_tokens=1, temperature=temperature, stops=(int(ranked.indices[-1]),), **settings)
    drawn = Counter(
        answer.tokens[0] for answer in engine.answer([Question(row, prompt) for row in range(2000)], sampling)
    )
    assert {token: times / 2000 for token, times in drawn.items()} == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3_vl" else pytest.mark.long) for name in vision.FIRST_CLASS]
)
def test_each_answer_about_images_is_that_of_its_prompt_alone(name, tmp_path):
    folder, asked, expected = vision.write_vision_model(name, tmp_path / "model"), [], []
    model, processor = load_with_transformers(folder).eval(), vision.own_processor(folder)
    options = {"max_new_tokens": 11, "do_sample": False, "eos_token_id": list(STOPS), "pad_token_id": 0}
    for number, row in enumerate(vision.write_rows(tmp_path, 8)):
        paths = [tmp_path / name for name in row["images"]]
        inputs = vision.own_inputs(processor, row["messages"][:-1], list(map(Image.open, paths)), is_prompt=True)
        asked.append(Question(number, inputs["input_ids"][0].tolist(), images=paths))
        new = model.generate(**inputs, **options)[0, len(asked[-1].tokens) :].tolist()
        expected.append(Answer(new[:-1], new[-1] in STOPS))
    engine = TransformersEngine(model, images=read_image_processor(str(folder), None, None))
    assert engine.answer(asked, Sampling(max_new_tokens=10, stops=STOPS)) == expected
