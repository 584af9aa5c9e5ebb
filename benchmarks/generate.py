"""Measures the engine of `orch generate` beside a plain loop over transformers' `generate`, on prompts of mixed length.

Both answer the same prompts greedily with the same loaded model. The loop takes them in the file's order, and gets the
best of several batch sizes. The sides take turns, and their answers are compared.
"""

import json
import random
import statistics
import time
from pathlib import Path

import torch
import transformers
from harness import Figure, argument_parser, report, say

from orchestrator.evaluation.generation import Answer, Sampling
from trainers.inference.batching import TransformersEngine
from trainers.inference.engine import Question

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def plain_loop(model, prompts, sampling, batch_rows):
    answers, pad = [], sampling.stops[0]
    for batch in (prompts[start : start + batch_rows] for start in range(0, len(prompts), batch_rows)):
        width = max(map(len, batch))
        tokens = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch], device=model.device)
        options = {"max_new_tokens": sampling.max_new_tokens, "eos_token_id": list(sampling.stops), "pad_token_id": pad}
        for new in model.generate(input_ids=tokens, attention_mask=mask, do_sample=False, **options)[
            :, width:
        ].tolist():
            end = next((at for at, token in enumerate(new) if token in sampling.stops), None)
            answers.append(Answer(new[:end], end is not None))
    return answers


def with_engine(model, prompts, sampling):
    engine, questions = TransformersEngine(model), list(map(Question, range(len(prompts)), prompts))
    parts = (questions[start : start + engine.part_rows] for start in range(0, len(questions), engine.part_rows))
    return [answer for part in parts for answer in engine.answer(part, sampling)]


def compare(model, prompts, sampling, batch_sizes, rounds=1, target=1.3):
    """Returns the figures. Each side first answers a few prompts untimed."""
    sides = {f"the loop, {rows} rows a batch": (plain_loop, rows) for rows in batch_sizes} | {"orch": (with_engine,)}
    seconds, answers = {name: [] for name in sides}, {}
    for answer, *options in sides.values():
        answer(model, prompts[:2], sampling.replace(max_new_tokens=2), *options)
    for name, (answer, *options) in [*sides.items()] * rounds:
        began_at = time.perf_counter()
        answers[name] = answer(model, prompts, sampling, *options)
        seconds[name].append(time.perf_counter() - began_at)
        say(f"{name}: {seconds[name][-1]:.1f} s")
    speeds = {name: len(prompts) / statistics.median(times) for name, times in seconds.items()}
    best = max(speeds.keys() - {"orch"}, key=speeds.get)
    same = [ours.tokens == theirs.tokens for ours, theirs in zip(answers["orch"], answers[best], strict=True)]
    return [
        *(Figure(f"{name}: rows per second", speed) for name, speed in speeds.items()),
        Figure("generation: orch over the best loop", speeds["orch"] / speeds[best], target, at_least=True),
        Figure("generation: answers that are the loop's, %", 100 * statistics.mean(same)),
        Figure("generation: mean tokens of a prompt", statistics.mean(map(len, prompts))),
        Figure("generation: mean tokens of an answer", statistics.mean(len(one.tokens) for one in answers["orch"])),
    ]


def read_questions(data: Path, count):
    """Returns GSM8K's questions, a quarter of them after one or two worked examples."""
    rows = list(map(json.loads, (data / "text/gsm8k.jsonl").read_text().splitlines()))
    draw, texts = random.Random(0), [list(row.values())[:2] for row in rows]
    shots = (draw.sample(texts[count:], draw.choice((0, 0, 0, 0, 0, 0, 1, 2))) for _ in range(count))
    return ["\n\n".join([*map("\n".join, shown), question]) for (question, _), shown in zip(texts, shots, strict=False)]


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    if not args.data:
        parser.error("--data must name the folder that has text/gsm8k.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    chats = [[{"role": "user", "content": question}] for question in read_questions(args.data, args.rows)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    sampling = Sampling(max_new_tokens=args.max_new_tokens, stops=(tokenizer.eos_token_id,))
    report(compare(model, prompts, sampling, (4, 8, 16), args.rounds), args.json)


if __name__ == "__main__":
    main()
