"""Writes sums to train on, and other sums to test on, into the current folder."""

import json
import random
from pathlib import Path

rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(10, 90) for b in range(1, 10)]
random.Random(0).shuffle(rows)
for name, part in (("train.jsonl", rows[:160]), ("test.jsonl", rows[160:260])):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in part))
