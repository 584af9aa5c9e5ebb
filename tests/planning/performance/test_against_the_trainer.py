"""The planner cannot import the trainer or transformers, so these tests check its figures against both."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.models.builtin import builtin_config
from orchestrator.models.families import FAMILIES
from orchestrator.models.sizing import read_architecture
from orchestrator.models.support import supported
from orchestrator.planning.performance.workload import Workload
from orchestrator.recipe.schema import Recipe
from orchestrator.recipe.training import METHODS

pytestmark = pytest.mark.slow
SHALLOW = {"num_hidden_layers": 2}


# These model types wrap a text model of a known family that is not itself a supported type.
WRAPPERS = [kind for kind, support in supported().items() if support.text_type in FAMILIES.keys() - supported().keys()]


@pytest.mark.parametrize("name", [*sorted(FAMILIES.keys() & supported().keys()), *WRAPPERS, "gemma4", "gemma4/experts"])
def test_sizes_match_the_model_that_transformers_builds(name):
    import torch

    from tests.conformance.checkpoints import full_settings
    from trainers.train.modeling.adapters import add_adapters
    from trainers.train.modeling.base import Base
    from trainers.train.modeling.parts import tower_predicate

    base = Base(full_settings(name))
    model, architecture = base.skeleton(), read_architecture(base.settings, name)
    is_frozen = tower_predicate(model)
    text_params = sum(weight.numel() for path, weight in model.named_parameters() if not is_frozen(path))
    assert architecture.params - architecture.tower_params == pytest.approx(text_params, rel=0.005)
    with torch.device("meta"):
        adapted = add_adapters(model, base, Recipe(name="x"))
    trained = Workload(architecture, METHODS["lora"], 128, 1).trained_params
    assert trained == pytest.approx(adapted.num_parameters(only_trainable=True), rel=0.06)


def test_a_built_in_config_is_enough_to_build_the_model():
    from trainers.train.modeling.base import Base

    for name in ("meta-llama/Llama-3.2-1B", "mistralai/Mixtral-8x7B-v0.1", "Qwen/Qwen3-0.6B"):
        config = builtin_config(name) | SHALLOW
        assert Base(config).skeleton().num_parameters() == pytest.approx(
            read_architecture(config, name).params, rel=1e-4
        )


def test_memory_is_within_a_tenth_of_the_trainers_peak():
    benchmark = Path(__file__).parents[3] / "benchmarks" / "planner.py"
    command = [sys.executable, benchmark, "--only", "memory", "--quick", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert [figure["met"] for figure in json.loads(result.stdout)["figures"]] == [None, True, True], result.stderr
