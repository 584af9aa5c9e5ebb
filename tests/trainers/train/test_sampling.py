"""Tests that answers are sampled from the very model that is trained, and that sampling leaves it as it was."""

import pytest
import torch

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.evaluation.generation import Sampling
from orchestrator.models.config import PACKED_ARCHITECTURES
from orchestrator.runs.records.training_inputs import ModelSetup
from tests.trainers.train.builders import LEANEST, TinyTrainer, base_in, recipe_for
from tests.trainers.train.test_architectures import BATCH, UNPACKED, small_base
from trainers.inference.engine import Question
from trainers.train.batches import examples_of
from trainers.train.sampling.samplers import TransformersSampler

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
PROMPTS = [[5, 9, 200, 31, 7, 7, 90], [8, 3], [5, 9, 200, 31, 7, 7, 90], [44, 45, 46, 47], [8, 3]]
IN_CI = ("llama", "gemma3", "gpt_oss", "qwen3_5", "gpt2", "gemma2")
# transformers scales Llama 4's queries by positions that count the padding, which a real model shows past 8,192 tokens.
KINDS = [kind for kind in (*sorted(PACKED_ARCHITECTURES), *UNPACKED) if "llama4" not in kind]


def sample(trainer, temperature=0.0, seed=0):
    sampling = Sampling(max_new_tokens=9, temperature=temperature, seed=seed, stops=tuple(range(2, 250, 20)))
    questions = list(map(Question, range(len(PROMPTS)), PROMPTS))
    return [tokens for tokens, _ in TransformersSampler(trainer.engine.model, 8).sample(questions, sampling, bool)]


def assert_samples_are_the_likeliest(trainer, tolerance=1e-4):
    before = trainer.accumulate(BATCH)
    batch = list(map(PackedSequence.of, PROMPTS, sample(trainer)))
    assert trainer.accumulate(BATCH) == before and trainer.engine.model.training

    micro_batch = trainer.batcher.collate(examples_of(batch), 0)
    logits = trainer.engine.model.eval().predictions(micro_batch)(slice(None)).float().detach()
    torch.testing.assert_close(
        logits.gather(1, micro_batch.targets[:, None])[:, 0], logits.amax(1), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in IN_CI else pytest.mark.long) for kind in KINDS]
)
def test_each_architecture_samples_what_its_training_pass_predicts(kind):
    assert_samples_are_the_likeliest(TinyTrainer(small_base(kind), recipe_for("pretrain")))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_adapters_new_rows_and_the_ways_of_saving_memory_take_part(tiny_model, method, precision):
    base = base_in(tiny_model, setup=ModelSetup(rows=(5, 46)))
    trainer = TinyTrainer(base, recipe_for(method), precision=precision, **LEANEST)
    untrained = sample(trainer)
    assert sample(trainer.fill_adapters()) != untrained
    assert_samples_are_the_likeliest(trainer, 1e-4 if precision == "fp32" else 0.05)


def test_rotary_embeddings_that_depend_on_the_length_are_restored():
    base = small_base("llama")
    base.settings["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    assert_samples_are_the_likeliest(TinyTrainer(base, recipe_for("pretrain")))


def test_rows_of_one_prompt_draw_their_own_tokens_and_the_same_ones_again(tiny_model):
    trainer = TinyTrainer(base_in(tiny_model), recipe_for("full"))
    answers = sample(trainer, 1.0)
    assert answers[0] != answers[2] and answers == sample(trainer, 1.0) != sample(trainer, 1.0, seed=1)
