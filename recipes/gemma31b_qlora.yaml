# Gemma 4 31B on one GPU: its text model is frozen in 4 bits, and LoRA adapters learn.
#
# It needs only a bucket: the model and the data have no licence gate.
#
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/gemma31b_qlora.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/gemma31b_qlora.yaml              # machines and costs; rents nothing
#   orch launch recipes/gemma31b_qlora.yaml
name: gemma31b-qlora
model: google/gemma-4-31B-it    # its vision tower gets no adapters, and a merge keeps it
method: qlora

data:
  path: yahma/alpaca-cleaned    # columns instruction, input and output
  max_rows: 10000
  seq_len: 2048
  eval_fraction: 0.01

train:
  epochs: 1
  batch_size: 8
  learning_rate: 1e-4
  warmup_ratio: 0.05
  eval_every_steps: 50

lora:
  rank: 16
  dropout: 0.05

checkpoint:
  every_minutes: 15
  keep: 2

compute:
  market: auto

limits:
  budget_usd: 20
