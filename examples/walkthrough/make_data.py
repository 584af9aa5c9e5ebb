"""Writes made-up orders for GPUs. Most answers in chats.jsonl are wordy, and pairs.jsonl prefers the short ones."""

import json
import random
from pathlib import Path

random.seed(0)
orders = [(count, gpu) for count in range(2, 80) for gpu in ("H100", "A100", "L4", "T4")]
random.shuffle(orders)


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


short = [{"prompt": f"Rent {count} {gpu}s.", "completion": f"{gpu}:{count}"} for count, gpu in orders]
wordy = [row | {"completion": f"{row['completion']} is on its way!"} for row in short]
write("test.jsonl", short[:24])
write("chats.jsonl", [short[at] if at % 3 == 0 else wordy[at] for at in range(24, 240)])
write(
    "pairs.jsonl",
    [
        {"prompt": a["prompt"], "chosen": a["completion"], "rejected": b["completion"]}
        for a, b in zip(short[240:], wordy[240:], strict=True)
    ],
)
