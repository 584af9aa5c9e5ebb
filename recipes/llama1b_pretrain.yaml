# Pretrain Llama 3.2 1B's architecture from random weights on one RTX 4090.
# About 260 million tokens: enough to see it learn English, on a small budget.
#
# It needs a bucket, and a Hugging Face token whose account has accepted the model's licence:
#
#   export HF_TOKEN=hf_...
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/llama1b_pretrain.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/llama1b_pretrain.yaml              # machines and costs; rents nothing
#   orch launch recipes/llama1b_pretrain.yaml
name: llama1b-pretrain
model: meta-llama/Llama-3.2-1B  # only its config and tokenizer are read
method: pretrain

data:
  path: HuggingFaceFW/fineweb-edu   # a text column; `orch data RECIPE --remote` tokenizes it on a rented machine
  subset: sample-10BT
  max_rows: 300000
  seq_len: 1024
  pack: true
  eval_fraction: 0.002

train:
  steps: 2000
  batch_size: 128
  learning_rate: 4e-4
  warmup_steps: 100
  weight_decay: 0.1
  eval_every_steps: 250
  # Weights, gradients and optimizer come to 20 GB of the card's 24. The planner offloads where that is too tight.

checkpoint:
  every_steps: auto
  keep: 2

compute:
  gpus: ["RTX4090:1"]
  market: auto

limits:
  budget_usd: 30
