"""This script adds one line to a transformers Trainer. TRL's trainers take the same line."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from orch import OrchCallback

set_seed(0)
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
counting = [(torch.arange(16) + start) % 64 for start in range(64)]

trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments("work", max_steps=30, learning_rate=1e-2, logging_steps=1, save_strategy="no"),
    train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
)
trainer.add_callback(OrchCallback(trainer))
trainer.train()
trainer.save_model(os.environ.get("ORCH_OUTPUT_DIR", "output"))
