# Turn the Qwen3 4B base model into a chat model, by fine-tuning every weight on conversations.
#
# It needs only a bucket: the model and the data have no licence gate.
#
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/qwen4b_full.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/qwen4b_full.yaml              # machines and costs; rents nothing
#   orch launch recipes/qwen4b_full.yaml
name: qwen4b-full
model: Qwen/Qwen3-4B-Base       # if it never learnt the template's tokens, the plan says so and they start afresh
method: full

data:
  path: HuggingFaceH4/ultrachat_200k    # a messages column; only the assistant's turns are trained
  split: train_sft
  max_rows: 50000
  eval_fraction: 0.005

train:
  # The length, packing, batch, epochs and rate are derived from the data. `orch data` shows them.

checkpoint:
  every_steps: auto             # a save is 48 GB before compression: weigh its cost against lost work
  keep: 2

compute:
  market: auto

limits:
  budget_usd: 60
