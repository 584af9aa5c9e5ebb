"""Runs GRPO on an adapter. TRL trains, and one line hands checkpoints and preemption notices to orch."""

import os
import random
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer

from orch import OrchCallback

GENERATIONS = 8


def reward(completions, answer, **_):
    """Gives 1 for an answer that ends in the right number, and a little more for a brief one."""
    numbers = [re.findall(r"\d+", text)[-1:] for text in completions]
    return [
        (found == [right]) - len(text) / 1000 for found, right, text in zip(numbers, answer, completions, strict=True)
    ]


set_seed(0)
terms = [random.sample(range(1000), 2) for _ in range(2000)]
trainer = GRPOTrainer(
    os.environ["MODEL"],
    reward,
    GRPOConfig(
        "work",
        max_steps=int(os.environ["STEPS"]),
        learning_rate=1e-5,
        num_generations=GENERATIONS,
        # Each round of answers takes one step, so that no checkpoint falls between steps that share answers.
        per_device_train_batch_size=GENERATIONS,
        max_completion_length=int(os.environ["ANSWER_TOKENS"]),
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    ),
    Dataset.from_list([{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a, b in terms]),
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"),
)
trainer.add_callback(OrchCallback(trainer))
trainer.train()
trainer.save_model(os.environ["ORCH_OUTPUT_DIR"])
