# Fine-tune every weight of Llama 2 13B on conversations, sharded over the GPUs of one machine.
#
# It needs a bucket, and a Hugging Face token whose account has accepted the model's licence:
#
#   export HF_TOKEN=hf_...
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/llama13b_full.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/llama13b_full.yaml              # machines and costs; rents nothing
#   orch launch recipes/llama13b_full.yaml
name: llama13b-full
model: meta-llama/Llama-2-13b-hf
method: full

data:
  path: HuggingFaceH4/ultrachat_200k    # a messages column; only the assistant's turns are trained
  split: train_sft
  max_rows: 50000
  seq_len: 4096
  pack: true
  eval_fraction: 0.005

train:
  epochs: 1
  batch_size: 32
  learning_rate: 2e-5
  eval_every_steps: 100
  zero_stage: 3                 # weights, gradients and optimizer come to 208 GB, so each GPU holds a share

checkpoint:
  every_steps: auto             # a save is 156 GB before compression: weigh its cost against lost work
  keep: 2

compute:
  market: auto                  # the planner picks the GPU and the count that finish cheapest

limits:
  budget_usd: 200
