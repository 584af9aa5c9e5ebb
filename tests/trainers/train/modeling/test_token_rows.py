"""Tests the embedding rows of tokens that the base model never trained, or does not have."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.messages.errors import InputError
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.stages import STEPS, InProcessRun, check_first_layer_only, load_with_transformers
from trainers.train.modeling.base import find_base
from trainers.train.modeling.token_rows import initialise_fresh_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
SMOL = "HuggingFaceTB/SmolLM2-135M"
ADD_TOKENS = "data.add_tokens=['It is', '<unused>']"


@pytest.mark.parametrize(
    ("name", "tied", "method"),
    [
        *(("llama", tied, method) for tied in (False, True) for method in ("lora", "qlora", "full", "pretrain")),
        ("gemma3", True, "lora"),  # Gemma 3 scales its embeddings.
        ("qwen3_5", False, "lora"),
        ("phi", False, "lora"),  # Phi trains unpacked, and its output layer has a bias.
    ],
)
@check_first_layer_only
def test_a_tokenizer_larger_than_the_model_works(name, tied, method, tmp_path):
    model = write_checkpoint(name, tmp_path / "model", tie_word_embeddings=tied)
    run = InProcessRun(model, tmp_path, f"method={method}", ADD_TOKENS, "train.learning_rate=3e-3")
    loss = pytest.approx(run.attempt()[STEPS]["eval_loss"], rel=0.02 if method == "qlora" else 1e-5)
    delivered = run.download_output()

    assert AutoTokenizer.from_pretrained(delivered).encode("It is<unused>") == [258, 259]
    assert method == "pretrain" or "grows from 258 to 260 tokens" in " ".join(run.launch_plan.notes)
    if "lora" not in method:
        assert run.held_out_loss(load_with_transformers(delivered)) == loss
        return
    grown = load_with_transformers(model)
    grown.resize_token_embeddings(260)
    assert run.held_out_loss(PeftModel.from_pretrained(grown, delivered)) == loss
    assert run.held_out_loss(load_with_transformers(run.export_last_checkpoint(merge=True))) == loss
    if name == "llama":
        assert run.held_out_loss(AutoPeftModelForCausalLM.from_pretrained(delivered)) == loss


def chat_tokenizer(base, folder):
    """Writes the base's tokenizer with two more special tokens, and a chat template that ends turns with the first."""
    folder.mkdir()
    shutil.copy(base / "tokenizer.json", folder)
    config = json.loads((base / "tokenizer_config.json").read_text()) | {
        "extra_special_tokens": ["<|end|>", "<|spare|>"]
    }
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def with_unused_rows(folder, fill, tied):
    """Writes a model with more embedding rows than tokens.

    `fill` computes the extra rows of the input and output tables.
    """
    write_checkpoint("llama", folder, vocab_size=272, tie_word_embeddings=tied)
    weights = load_file(folder / "model.safetensors")
    for name, key in (("in", "model.embed_tokens.weight"), ("out", "lm_head.weight"))[: 2 - tied]:
        weights[key][258:] = fill(name, weights[key][258:])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


FILLS = {
    "zero inputs": lambda name, rows: rows * (1e-20 if name == "in" else 1),
    "twin outputs": lambda name, rows: rows[:1] + 0.05 * rows if name == "out" else rows,
    "trained": lambda name, rows: rows,
}


@pytest.mark.parametrize(("fill", "tied"), [*((fill, False) for fill in FILLS), ("zero inputs", True)])
def test_rows_that_the_base_never_trained_are_found_and_announced(fill, tied, tmp_path):
    model = with_unused_rows(tmp_path / "model", FILLS[fill], tied)
    run = InProcessRun(model, tmp_path, f"tokenizer={chat_tokenizer(model, tmp_path / 'chat')}")
    loss = run.attempt()[STEPS]["eval_loss"]
    delivered, untrained = run.download_output(), fill != "trained"

    assert run.spec.setup.fresh_rows == (258,) * untrained
    assert ("never trained the rows of <|end|>" in " ".join(run.launch_plan.notes)) == untrained
    for loader in (AutoPeftModelForCausalLM, AutoModelForCausalLM):
        assert run.held_out_loss(loader.from_pretrained(delivered)) == pytest.approx(loss, rel=1e-5)
    assert json.loads((delivered / "generation_config.json").read_text())["eos_token_id"] == [1, 258]
    rows = [
        tensor for name, tensor in load_file(delivered / "adapter_model.safetensors").items() if name.endswith("_delta")
    ]
    assert len(rows) == (2 - tied) * untrained
    starts = [tensor[1] for tensor in load_file(model / "model.safetensors").values() if len(tensor) == 272]
    assert all(0 < min((tensor[0] - start).norm() / start.norm() for start in starts) < 0.9 for tensor in rows)


def test_a_stop_token_starts_as_the_bases_own_and_another_as_its_pieces(tiny_model, tmp_path):
    run = InProcessRun(
        tiny_model, tmp_path, f"tokenizer={chat_tokenizer(tiny_model, tmp_path / 'chat')}", "data.add_tokens=[It]"
    )
    files = {path.name: path.read_bytes() for path in (run.launch_plan.prepared.folder / "tokenizer").iterdir()}
    options = {"smoke": False, "setup": run.spec.setup, "stop_tokens": run.spec.data.stop_tokens}
    base = find_base(run.spec.recipe, None, files, **options)
    initialise_fresh_rows(model := base.load(torch.float32, torch.device("cpu")), base)

    pieces = AutoTokenizer.from_pretrained(tiny_model).encode("It")
    for table in (model.model.embed_tokens.weight, model.lm_head.weight):
        torch.testing.assert_close(table[[258, 260]], torch.stack([table[1], table[pieces].mean(0)]))


def test_new_rows_and_an_adapter_on_the_same_table_are_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"Leave those out of lora\.targets"):
        InProcessRun(tiny_model, tmp_path, ADD_TOKENS, "lora.targets=[q_proj, lm_head]")


@pytest.mark.long
def test_a_real_base_model_learns_to_stop_with_another_models_template(tmp_path):
    rows = [{"prompt": f"{a}+{b}?", "completion": f"It is {a + b}."} for a in range(5) for b in range(5)]
    (tmp_path / "short.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    sets = f"tokenizer={SMOL}-Instruct", f"data.path={tmp_path / 'short.jsonl'}", "data.seq_len=48", "train.steps=12"
    run = InProcessRun(SMOL, tmp_path, *sets, "train.learning_rate=1e-3", "lora.dropout=0", "checkpoint.every_steps=12")
    run.attempt()
    merged = run.export_last_checkpoint(merge=True)

    tokenizer, model = AutoTokenizer.from_pretrained(merged), AutoModelForCausalLM.from_pretrained(merged)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "2+3?"}], add_generation_prompt=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    answers = model.generate(**prompt, max_new_tokens=30, do_sample=True, num_return_sequences=4, pad_token_id=2)
    assert run.spec.setup.fresh_rows == (1, 2)
    assert answers.shape[1] < prompt.input_ids.shape[1] + 30
    # The new token's row starts as that of the base's end token, which is still sampled at times and also stops.
    assert model.generate(**prompt, max_new_tokens=30)[0, -1] == tokenizer.convert_tokens_to_ids("<|im_end|>")


def test_a_real_chat_models_rows_are_left_alone(tmp_path):
    assert InProcessRun(f"{SMOL}-Instruct", tmp_path).spec.setup.rows == ()


def test_a_chat_models_own_stop_token_need_not_have_an_input_row(tmp_path):
    model = with_unused_rows(tmp_path / "model", lambda name, rows: rows, False)
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][258] = 0
    save_file(weights, model / "model.safetensors")
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 258]}')
    tokenizer = chat_tokenizer(model, tmp_path / "chat")
    (tokenizer / "chat_template.jinja").write_text("{% for m in messages %}<|spare|>{{ m.content }}<|end|>{% endfor %}")
    assert InProcessRun(model, tmp_path, f"tokenizer={tokenizer}").spec.setup.rows == ()
