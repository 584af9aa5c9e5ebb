# GRPO with TRL, on sums that a function can check. Change the prompts and the reward in grpo_trl.py.
# Try it on this computer, with a kill:
#   orch launch recipes/grpo_trl.yaml --provider local --preempt-at 3 --set env.MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
name: grpo
setup: pip install --quiet trl==1.20.0
command: torchrun grpo_trl.py
env:
  MODEL: Qwen/Qwen3-0.6B
  STEPS: 200
  ANSWER_TOKENS: 64
checkpoint:
  every_steps: 20
compute:
  gpus: ["L4:1", "A10G:1", "L40S:1"]
  hours: 1
limits:
  budget_usd: 5
