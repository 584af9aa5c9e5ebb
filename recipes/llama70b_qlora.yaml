# Llama 2 70B on one 80 GB GPU: its weights are frozen in 4 bits, and LoRA adapters learn.
#
# It needs a bucket, and a Hugging Face token whose account has accepted the model's licence:
#
#   export HF_TOKEN=hf_...
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/llama70b_qlora.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/llama70b_qlora.yaml              # machines and costs; rents nothing
#   orch launch recipes/llama70b_qlora.yaml
name: llama70b-qlora
model: meta-llama/Llama-2-70b-hf    # each new machine downloads 138 GB, so a preemption costs some time
method: qlora

data:
  path: yahma/alpaca-cleaned    # columns instruction, input and output
  eval_fraction: 0.005

train:
  # The length, packing, batch, epochs and rate are derived from the data. `orch data` shows them.
  max_grad_norm: 0.3
  activation_checkpointing: true

lora:
  rank: 16

checkpoint:
  every_minutes: 15
  keep: 2

compute:
  gpus: ["A100-80GB:1", "H100:1"]
  market: auto

limits:
  budget_usd: 80
