# Fine-tune every weight of Llama 2 70B on 8 H100: ZeRO-3, with the optimizer in host RAM.
#
# It needs a bucket, and a Hugging Face token whose account has accepted the model's licence:
#
#   export HF_TOKEN=hf_...
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/llama70b_zero3.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/llama70b_zero3.yaml              # machines and costs; rents nothing
#   orch launch recipes/llama70b_zero3.yaml
name: llama70b-zero3
model: meta-llama/Llama-2-70b-hf
method: full

data:
  path: HuggingFaceH4/ultrachat_200k    # a messages column; only the assistant's turns are trained
  split: train_sft
  max_rows: 50000
  seq_len: 4096
  pack: true
  eval_fraction: 0.002

train:
  epochs: 1
  batch_size: 128               # large, since each step also waits for the CPU to update the weights
  learning_rate: 1e-5
  zero_stage: 3
  offload: true                 # the optimizer's 828 GB do not fit the GPUs; needs over 1 TB of host RAM
  activation_checkpointing: true

checkpoint:
  every_steps: auto             # a save is 828 GB before compression: mind the plan's transfer costs
  keep: 2

compute:
  gpus: ["H100:8"]
  market: auto

limits:
  budget_usd: 1000
