"""Measures the speed of `orch data` against the bare tokenizer and TRL, its scaling with cores, and its peak memory.

The inputs are made from DIR/text, and deleted afterwards with their prepared copies. Each contender runs in a process
of its own, in interleaved rounds, and is timed after its imports. orch's time goes from the file to the stored shards,
with the start of its other processes. The peers begin with their rows loaded and end with tokens in memory or Arrow.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, cycle, islice
from pathlib import Path

import psutil
from harness import Figure, argument_parser, report, say

MAX_GROWTH = 1.15
SEQ_LEN = 2048
DOCUMENT_CHARS = 4000
ANSWERS_PER_CONVERSATION = 3


def pairs(folder: Path) -> Iterator[dict[str, str]]:
    with (folder / "gsm8k.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    return (row | {"question": f"{number}. {row['question']}"} for number, row in enumerate(cycle(rows)))


def documents(folder: Path) -> Iterator[dict[str, str]]:
    text = (folder / "shakespeare.txt").read_text(encoding="utf-8")
    for number in count():
        start = number * 7919 % (len(text) - 2 * DOCUMENT_CHARS)
        yield {"text": text[start : start + 100 + number * 613 % (2 * DOCUMENT_CHARS)]}


def conversations(folder: Path) -> Iterator[dict[str, object]]:
    rows = pairs(folder)
    while True:
        turns = (
            (("user", row["question"]), ("assistant", row["answer"])) for row in islice(rows, ANSWERS_PER_CONVERSATION)
        )
        yield {"messages": [{"role": role, "content": text} for pair in turns for role, text in pair]}


def write_rows(path: Path, rows: Iterator[object], size_mb: float) -> Path:
    with path.open("w", encoding="utf-8") as file:
        written = 0
        while written < size_mb * 1e6:
            written += file.write(json.dumps(next(rows)) + "\n")
    return path


def time_orch(model: str, path: Path) -> dict[str, float]:
    from orchestrator.data.preparation import prepare
    from orchestrator.files import hub
    from orchestrator.recipe.schema import Recipe

    hub.list_repository(model, None) if hub.is_hub_id(model) else None
    began = time.perf_counter()
    info = prepare(Recipe(name="bench", model=model, data={"path": str(path), "seq_len": SEQ_LEN, "pack": True})).info
    return {"s": time.perf_counter() - began, "tokens": info.tokens, "filled": info.tokens / info.sequences / SEQ_LEN}


def time_tokenizer(model: str, path: Path) -> dict[str, float]:
    """Times the tokenizer that orch would use, by its fastest call, and without fetching the ids from it."""
    from orchestrator.data.tokenizing.tokenizer import load_tokenizer
    from orchestrator.recipe.schema import Recipe

    backend = load_tokenizer(Recipe(name="bench", model=model)).backend
    texts = [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").splitlines()]
    began = time.perf_counter()
    batches = (backend.encode_batch_fast(texts[at : at + 1000]) for at in range(0, len(texts), 1000))
    tokens = sum(len(encoding) for batch in batches for encoding in batch)
    return {"s": time.perf_counter() - began, "tokens": tokens}


def time_trl(model: str, path: Path) -> dict[str, float]:
    """Times `SFTTrainer`'s own preparation, with a mask for the answers and with packing, in one process per core."""
    import datasets
    import transformers
    import trl

    durations_s = []

    class TimedTrainer(trl.SFTTrainer):
        def _prepare_dataset(self, *args: object, **kwargs: object) -> object:
            began = time.perf_counter()
            prepared = super()._prepare_dataset(*args, **kwargs)
            durations_s.append(time.perf_counter() - began)
            return prepared

    scratch, tokenizer = os.environ["ORCH_CACHE"], transformers.AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    placeholder_model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = {"assistant_only_loss": True, "packing": True, "dataset_num_proc": len(os.sched_getaffinity(0))}
    config = trl.SFTConfig(scratch, max_length=SEQ_LEN, use_cpu=True, bf16=False, report_to=[], **settings)
    rows = datasets.Dataset.from_json(str(path), cache_dir=scratch)
    trainer = TimedTrainer(placeholder_model, config, train_dataset=rows, processing_class=tokenizer)
    return {"s": durations_s[0], "tokens": sum(map(sum, trainer.train_dataset["seq_lengths"]))}


CONTENDERS = {"orch": time_orch, "tokenizer": time_tokenizer, "trl": time_trl}


def measure(contender: str, model: str, path: Path, cores: list[int]) -> dict[str, float]:
    """Runs a contender in a new process on `cores`, and returns its figures.

    They include the peak memory of all its processes together, and the share of CPU time that other programs took.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, __file__, "--model", model, "--one", contender, str(path)]
        before, own_times_before, began = psutil.cpu_times(), os.times(), time.perf_counter()
        with psutil.Popen(
            command,
            env=os.environ | {"ORCH_CACHE": scratch},
            stdout=subprocess.PIPE,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        ) as process:
            peak = 0
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children())))
                time.sleep(0.2)
            printed = process.stdout.read().splitlines()
        if process.returncode:
            errors.seek(0)
            sys.exit(errors.read()[-3000:])
    busy_s = sum(getattr(psutil.cpu_times(), kind) - getattr(before, kind) for kind in ("user", "nice", "system"))
    others_s = max(0.0, busy_s - (sum(os.times()[:4]) - sum(own_times_before[:4])))
    others = others_s / (time.perf_counter() - began) / (os.cpu_count() or 1)
    result = json.loads(printed[-1]) | {"peak_mb": peak / 1e6, "others": others}
    say(f"{contender} on {path.name}, {len(cores)} core(s): { ({key: round(v, 3) for key, v in result.items()}) }")
    return result


def speeds(model: str, text: Path, chats: Path, rounds: int) -> list[Figure]:
    cores = sorted(os.sched_getaffinity(0))
    jobs = {
        "text": ("orch", text, cores),
        "tokenizer": ("tokenizer", text, cores),
        "chats": ("orch", chats, cores),
        "trl": ("trl", chats, cores),
        "text_on_1": ("orch", text, cores[:1]),
        "chats_on_1": ("orch", chats, cores[:1]),
    }
    if len(cores) > 2:
        jobs |= {"text_on_2": ("orch", text, cores[:2]), "chats_on_2": ("orch", chats, cores[:2])}
    results = [{name: measure(job[0], model, *job[1:]) for name, job in jobs.items()} for _ in range(rounds)]

    def speedup(one: str, other: str) -> float:
        return statistics.median(timings[other]["s"] / timings[one]["s"] for timings in results)

    def rate(name: str) -> float:
        return statistics.median(timings[name]["tokens"] / timings[name]["s"] / 1e6 for timings in results)

    two_cores_suffix = "_on_2" if len(cores) > 2 else ""
    return [
        *(Figure(f"{name}_million_tokens_per_s", rate(name)) for name in jobs),
        Figure("text_over_bare_tokenizer", speedup("text", "tokenizer"), 0.8, at_least=True),
        Figure("chats_over_trl", speedup("chats", "trl"), 1.5, at_least=True),
        *(
            Figure(f"{name}_two_cores_over_one", speedup(name + two_cores_suffix, f"{name}_on_1"), 1.7, at_least=True)
            for name in ("text", "chats")
            if len(cores) > 1
        ),
        Figure("share_of_cpu_taken_by_others", max(run["others"] for timings in results for run in timings.values())),
    ]


def memory(model: str, folder: Path, scratch: Path, sizes_mb: list[float]) -> list[Figure]:
    figures, peaks_mb = [], []
    for size_mb in sizes_mb:
        path = write_rows(scratch / "pairs.jsonl", pairs(folder), size_mb)
        result = measure("orch", model, path, sorted(os.sched_getaffinity(0)))
        result |= {"million_tokens": result["tokens"] / 1e6}
        figures += [Figure(f"{key}_at_{size_mb:g}_mb", result[key]) for key in ("peak_mb", "million_tokens", "filled")]
        peaks_mb.append(result["peak_mb"])
    return [*figures, Figure("peak_growth", peaks_mb[1] / peaks_mb[0], MAX_GROWTH)]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its tokenizer and template are used"
    )
    parser.add_argument("--only", choices=("speed", "memory"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speed-mb", type=float, nargs=2, default=[100, 50], help="of text, and of conversations")
    parser.add_argument("--sizes-mb", type=float, nargs=2, default=[100, 1000], help="for memory")
    parser.add_argument("--one", nargs=2, metavar=("CONTENDER", "FILE"), help="time only this, in this process")
    args = parser.parse_args()
    if args.one:
        print(json.dumps(CONTENDERS[args.one[0]](args.model, Path(args.one[1]))))
        return
    if args.data is None:
        parser.error("--data is required")
    folder, figures = args.data / "text", []
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "memory":
            text = write_rows(Path(scratch, "text.jsonl"), documents(folder), args.speed_mb[0])
            chats = write_rows(Path(scratch, "chats.jsonl"), conversations(folder), args.speed_mb[1])
            figures += speeds(args.model, text, chats, args.rounds)
        if args.only != "speed":
            figures += memory(args.model, folder, Path(scratch), args.sizes_mb)
    report(figures, args.json)


if __name__ == "__main__":
    main()
