# gpt-oss-20b learns to reason in other languages, through adapters on its attention and its experts.
#
# It needs only a bucket: the model and the data have no licence gate.
#
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/gpt_oss20b_qlora.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/gpt_oss20b_qlora.yaml              # machines and costs; rents nothing
#   orch launch recipes/gpt_oss20b_qlora.yaml
name: gpt-oss20b-qlora
model: openai/gpt-oss-20b       # saved in MXFP4, which is decoded and held in nf4, a layer at a time
method: qlora

data:
  path: HuggingFaceH4/Multilingual-Thinking    # a messages column, whose answers have their reasoning
  seq_len: 4096
  eval_fraction: 0.02

train:
  # The packing, batch, epochs and rate are derived from the data. `orch data` shows them.

lora:
  rank: 8

checkpoint:
  every_minutes: 10
  keep: 2

compute:
  market: auto

limits:
  budget_usd: 15
