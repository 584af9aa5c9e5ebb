"""Tests that each objective gives the loss and the gradients of TRL's trainer, on the same samples."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.data.prepared.reader import PackedSequence
from tests.trainers.train.builders import TinyTrainer, assert_same_gradients, base_in, recipe_for, sequence
from tests.trainers.train.test_architectures import small_base
from trainers.train.batches import examples_of
from trainers.train.kernels import chunked_cross_entropy
from trainers.train.modeling.teacher import load_teacher
from trainers.train.objectives.grpo import advantages

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PROMPTS = ["Count to three.", "Why?", "Name a river that is long."]
# Each case is a method, a precision, and whether the model trains packed.
CASES = [("full", "fp32", True), ("full", "fp32", False), ("lora", "fp32", True), ("full", "bf16", True)]
every_case = pytest.mark.parametrize(("method", "precision", "packed"), CASES)


class Pair:
    """Our trainer and TRL's model, with the same weights. Both have moved away from the reference."""

    def __init__(self, folder, monkeypatch, tmp_path):
        self.folder, self._monkeypatch, self._tmp_path = folder, monkeypatch, tmp_path
        self.tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<s>")

    def build(self, objective, method, precision, packed, scored=(), **settings):
        self._monkeypatch.setattr(chunked_cross_entropy, "LOGITS_PER_CHUNK", 5000)
        for module in () if packed else ("loss", "build"):
            self._monkeypatch.setattr(f"trainers.train.modeling.{module}.can_pack", lambda _: False)
        recipe = recipe_for(method, lora={"dropout": 0.5}).model_copy(update={"objective": objective})
        self.precision, recipe = precision, recipe.changed(objective, **settings)
        self.ours = TinyTrainer(base_in(self.folder), recipe, precision=precision)
        if scored:
            self.ours.objective.reference.score_batch(self.ours.learner, scored)
        self.policy = self.load()
        if method == "lora":
            self.policy = get_peft_model(self.policy, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
        random = torch.Generator().manual_seed(0)
        for our_weight, trl_weight in zip(*map(trained, (self.ours.engine.model, self.policy)), strict=True):
            trl_weight.data.copy_(our_weight.data.add_(0.02 * torch.randn(our_weight.shape, generator=random)))

    def make_likelier(self, batch):
        """Takes one step of plain gradient descent on the batch's text, with both models."""
        texts = [torch.from_numpy(packed.tokens)[None] for packed in batch]
        loss = sum(self.policy(input_ids=text, labels=text).loss for text in texts)
        gradients = torch.autograd.grad(loss, trained(self.policy))
        for model in (self.policy, self.ours.engine.model):
            for weight, gradient in zip(trained(model), gradients, strict=True):
                weight.data.sub_(0.1 * gradient)

    def load(self):
        return AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)

    def config(self, kind, **settings):
        quiet = {
            "use_cpu": True,
            "bf16": self.precision == "bf16",
            "gradient_checkpointing": False,
            "report_to": "none",
        }
        return kind(str(self._tmp_path), **quiet, **settings)

    def assert_same(self, batch, trl_loss):
        """`trl_loss` is a function that returns TRL's loss."""
        self.policy.train()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bf16"):
            expected = trl_loss()
        expected.backward()
        results = [
            (loss, dict(enumerate(weight.grad for weight in trained(model))))
            for loss, model in ((self.ours.accumulate(batch), self.ours.engine.model), (expected.item(), self.policy))
        ]
        assert results[0][0] == pytest.approx(results[1][0], rel=1e-4 if self.precision == "fp32" else 0.03, abs=1e-6)
        assert_same_gradients((0, results[0][1]), (0, results[1][1]), self.precision)


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


@pytest.fixture
def pair(tiny_model, monkeypatch, tmp_path):
    return Pair(tiny_model, monkeypatch, tmp_path)


def unpadded(inputs):
    """Returns the prompts and the answers of a batch that TRL has sampled."""
    parts = [zip(inputs[f"{part}_ids"], inputs[f"{part}_mask"], strict=True) for part in ("prompt", "completion")]
    return zip(*([ids[mask.bool()].tolist() for ids, mask in part] for part in parts), strict=True)


def sampled_by_trl(pair, **settings):
    """Returns TRL's GRPO trainer, a batch that it has sampled, and the rewards. One prompt's are all equal."""
    from trl import GRPOConfig, GRPOTrainer

    rewards = []

    def reward(prompts, completions, **_):
        rewards[:] = [
            0.1 * (prompt == PROMPTS[1] or len(text)) for prompt, text in zip(prompts, completions, strict=True)
        ]
        return rewards

    config = pair.config(
        GRPOConfig, num_generations=4, per_device_train_batch_size=12, max_completion_length=20, **settings
    )
    config.generation_kwargs = {"sequence_bias": [[[1], 2.5]]}  # The answers then end at varied lengths.
    rows = [{"prompt": prompt} for prompt in PROMPTS for _ in range(4)]
    trainer = GRPOTrainer(pair.policy, reward, config, Dataset.from_list(rows), processing_class=pair.tokenizer)
    trainer.current_gradient_accumulation_steps = 1
    pair.policy.train()
    return trainer, trainer._generate_and_score_completions(rows), rewards


def grpo_batch(inputs, rewards, log_probs=(None,) * 12):
    weights = advantages(np.reshape(rewards, (-1, 4))).ravel().tolist()
    assert not any(weights[4:8]) and len({len(answer) for _, answer in unpadded(inputs)}) > 2
    return [
        PackedSequence.of(*tokens, {"advantage": weight, "sampler_log_prob": log_prob})
        for tokens, weight, log_prob in zip(unpadded(inputs), weights, log_probs, strict=True)
    ]


@every_case
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_grpo(pair, method, precision, packed, temperature):
    pair.build("grpo", method, precision, packed, temperature=temperature)
    trainer, inputs, rewards = sampled_by_trl(pair, temperature=temperature)
    pair.assert_same(grpo_batch(inputs, rewards), lambda: trainer.compute_loss(pair.policy, inputs))


def test_grpo_weights_the_answers_of_vllm_by_their_importance(pair):
    pair.build("grpo", "full", "fp32", True)
    trainer, inputs, rewards = sampled_by_trl(pair)
    ids, mask = (torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], 1) for name in ("ids", "mask"))
    with torch.no_grad():
        own = trainer._get_per_token_logps_and_entropies(pair.policy, ids, mask, inputs["completion_ids"].shape[1])[0]
    drifts = torch.linspace(-2, 2, 12)[:, None] / inputs["completion_mask"].sum(1, keepdim=True)  # Three are too large.
    trainer.use_vllm, inputs["sampling_per_token_logps"] = True, (own + drifts) * inputs["completion_mask"]
    batch = grpo_batch(inputs, rewards, inputs["sampling_per_token_logps"].sum(1).tolist())
    pair.assert_same(batch, lambda: trainer.compute_loss(pair.policy, inputs))


@every_case
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])  # The second caps its logits, and does not train packed.
def test_distill(pair, method, precision, packed, family):
    from trl import DistillationConfig, DistillationTrainer

    pair.build("distill", method, precision, packed)
    base, cpu = small_base(family), torch.device("cpu")
    pair.ours.objective.teacher = load_teacher(base, pair.ours.engine.model, cpu)
    teacher = base.load(pair.ours.objective.teacher.lm.dtype, cpu, attn_implementation="eager")
    config = pair.config(DistillationConfig, per_device_train_batch_size=3, max_completion_length=20)
    config.generation_kwargs = {"sequence_bias": [[[1], 2.5]]}
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    options = {"args": config, "train_dataset": Dataset.from_list(rows), "processing_class": pair.tokenizer}
    trainer = DistillationTrainer(pair.policy, teacher, **options)
    trainer.current_gradient_accumulation_steps = 1
    pair.policy.train()
    inputs = trainer._generate_and_score_completions(rows)
    batch = [PackedSequence.of(*tokens) for tokens in unpadded(inputs)]
    pair.assert_same(batch, lambda: trainer._compute_loss(pair.policy, inputs, None)[0])


def ids_of(example):
    return example.tokens[~example.trained].tolist(), example.tokens[example.trained].tolist()


@every_case
def test_kto(pair, method, precision, packed):
    from trl import KTOConfig, KTOTrainer

    shapes, labels = [(4, 9), (7, 3), (2, 30), (9, 1), (5, 5)], [True, False, False, True, True]
    batch = [replace(sequence(shape, seed=at), attachment={"label": labels[at]}) for at, shape in enumerate(shapes)]
    settings = {"beta": 0.3, "desirable_weight": 1.0, "undesirable_weight": 1.5}
    pair.build("kto", method, precision, packed, scored=batch, **settings)
    pair.make_likelier(batch)  # That raises the baseline above zero.
    rows = Dataset.from_list([{"prompt": "a", "completion": "b", "label": label} for label in labels])
    config = pair.config(KTOConfig, per_device_train_batch_size=5, **settings)
    trainer = KTOTrainer(pair.policy, pair.load(), config, train_dataset=rows, processing_class=pair.tokenizer)
    parts = list(map(ids_of, examples_of(batch)))
    inputs = trainer.data_collator(
        [
            {"prompt_ids": prompt, "completion_ids": answer, "KL_completion_ids": parts[at - 1][1], "label": labels[at]}
            for at, (prompt, answer) in enumerate(parts)
        ]
    )
    pair.assert_same(batch, lambda: trainer.compute_loss(pair.policy, inputs))
    kl = pair.ours.objective.take_metrics(pair.ours.hardware)["kl"]
    assert kl == pytest.approx(trainer._metrics["train"]["kl"][-1], abs=1e-4 if precision == "fp32" else 0.05)
    assert kl > 0


PAIRS = [sequence((4, 9), (4, 3), (7, 1), (7, 30), seed=1), sequence((20, 40), (20, 11), seed=2)]
PAIR_ROWS = [{"prompt": "a", "chosen": "b", "rejected": "c"}]


@every_case
def test_ipo(pair, method, precision, packed):
    from trl import DPOConfig, DPOTrainer

    pair.build("dpo", method, precision, packed, scored=PAIRS, loss="ipo", beta=0.3)
    config, rows = pair.config(DPOConfig, loss_type="ipo", beta=0.3), Dataset.from_list(PAIR_ROWS)
    trainer = DPOTrainer(pair.policy, pair.load(), config, train_dataset=rows, processing_class=pair.tokenizer)
    examples = examples_of(PAIRS)
    sides = [
        {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": []}
        for prompt, answer in map(ids_of, examples[::2] + examples[1::2])
    ]
    inputs = {name: tensor[: len(sides)] for name, tensor in trainer.data_collator(sides).items()}
    pair.assert_same(PAIRS, lambda: trainer.compute_loss(pair.policy, inputs))


@every_case
@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_the_losses_without_a_reference(pair, method, precision, packed, loss):
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    pair.build("dpo", method, precision, packed, loss=loss)
    simpo = pair.config(CPOConfig, loss_type="simpo", cpo_alpha=0.0, beta=2.0)
    kind, config = (CPOTrainer, simpo) if loss == "simpo" else (ORPOTrainer, pair.config(ORPOConfig))
    trainer = kind(pair.policy, config, train_dataset=Dataset.from_list(PAIR_ROWS), processing_class=pair.tokenizer)
    examples = examples_of(PAIRS)
    rows = [
        {
            f"{name}_{key}": values.tolist()
            for name, side in (("chosen", chosen), ("rejected", rejected))
            for key, values in (
                ("input_ids", side.tokens),
                ("attention_mask", np.ones_like(side.tokens)),
                ("labels", np.where(side.trained, side.tokens, -100)),
            )
        }
        for chosen, rejected in zip(examples[::2], examples[1::2], strict=True)
    ]
    pair.assert_same(PAIRS, lambda: trainer.get_batch_loss_metrics(pair.policy, trainer.data_collator(rows))[0])
