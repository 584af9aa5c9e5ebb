# Qwen3 4B learns arithmetic word problems by GRPO. An answer is rewarded if it ends in the right number.
#
#   export ORCH_STORE=s3://your-bucket/runs
#   orch launch recipes/qwen4b_grpo.yaml --smoke    # a shrunken model on this computer, through one kill
#   orch plan recipes/qwen4b_grpo.yaml              # machines and costs; rents nothing
#   orch launch recipes/qwen4b_grpo.yaml
name: qwen4b-grpo
model: Qwen/Qwen3-4B-Instruct-2507
objective: grpo

data:
  path: openai/gsm8k            # columns question and answer
  subset: main
  max_rows: 2000
  eval_fraction: 0.05           # held out, for their reward before and after

grpo:
  reward: number                # or a function of your own, like rewards.py:score
  samples: 8                    # answers to each prompt
  max_new_tokens: 512           # a longer answer is cut off, and counts as wrong

limits:
  budget_usd: 20                # over all attempts; the run saves and stops before it would spend more
