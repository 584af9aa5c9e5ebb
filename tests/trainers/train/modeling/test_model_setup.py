"""Tests the families for which transformers' defaults, or an old GPU's, would not train the model as published."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from orchestrator.planning.model_setup import basic_setup
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.runs.records.training_inputs import DEFAULT_SETUP
from tests.conformance.checkpoints import write_checkpoint
from tests.planning.builders import LLAMA, plan, row
from tests.trainers.train.builders import CPU, TinyTrainer, base_in, origin_of, recipe_for, sequence
from trainers.export.folder import write_checked
from trainers.train.hardware import resolve_execution


def with_setup(folder, recipe):
    """Returns the base in `folder`, with the model setup that the planner chooses for the recipe."""
    base = base_in(folder)
    return replace(base, setup=basic_setup(recipe, base.settings))


def test_gemma_2_trains_and_exports_with_the_cap_on_its_attention(tmp_path):
    folder, recipe = write_checkpoint("gemma2", tmp_path / "model", attn_logit_softcapping=0.05), recipe_for("full")
    base, batch = with_setup(folder, recipe), [sequence((1, 30))]
    tokens = torch.from_numpy(batch[0].tokens)[None]

    def loss(folder, **options):
        return AutoModelForCausalLM.from_pretrained(folder, **options)(input_ids=tokens, labels=tokens).loss.item()

    capped, uncapped, trainer = loss(folder, attn_implementation="eager"), loss(folder), TinyTrainer(base, recipe)
    assert trainer.accumulate(batch) == pytest.approx(capped, rel=1e-5) != uncapped
    assert TinyTrainer(replace(base, setup=DEFAULT_SETUP), recipe).accumulate(batch) == pytest.approx(
        uncapped, rel=1e-5
    )
    write_checked(tmp_path / "export", origin_of(base, recipe, folder), trainer.engine.whole_weights())
    assert loss(tmp_path / "export") == pytest.approx(capped, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "precision"), [("gemma3_text", "fp32"), ("gpt_oss", "fp32"), ("qwen3_5_text", "fp32"), ("llama", "fp16")]
)
def test_a_model_that_overflows_fp16_gets_fp32_on_an_old_gpu(kind, precision, tmp_path):
    folder, recipe = write_checkpoint(kind, tmp_path / "model"), recipe_for("lora")
    (candidate,) = plan(tmp_path, [row("T4", 0.3)], settings=LLAMA | {"model": str(folder)}).options
    resolved = resolve_execution(
        ExecutionConfig(), recipe, replace(CPU, capability=(7, 5)), with_setup(folder, recipe).setup
    )
    assert candidate.execution.precision == resolved.precision == precision


def router_gradients(base, recipe, batch, state=None, **execution):
    """Returns the batch's loss, and the gradients of all expert routers as one vector."""
    trainer = TinyTrainer(base, recipe, **execution)
    if state:
        trainer.restore(state)
    loss = trainer.accumulate(batch)
    routers = [p.grad for name, p in trainer.engine.model.named_parameters() if ".gate." in name or ".router." in name]
    return loss, torch.cat([gradient.flatten() for gradient in routers if gradient is not None])


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "olmoe", "deepseek_v3"])
def test_pretraining_balances_the_experts_whatever_the_micro_batch(kind, tmp_path):
    recipe = recipe_for("pretrain")
    base = with_setup(write_checkpoint(kind, tmp_path / "model"), recipe)
    batch = [sequence((3, 9), (1, 20)), sequence((5, 14), seed=1)]
    loss, balanced = router_gradients(base, recipe, batch, micro_batch_size=2)
    plain_loss, plain = router_gradients(replace(base, setup=DEFAULT_SETUP), recipe, batch, micro_batch_size=2)
    _, accumulated = router_gradients(base, recipe, batch, micro_batch_size=1, activation_checkpointing=True)
    assert loss == pytest.approx(plain_loss) and (balanced - plain).norm() > 1e-5
    assert (accumulated - balanced).norm() < 0.02 * (balanced - plain).norm()
    assert not basic_setup(recipe_for("full"), base.settings).balances_experts


def test_the_balancing_loss_is_that_of_transformers_for_one_layer_and_example(tmp_path):
    recipe, batch = recipe_for("pretrain"), [sequence((1, 30))]
    folder = write_checkpoint("mixtral", tmp_path / "model", num_hidden_layers=1, router_aux_loss_coef=0.05)
    base, reference = with_setup(folder, recipe), AutoModelForCausalLM.from_pretrained(folder)
    ours = (
        router_gradients(base, recipe, batch)[1]
        - router_gradients(replace(base, setup=DEFAULT_SETUP), recipe, batch)[1]
    )
    logits = reference(input_ids=torch.from_numpy(batch[0].tokens)[None], output_router_logits=True).router_logits
    (0.05 * load_balancing_loss_func(logits, reference.num_experts, reference.num_experts_per_tok)).backward()
    torch.testing.assert_close(ours, reference.model.layers[0].mlp.gate.weight.grad.flatten(), atol=1e-6, rtol=1e-3)
