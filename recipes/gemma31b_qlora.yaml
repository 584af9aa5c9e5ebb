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
  eval_fraction: 0.01

train:
  # The length, packing, batch, epochs and rate are derived from the data. `orch data` shows them.

lora:
  rank: 16

checkpoint:
  every_minutes: 15
  keep: 2

compute:
  market: auto

limits:
  budget_usd: 20
