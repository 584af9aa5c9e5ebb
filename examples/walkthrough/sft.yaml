model: HuggingFaceTB/SmolLM2-135M
data: {path: chats.jsonl, seq_len: 128, eval_fraction: 0.05}
train: {steps: 24, batch_size: 1, learning_rate: 1e-3}
eval: {path: test.jsonl, metric: contains, max_new_tokens: 16}
