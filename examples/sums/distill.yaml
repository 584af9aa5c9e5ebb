name: taught
model: HuggingFaceTB/SmolLM2-135M-Instruct
objective: distill
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  max_new_tokens: 16
data:
  path: train.jsonl
  eval_path: test.jsonl
