# Pretrain Llama 2 7B's architecture from random weights on 8 H100, with ZeRO-3.
# About 2 billion tokens: a trial of the recipe, far too few for a useful model.
#
# It needs a bucket, and a Hugging Face token whose account has accepted the model's licence:
#
#   export HF_TOKEN=hf_...
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/llama7b_pretrain_zero3.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/llama7b_pretrain_zero3.yaml              # machines and costs; rents nothing
#   orch launch recipes/llama7b_pretrain_zero3.yaml
name: llama7b-pretrain
model: meta-llama/Llama-2-7b-hf # only its config and tokenizer are read
method: pretrain

data:
  path: HuggingFaceFW/fineweb-edu   # a text column; `orch data RECIPE --remote` tokenizes it on a rented machine
  subset: sample-10BT
  max_rows: 2000000
  seq_len: 4096
  pack: true
  eval_fraction: 0.0005

train:
  steps: 2000                   # to go on later: orch resume llama7b-pretrain --set train.steps=4000
  batch_size: 256               # a million tokens a step
  learning_rate: 3e-4
  warmup_steps: 200
  weight_decay: 0.1
  eval_every_steps: 200
  zero_stage: 3
  # compile: true
  # precision: fp8              # H100 and later; worth it only with compile

checkpoint:
  every_steps: auto
  keep: 2
  keep_every_steps: 1000        # milestones, kept for good

compute:
  gpus: ["H100:8"]
  market: auto

limits:
  budget_usd: 1000
