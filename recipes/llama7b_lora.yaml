# Llama 2 7B learns to follow instructions, through LoRA adapters on one GPU.
#
# It needs a bucket, and a Hugging Face token whose account has accepted the model's licence:
#
#   export HF_TOKEN=hf_...
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/llama7b_lora.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/llama7b_lora.yaml              # machines and costs; rents nothing
#   orch launch recipes/llama7b_lora.yaml
#   orch export llama7b-lora adapter                 # add --merge for a whole model
name: llama7b-lora
model: meta-llama/Llama-2-7b-hf
method: lora

data:
  path: yahma/alpaca-cleaned    # columns instruction, input and output; or a file, folder or s3:// address
  eval_fraction: 0.01           # held out for the evaluation loss

train:
  # The length, packing, batch, epochs and rate are derived from the data. `orch data` shows them.
  # Micro-batch, precision and activation checkpointing are planned for the GPU that is rented.

lora:
  rank: 16

checkpoint:
  every_steps: 50               # adapters and optimizer only: about 0.5 GB
  keep: 2

compute:
  market: auto                  # spot for a job of up to 12 hours, on-demand for a longer one
  # providers: [aws, verda]     # default: every one that is set up
  # gpus: [L40S, "A100-80GB:1"] # default: any that fits

limits:
  budget_usd: 20                # over all attempts; the run saves and stops before it would spend more
