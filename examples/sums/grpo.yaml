name: sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: grpo
grpo:
  reward: number
  max_new_tokens: 16
data:
  path: train.jsonl
eval:
  path: test.jsonl
