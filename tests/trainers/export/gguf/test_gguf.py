"""Tests GGUF exports of tiny models in the real llama.cpp, and that the check catches each kind of planted fault."""

import subprocess
import sys

import pytest

from orchestrator.checkpoints.catalog import list_checkpoints
from orchestrator.data.prepared.reader import PackedData
from orchestrator.messages.errors import OrchError
from orchestrator.models import gguf
from orchestrator.models.support import supported
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.folder_sync import checksums_match
from tests.conformance.stages import InProcessRun
from tests.trainers.export.gguf.programs import CHATML, write_convertible_model
from trainers.export.formats import gguf as gguf_format
from trainers.export.gguf import install, vocabulary
from trainers.export.run_folders import export_checkpoint

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]
# The converter assumes these traits of real models, which shrinking loses. It ignores Mistral's window.
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]}
AS_REAL_MODELS = {
    "mistral": {"sliding_window": None},
    "gemma4": {"text_config": {"per_layer_config": {"2": {"head_dim": 32}, "4": {"head_dim": 32}}}},
    "qwen3_5": {"text_config": {"rope_parameters": _MROPE, "full_attention_interval": 3}},
}


def trained_run(folder, name="llama", *sets, **model_options):
    run = InProcessRun(write_convertible_model(name, folder / "model", **model_options), folder, *sets)
    run.attempt()
    return run


def export(run, folder, weight_type="f16"):
    last = list_checkpoints(run.store, run.spec.name)[-1]
    export_checkpoint(run.store, run.spec, last, folder, format_name=f"gguf:{weight_type}")
    return gguf.read_check(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained_run(tmp_path_factory.mktemp("run"))


@pytest.fixture
def plant(monkeypatch):
    """Returns a function that changes the metadata that goes into the file. The early trial of it is left out."""
    metadata = vocabulary.metadata
    monkeypatch.setattr(gguf_format._Conversion, "try_vocabulary", lambda self: None)
    return lambda change: monkeypatch.setattr(vocabulary, "metadata", lambda *given: change(metadata(*given)))


@pytest.mark.llama_cpp
def test_a_sound_file_passes_and_fewer_bits_lose_more(run, tmp_path):
    exact, rough = export(run, tmp_path / "f16"), export(run, tmp_path / "q4", "q4_0")
    assert exact.kl_nats < 1e-4 and exact.same_top_share > 0.95 and abs(exact.added_loss) < 0.002 < exact.gain
    assert rough.kl_nats > 10 * exact.kl_nats and rough.gain == exact.gain
    names = {path.name for path in (tmp_path / "q4").iterdir()}
    assert names == {f"{run.spec.name}-q4_0.gguf", "Modelfile", gguf.CHECK_FILE, "SHA256SUMS"}
    assert checksums_match(tmp_path / "q4")


@pytest.mark.llama_cpp
def test_a_wrong_template_fails_the_export(run, plant, tmp_path):
    plant(lambda metadata: metadata | {"add_chat_template": CHATML.replace("assistant\n", "assistant:")})
    with pytest.raises(OrchError, match=r"its chat template gives .*assistant:.* where training has .*assistant\\n"):
        export(run, tmp_path)


@pytest.mark.llama_cpp
def test_a_wrong_stop_token_fails_the_export(run, plant, tmp_path):
    plant(lambda metadata: metadata | {"add_eot_token_id": 0})
    with pytest.raises(OrchError, match=r"does not stop at <\|done\|>"):
        export(run, tmp_path)


def test_a_stop_within_an_answer_fails_the_export(run, plant, tmp_path):
    sequence = PackedData(run.store, run.spec.data, tmp_path / "data").batch(1, 1, 0)[0]
    plant(lambda metadata: metadata | {"add_eom_token_id": int(sequence.tokens[sequence.trained][0])})
    with pytest.raises(OrchError, match="which is part of its answers"):
        export(run, tmp_path)


def test_the_converters_own_scores_for_a_sentencepiece_model_fail_the_export(run, plant, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "write_sentencepiece_model", lambda folder: None)
    with pytest.raises(OrchError, match="its tokens are"):
        export(run, tmp_path)


@pytest.mark.parametrize("weight_type", ["f16", "q4_0"])
def test_a_file_that_computes_another_model_fails_the_export(run, plant, tmp_path, weight_type):
    plant(lambda metadata: metadata | {"add_rope_freq_base": 2.0})
    with pytest.raises(OrchError, match="predicts other tokens"):
        export(run, tmp_path, weight_type)


@pytest.mark.parametrize(
    ("sets", "model_options"),
    [
        (["train.precision=bf16"], {"legacy": True}),
        (["method=full", "train.precision=bf16"], {"template": None}),
        (["data.add_tokens=[<plan>]", "lora.use_dora=true"], {}),
        (["method=pretrain"], {}),
    ],
)
def test_other_methods_and_tokenizers_pass(tmp_path, sets, model_options):
    check = export(trained_run(tmp_path, "llama", *sets, **model_options), tmp_path / "out", "q8_0")
    assert check.kl_nats < 0.002 and (check.gain is None) == ("method=pretrain" in sets)


@pytest.mark.parametrize("keeps_samples", [True, False])
def test_a_run_that_sampled_its_answers_is_checked_on_them_or_else_on_other_text(tmp_path, keeps_samples):
    grpo = "grpo={reward: number, samples: 2, max_new_tokens: 8, min_varied_share: 0}"
    run = trained_run(tmp_path, "llama", "objective=grpo", grpo, "data.pack=false")
    for entry in () if keeps_samples else list(run.store.list(RunKeys(run.spec.name).samples)):
        run.store.delete([entry.key])
    check = export(run, tmp_path / "out", "q8_0")
    assert check.kl_nats < 0.002 and not check.held_out and (check.gain is not None) == keeps_samples


@pytest.mark.parametrize(
    "name",
    [
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "gemma2",
        "gemma3",
        "gemma4",
        "phi3",
        "qwen3_5",
        "gpt_oss",
        "mistral3",
    ],
)
def test_a_family_passes(tmp_path, name):
    changes = AS_REAL_MODELS.get(name, {})
    assert export(trained_run(tmp_path, name, **changes), tmp_path / "out").kl_nats < 0.002


@pytest.mark.llama_cpp
def test_the_list_of_architectures_is_the_pinned_converters():
    folder, script = install.installed().folder, "import conversion; print(*conversion.TEXT_MODEL_MAP)"
    path = {"PYTHONPATH": f"{folder}:{folder / 'gguf-py'}"}
    known = subprocess.run([sys.executable, "-c", script], env=path, capture_output=True, text=True).stdout.split()
    classes = {name for support in supported().values() for name in (support.causal, support.multimodal)}
    assert gguf.architectures() == classes & set(known)
