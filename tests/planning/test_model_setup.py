"""A recipe's LoRA targets are checked against the model's modules before anything is rented."""

import pytest
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import prepare_launch
from orchestrator.messages.errors import InputError
from orchestrator.models.families import FAMILIES
from orchestrator.recipe.load import load_recipe
from tests.conformance.checkpoints import write_checkpoint
from tests.tiny import write_tiny_recipe


def prepare_with_targets(model, folder, targets):
    recipe = load_recipe(write_tiny_recipe(folder, model), [f"lora.targets={targets}"])
    return prepare_launch(recipe, LaunchOptions(provider="local"))


@pytest.mark.parametrize(
    ("kind", "target", "hint"), [("llama", "vproj", "Did you mean v_proj"), ("qwen3_moe", "up_proj", "lora.experts")]
)
def test_a_target_that_the_model_lacks_is_refused_before_renting(kind, target, hint, tmp_path):
    with pytest.raises(InputError, match=f"has no module {target}.*{hint}"):
        prepare_with_targets(write_checkpoint(kind, tmp_path / "model"), tmp_path, ["q_proj", target])


@pytest.mark.long
@pytest.mark.parametrize("kind", sorted(FAMILIES.keys() & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def test_every_module_that_transformers_loads_with_a_weight_may_be_named(kind, tmp_path):
    model = write_checkpoint(kind, tmp_path / "model")
    loaded = AutoModelForCausalLM.from_pretrained(model).named_modules()
    names = sorted({path.rpartition(".")[2] for path, module in loaded if hasattr(module, "weight")})
    assert prepare_with_targets(model, tmp_path, names).spec.recipe.lora.targets == tuple(names)
