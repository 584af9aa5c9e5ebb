model: run:sft
objective: dpo
data: {path: pairs.jsonl, seq_len: 64}
train: {steps: 8, batch_size: 1, learning_rate: 1e-4}
checkpoint: {every_steps: 2}
eval: {path: test.jsonl, metric: exact, max_new_tokens: 16}
