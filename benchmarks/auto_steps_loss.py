"""Trains with `train.steps: auto` under a deadline, and then with a cosine schedule that is told the same length."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outcome_tasks import TASKS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
HELD_OUT_SHARE = 0.05
PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
SMALL_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}

Settings = dict[str, Any]


def pretraining(data: Path, folder: Path) -> Settings:
    """Writes a Llama of a million parameters and a tokenizer for Shakespeare's plays, and returns the recipe."""
    text = (data / "text/shakespeare.txt").read_text(encoding="utf-8")
    cut = round(len(text) * (1 - HELD_OUT_SHARE))
    (folder / "train.txt").write_text(text[:cut], encoding="utf-8")
    (folder / "held_out.txt").write_text(text[cut:], encoding="utf-8")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": [END], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator([text[:cut]], trainers.BpeTrainer(vocab_size=SMALL_LLAMA["vocab_size"], **options))
    (model := folder / "model").mkdir()
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    (model / "config.json").write_text(json.dumps(SMALL_LLAMA))
    return {"model": "./model", "method": "pretrain", "data": {"path": "train.txt", "eval_path": "held_out.txt"}}


def fine_tune(data: Path, folder: Path) -> Settings:
    """Writes more rows of the outcome benchmark's pronunciation task than there is time for, and returns the recipe."""
    rows, held_out = TASKS["pronunciation"]._replace(rows=20_000, held_out=150).split(data)
    (folder / "train.json").write_text(json.dumps(rows))
    (folder / "held_out.json").write_text(json.dumps(held_out))
    files = {"path": "train.json", "eval_path": "held_out.json"}
    # With the derived batch a CPU would take a dozen steps, which are too few to tell schedules apart.
    return {"model": PRETRAINED, "data": files | {"pack": False}, "train": {"batch_size": 4}}


JOBS: dict[str, Callable[[Path, Path], Settings]] = {"pretraining": pretraining, "fine-tune": fine_tune}


def compare(recipe: Settings, folder: Path, seed: int, deadline_s: int) -> dict[str, float]:
    """Returns both runs' held-out losses, their steps, and the share of its deadline that the first one used."""

    def orch(*arguments: str) -> str:
        command = [sys.executable, "-m", "orchestrator", *arguments, "--store", "store"]
        if (process := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
            sys.exit(process.stderr)
        return process.stdout

    train = recipe.get("train", {}) | {"steps": "auto", "seed": seed}
    settings = recipe | {"train": train, "limits": {"deadline": f"{deadline_s}s"}}
    (folder / f"auto{seed}.yaml").write_text(json.dumps(settings))
    auto = json.loads(orch("launch", f"auto{seed}.yaml", "--provider", "local", "--json"))
    if auto["cooldown"][0]["cause"] != "deadline":
        sys.exit("This computer got through the data before the deadline. Give a shorter one with --deadline.")
    delivered_at = max(file.stat().st_mtime for file in folder.glob(f"store/auto{seed}/attempts/*/output.json"))
    orch("init", f"cosine{seed}.yaml", "--from", f"run:auto{seed}")
    as_cosine = ("train.schedule=cosine", "train.cooldown=null", "train.warmup_steps=null")
    cosine = json.loads(orch("launch", f"cosine{seed}.yaml", "--json", *(f"--set={setting}" for setting in as_cosine)))
    return {
        "steps": auto["step"],
        "auto": auto["eval_loss"],
        "cosine": cosine["eval_loss"],
        "time_used": (delivered_at - auto["created_at"]) / deadline_s,
    }
