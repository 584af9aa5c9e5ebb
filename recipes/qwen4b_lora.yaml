# Qwen3 4B learns from instructions, through LoRA adapters on one GPU. Start here.
#
# It needs only a bucket: the model and the data have no licence gate.
#
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/qwen4b_lora.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/qwen4b_lora.yaml              # machines and costs; rents nothing
#   orch launch recipes/qwen4b_lora.yaml
#   orch export qwen4b-lora adapter                 # add --merge for a whole model
name: qwen4b-lora
model: Qwen/Qwen3-4B-Instruct-2507
method: lora

data:
  path: yahma/alpaca-cleaned    # columns instruction, input and output; or a file, folder or s3:// address
  max_rows: 10000
  eval_fraction: 0.01           # held out for the evaluation loss

train:
  # The length, packing, batch, epochs and rate are derived from the data. `orch data` shows them.
  # Micro-batch, precision and activation checkpointing are planned for the GPU that is rented.

lora:
  rank: 16

checkpoint:
  every_steps: 25               # adapters and optimizer only: about 0.4 GB
  keep: 2

compute:
  market: auto                  # spot for a job of up to 12 hours, on-demand for a longer one

limits:
  budget_usd: 10                # over all attempts; the run saves and stops before it would spend more
