"""Tests importing axolotl, LLaMA-Factory and SkyPilot files, using model-written samples, not real users' files."""

import json
import subprocess

import pytest
import yaml

from orchestrator.data.formats.row import Row
from orchestrator.data.rows.shapes import shape_of
from orchestrator.messages.errors import InputError
from orchestrator.recipe.keys import value_of
from orchestrator.recipe.load import load_recipe
from orchestrator.scaffold.importing.importer import import_recipe
from tests.support import orch

AXOLOTL = """
base_model: org/base
load_in_4bit: true
adapter: qlora
datasets:
  - path: org/chats
    type: alpaca
    split: train[:500]
val_set_size: 0.05
output_dir: ./outputs/qlora
sequence_len: 4096
sample_packing: true
lora_r: 32
lora_alpha: 16
lora_target_linear: true
wandb_project:
gradient_accumulation_steps: 4
micro_batch_size: 2
num_epochs: 4
optimizer: paged_adamw_8bit
learning_rate: 2e-4
bf16: auto
plugins: [axolotl.integrations.liger.LigerPlugin]
flash_attention: true
warmup_ratio: 0.1
hub_model_id: org/tuned
special_tokens:
  pad_token: "<pad>"
"""
LLAMA_FACTORY = """
model_name_or_path: org/base
stage: dpo
do_train: true
finetuning_type: lora
lora_target: q_proj,v_proj
pref_beta: 0.2
dataset: pairs
template: llama3
max_samples: 1000
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5.0e-6
save_steps: 500
"""
ALPACA_COLUMNS = {
    "with_input": {"query": "input", "system": "system_prompt"},
    "odd_prompt": {"prompt": "task", "query": "input"},
    "with_history": {"history": "history"},
}
CUSTOM_FORMAT = {"field_instruction": "question", "field_output": "answer", "format": "{instruction}\n{input}"}
SKYPILOT = """
resources:
  accelerators: {A100:8, H100}
  infra: aws/us-east-1
  use_spot: true
  disk_size: 300
  ports: 6006
num_nodes: 2
envs:
  RATE: 0.001
  HF_TOKEN:
setup: pip install tqdm
run: |
  # A comment: with a colon.
  torchrun --nproc_per_node=$SKYPILOT_NUM_GPUS_PER_NODE train.py
"""


@pytest.fixture
def import_config(tmp_path):
    """Returns a function that imports a config with `changes`, and returns the recipe and the import's result."""
    (tmp_path / "data").mkdir()
    columns = {"messages": "conversations", "chosen": "good", "rejected": "bad"}
    info = {"pairs": {"file_name": "pairs.json", "ranking": True, "formatting": "sharegpt", "columns": columns}}
    for name, extra_columns in ALPACA_COLUMNS.items():
        info[name] = {"file_name": "rows.json", "columns": {"prompt": "question", "response": "answer"} | extra_columns}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(info))
    (tmp_path / "examples").mkdir()

    def convert(text, gpus=None, **changes):
        (tmp_path / "examples/theirs.yaml").write_text(json.dumps(yaml.safe_load(text) | changes) if changes else text)
        conversion = import_recipe(tmp_path / "ours.yaml", tmp_path / "examples/theirs.yaml", gpus)
        return load_recipe(tmp_path / "ours.yaml"), conversion

    return convert


def test_an_axolotl_config_is_converted(import_config, tmp_path):
    recipe, conversion = import_config(AXOLOTL, gpus=2, adam_beta2=0.95)
    data, train, lora = recipe.data, recipe.train, recipe.lora
    assert (recipe.model, recipe.training.name, lora.rank, lora.alpha, lora.dropout) == ("org/base", "qlora", 32, 16, 0)
    assert (data.path, data.max_rows, data.seq_len, data.pack, data.eval_fraction) == (
        "org/chats",
        500,
        4096,
        True,
        0.05,
    )
    assert (train.batch_size, train.epochs, train.learning_rate, train.warmup_ratio) == (16, 4, 2e-4, 0.1)
    assert (train.optimizer, train.schedule, train.adam_beta2) == ("adamw8bit", "cosine", 0.95)
    assert conversion.left_out == ["hub_model_id"]
    assert all(
        word in " ".join(conversion.replaced) for word in ("type alpaca", "cut short", "flash_attention", "output_dir")
    )
    assert "# micro_batch_size 2 x gradient_accumulation_steps 4 x GPUs 2" in (tmp_path / "ours.yaml").read_text()


def test_a_llama_factory_config_is_converted_with_that_tools_defaults(import_config, tmp_path):
    recipe, conversion = import_config(LLAMA_FACTORY)
    data, train = recipe.data, recipe.train
    assert (recipe.training.name, recipe.dpo.beta, recipe.lora.rank) == ("lora dpo", 0.2, 8)
    assert recipe.lora.targets == ("q_proj", "v_proj") and recipe.checkpoint.every_steps == 500
    assert (data.path, data.completion, data.rejected) == (str(tmp_path / "data/pairs.json"), "good", "bad")
    assert (data.pack, data.max_rows, train.batch_size, train.epochs) == (False, 1000, 8, 3)
    assert (train.schedule, train.warmup_steps) == ("linear", 0)
    assert any("--gpus N" in text for text in conversion.replaced) and not conversion.left_out


def test_a_skypilot_task_is_converted(import_config):
    recipe, conversion = import_config(SKYPILOT)
    compute = recipe.compute
    assert (compute.gpus, compute.providers, compute.regions) == (("A100:8", "H100:1"), ("aws",), ("us-east-1",))
    assert (compute.market, compute.nodes, compute.disk_gb) == ("spot", 2, 300)
    assert (recipe.env, recipe.secrets, recipe.setup) == ({"RATE": "0.001"}, ("HF_TOKEN",), "pip install tqdm")
    assert recipe.command.strip().endswith(yaml.safe_load(SKYPILOT)["run"].strip())
    assert conversion.left_out == ["resources.ports"]


def test_data_sets_that_were_joined_keep_their_shares(import_config, tmp_path, tiny_model):
    for name, rows in (("few", 10), ("many", 70)):
        (tmp_path / f"{name}.jsonl").write_text('{"instruction": "Q", "output": "A"}\n' * rows)
    sources = [{"path": f"{name}.jsonl", "type": "alpaca"} for name in ("few", "many")]
    recipe, _ = import_config(
        AXOLOTL, base_model=str(tiny_model), datasets=sources, sample_packing=False, val_set_size=0
    )
    assert [(source.path, source.weight) for source in recipe.data.mix] == [
        (f"{tmp_path}/few.jsonl", 10),
        (f"{tmp_path}/many.jsonl", 70),
    ]


@pytest.mark.parametrize(
    ("text", "changes", "read"),
    [
        (LLAMA_FACTORY, {"stage": "sft", "dataset": "with_input"}, "system_prompt + question + input -> answer"),
        (AXOLOTL, {"datasets": [{"path": "a/b", "type": CUSTOM_FORMAT}]}, "system_prompt + question + input -> answer"),
        (
            AXOLOTL,
            {"datasets": [{"path": "a/b", "type": CUSTOM_FORMAT | {"format": "{instruction}"}}]},
            "system_prompt + question -> answer",
        ),
        (AXOLOTL, {"datasets": [{"path": "a/b", "type": "completion"}]}, "plain text in text"),
        (
            AXOLOTL,
            {"pretraining_dataset": [{"path": "a/b", "type": "pretrain", "text_column": "body"}]},
            "plain text in body",
        ),
    ],
)
def test_the_recipe_reads_the_columns_that_the_other_tool_trains(import_config, text, changes, read):
    recipe, _ = import_config(text, **changes)
    row = Row("here", dict.fromkeys(("system_prompt", "question", "input", "answer", "text", "body"), "words"))
    assert shape_of(row, recipe.data.sources[0]).name == read


@pytest.mark.parametrize(
    ("text", "gpus", "changes", "batch"),
    [
        (AXOLOTL, 8, {"context_parallel_size": 2, "tensor_parallel_size": 2}, 16),
        (AXOLOTL, None, {"sequence_parallel_degree": 4}, 8),
        (LLAMA_FACTORY, None, {"ray_num_workers": 4}, 32),
    ],
)
def test_the_global_batch_counts_the_gpus_that_read_other_rows(import_config, text, gpus, changes, batch):
    assert import_config(text, gpus, **changes)[0].train.batch_size == batch


def test_axolotl_takes_beta_from_trl_first_and_holds_out_a_train_split(import_config):
    recipe, _ = import_config(
        AXOLOTL, rl="dpo", trl={"beta": 0.3}, rl_beta=0.2, val_set_size=0, test_datasets=[{"path": "a/b"}]
    )
    assert (recipe.dpo.beta, recipe.data.eval_path, recipe.data.eval_split) == (0.3, "a/b", "train")


def test_skypilots_variables_reach_the_setup_and_the_files_that_a_task_starts(import_config, tmp_path):
    (tmp_path / "train.sh").write_text("echo $SKYPILOT_NUM_GPUS_PER_NODE $SKYPILOT_NODE_RANK")
    recipe, _ = import_config(SKYPILOT, setup="echo $SKYPILOT_SETUP_NODE_RANK", run=". ./train.sh")
    outputs = [
        subprocess.getoutput(f"cd {tmp_path}; export ORCH_RANKS=8 PET_NODE_RANK=1\n{text}")
        for text in (recipe.setup, recipe.command)
    ]
    assert outputs == ["1", "8 1"]


def test_skypilots_wildcards_and_units_are_read_and_its_tokens_are_not_stored(import_config, tmp_path):
    resources = {"accelerators": "L4", "infra": "*/us-east-1/*", "disk_size": "1TB"}
    recipe, _ = import_config(SKYPILOT, resources=resources, envs={"HF_TOKEN": "hf_mine", "EOS_TOKEN": "</s>"})
    assert (recipe.compute.providers, recipe.compute.regions, recipe.compute.disk_gb) == ((), ("us-east-1",), 1024)
    assert (recipe.env, recipe.secrets) == ({"EOS_TOKEN": "</s>"}, ("HF_TOKEN",))
    assert "hf_mine" not in (tmp_path / "ours.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (AXOLOTL, {"rl": "kto"}, "rl: only dpo is imported"),
        (AXOLOTL, {"train_on_inputs": True}, "train_on_inputs"),
        (AXOLOTL, {"optimizer": "lion_pytorch"}, "AdamW"),
        (AXOLOTL, {"datasets": [{"path": "a/b", "split": "train[:10%]"}]}, "no other slice"),
        (AXOLOTL, {"datasets": [{"path": "a/b", "type": {"format": "[INST] {instruction}"}}]}, "no words of its own"),
        (AXOLOTL, {"micro_batch_size": "many"}, "would not take either"),
        (AXOLOTL, {"sequence_len": -1}, "seq_len"),
        (AXOLOTL, {"rl": "dpo", "dpo_loss_type": ["ipo"]}, "sigmoid loss"),
        (LLAMA_FACTORY, {"adapter_name_or_path": "saves/sft"}, "bare base"),
        (LLAMA_FACTORY, {"stage": "ppo"}, "and not ppo"),
        (LLAMA_FACTORY, {"pref_loss": "orpo"}, "and not orpo"),
        (LLAMA_FACTORY, {"dataset": "unknown"}, "neither a file_name"),
        (LLAMA_FACTORY, {"dataset_dir": "nowhere"}, "dataset_dir"),
        (LLAMA_FACTORY, {"stage": "sft", "dataset": "odd_prompt"}, "task to instruction"),
        (LLAMA_FACTORY, {"stage": "sft", "dataset": "with_history"}, "answers in a column of history"),
        (AXOLOTL, {"datasets": [{"path": "a/b", "type": {"chosen_format": "{chosen} END"}}]}, "no words of its own"),
        (AXOLOTL, {"datasets": [{"path": "a/b", "roles": {"assistant": ["human"]}}]}, "role human to assistant"),
        (
            AXOLOTL,
            {"datasets": [{"path": "a/b", "message_property_mappings": {"content": "de"}}]},
            "de of its messages",
        ),
        (AXOLOTL, {"plugins": ["axolotl.integrations.diffusion.DiffusionPlugin"]}, "DiffusionPlugin may change"),
        (AXOLOTL, {"liger_use_token_scaling": True}, "liger_use_token_scaling"),
        (AXOLOTL, {"optimizer": "adopt_adamw"}, "not with adopt_adamw"),
        (AXOLOTL, {"lora_target_modules": ["lm_head"]}, "leaves out the embeddings"),
        (AXOLOTL, {"peft_init_lora_weights": "pissa"}, "not by pissa"),
        (AXOLOTL, {"datasets": [{"path": "a/b", "weight": 0.5}]}, "by weight"),
        (AXOLOTL, {"pretraining_dataset": [{"path": "a/b", "skip": 9}]}, "does not have skip"),
        (LLAMA_FACTORY, {"use_dft_loss": True}, "use_dft_loss"),
        (LLAMA_FACTORY, {"enable_thinking": False}, "takes the reasoning out"),
        (LLAMA_FACTORY, {"dataset": None}, "trains nothing"),
        (LLAMA_FACTORY, {"dataset_dir": "REMOTE:a/b"}, "from a folder"),
        (AXOLOTL, {"batch_size": 64}, "in its place"),
        (AXOLOTL, {"datasets": [], "val_set_size": 0, "test_datasets": [{"path": "a/b"}]}, "data.path is missing"),
        (SKYPILOT, {"file_mounts": {"/data": "s3://bucket"}}, "mounts nothing"),
        ("model: a/b", {}, "not a file for axolotl"),
    ],
)
def test_what_would_train_something_else_is_refused_and_nothing_is_written(
    import_config, tmp_path, text, changes, message
):
    with pytest.raises(InputError, match=message):
        import_config(text, **changes)
    assert not (tmp_path / "ours.yaml").exists()


@pytest.mark.slow
def test_launch_points_to_the_import_which_then_works(tmp_path):
    (tmp_path / "theirs.yml").write_bytes(b"\xef\xbb\xbf" + AXOLOTL.replace("\n", "\r\n").encode())
    refusal = " ".join(orch("launch", "theirs.yml", cwd=tmp_path, code=2).stderr.split())
    assert refusal.endswith(
        "theirs.yml is a file for axolotl. Make a recipe of it: orch init recipe.yaml --import theirs.yml"
    )
    assert "hub_model_id" in orch(*refusal.partition(": orch ")[2].split(), cwd=tmp_path).stderr
    assert load_recipe(tmp_path / "recipe.yaml").train.batch_size == 8


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        (AXOLOTL, {"evals_per_epoch": 4}, {"train.evals_per_epoch": 4}),
        (AXOLOTL, {"evals_per_epoch": 2, "max_steps": 80}, {"train.eval_every_steps": 10}),
        (AXOLOTL, {"eval_steps": 0.05}, {"train.evals_per_epoch": 5}),
        (AXOLOTL, {"eval_strategy": "epoch"}, {"train.evals_per_epoch": 1}),
        (AXOLOTL, {"saves_per_epoch": 1}, {"checkpoint.every_epoch": True, "checkpoint.every_steps": "auto"}),
        (AXOLOTL, {"save_steps": 0.25, "max_steps": 80}, {"checkpoint.every_steps": 20}),
        (AXOLOTL, {"fp8": True}, {"train.precision": "fp8"}),
        (AXOLOTL, {"cosine_min_lr_ratio": 1.0}, {"train.schedule": "constant", "train.warmup_ratio": 0.1}),
        (AXOLOTL, {"cosine_min_lr_ratio": 0.1}, {"train.schedule": "cosine", "train.min_learning_rate": 2e-5}),
        (AXOLOTL, {"cosine_min_lr_ratio": 0.1, "lr_scheduler": "linear"}, {"train.min_learning_rate": 0}),
        (AXOLOTL, {"early_stopping_patience": 3}, {"train.early_stop": 3, "lora.experts": False}),
        (LLAMA_FACTORY, {"save_strategy": "epoch"}, {"checkpoint.every_epoch": True, "checkpoint.every_steps": "auto"}),
        (LLAMA_FACTORY, {"packing": False, "neat_packing": True}, {"data.pack": True}),
        (LLAMA_FACTORY, {"lora_rank": 64}, {"lora.alpha": 128}),
        (LLAMA_FACTORY, {"val_size": 0.1, "early_stopping_steps": 2}, {"train.early_stop": 2}),
        (
            LLAMA_FACTORY,
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
            {"train.schedule": "cosine", "train.min_learning_rate": 5e-7},
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else ",".join(value),
)
def test_a_converted_key_keeps_its_meaning(import_config, text, changes, expected):
    recipe, conversion = import_config(text, **changes)
    assert {key: value_of(recipe, key) for key in expected} == expected
    assert not changes.keys() & conversion.left_out


def test_a_number_of_held_out_rows_becomes_their_share(import_config, tmp_path, tiny_model):
    (tmp_path / "rows.json").write_text(json.dumps([{"instruction": f"Q{n}", "output": "A"} for n in range(200)]))
    sources = [{"path": str(tmp_path / "rows.json"), "type": "alpaca"}]
    recipe, _ = import_config(AXOLOTL, base_model=str(tiny_model), datasets=sources, val_set_size=50, evals_per_epoch=2)
    assert (recipe.data.eval_fraction, recipe.train.evals_per_epoch) == (0.25, 2)


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        (AXOLOTL, {"base_model": "org/Base-7B-GPTQ"}),
        (AXOLOTL, {"gptq": True}),
        (AXOLOTL, {"adam_epsilon": 1e-5}),
        (AXOLOTL, {"neftune_noise_alpha": 5}),
        (AXOLOTL, {"cosine_constant_lr_ratio": 0.8}),
        (LLAMA_FACTORY, {"model_name_or_path": "org/Base-8B-Instruct-AWQ"}),
        (LLAMA_FACTORY, {"model_name_or_path": "org/Base-AQLM-2Bit-1x16"}),
        (LLAMA_FACTORY, {"lr_scheduler_kwargs": {"num_cycles": 2}}),
    ],
    ids=lambda value: "" if isinstance(value, str) else ",".join(value),
)
def test_a_key_whose_meaning_would_be_lost_is_refused(import_config, text, changes):
    with pytest.raises(InputError, match=f"{next(iter(changes))}: orch"):
        import_config(text, **changes)
