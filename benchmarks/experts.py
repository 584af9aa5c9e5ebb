"""Compares adapters on experts with PEFT's, in one run: the speed and the peak memory of a training step.

Both sides are the same trainer on the same layers of a real mixture's shape, with random weights. On PEFT's side the
experts keep PEFT's own forward pass.
"""

import gc
import statistics
import time
from collections.abc import Iterator
from contextlib import nullcontext
from unittest import mock

import torch
import transformers
from harness import Figure, argument_parser, report, say
from tensor_memory import LiveBytes

from orchestrator.models.builtin import builtin_config
from orchestrator.models.config import without_quantisation
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.train.hardware import Hardware, default_precision, join_ranks
from trainers.train.modeling import build
from trainers.train.modeling.base import Base
from trainers.train.standalone import StandaloneTrainer, random_batch

MODELS = ("Qwen/Qwen3-30B-A3B", "openai/gpt-oss-20b")
_VOCABULARY, _ROUNDS = 1024, 3  # A small vocabulary leaves the step to the layers.


def compare(config: dict, hardware: Hardware, tokens: int, *, recomputes: bool) -> tuple[float, float]:
    """Returns our speed over PEFT's, and our peak memory over PEFT's. The peak includes the weights."""
    base = Base(without_quantisation(config) | {"vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": 1})
    settings = {"data": {"path": "none", "seq_len": tokens}, "train": {"batch_size": 1}, "lora": {"experts": True}}
    recipe, batch = Recipe.model_validate({"name": "experts"} | settings), random_batch(1, tokens, _VOCABULARY)
    precision = default_precision(hardware.capability, base.setup)
    execution = ExecutionConfig(micro_batch_size=1, precision=precision, activation_checkpointing=recomputes)

    def measure(leaves_to_peft: bool) -> tuple[float, float]:
        gc.collect()
        with mock.patch.object(build, "route_sparsely") if leaves_to_peft else nullcontext():
            trainer = StandaloneTrainer(base, recipe, hardware, execution)
        if hardware.capability:
            torch.cuda.reset_peak_memory_stats()
        with nullcontext() if hardware.capability else LiveBytes() as live:
            trainer.step(batch, 1, 1e-5)
        times = []
        for step in range(2, 2 + _ROUNDS):
            began_at = time.perf_counter()
            trainer.step(batch, step, 1e-5)  # It ends by reading the gradient's norm, which waits for a GPU.
            times.append(time.perf_counter() - began_at)
        return statistics.median(times), live.peak if live else torch.cuda.max_memory_allocated()

    (our_s, our_bytes), (their_s, their_bytes) = measure(False), measure(True)
    say(f"orch {our_s:.2f} s, {our_bytes / 2**30:.2f} GiB; PEFT {their_s:.2f} s, {their_bytes / 2**30:.2f} GiB")
    return their_s / our_s, our_bytes / their_bytes


def figures(name: str, config: dict, hardware: Hardware, tokens: int) -> Iterator[Figure]:
    for recomputes in (False, True):
        speed, memory = compare(config, hardware, tokens, recomputes=recomputes)
        case = f"{name}, {tokens} tokens{', recomputed' * recomputes}"
        yield Figure(f"{case}: speed over PEFT's", speed, 1.5, at_least=True)
        yield Figure(f"{case}: memory over PEFT's", memory, 0.7)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    hardware = join_ranks(deterministic=False, needs_group=False)
    results = []
    for model in MODELS:
        config = builtin_config(model) | {"num_hidden_layers": args.layers}
        results += figures(model.partition("/")[2], config, hardware, args.tokens)
    report(results, args.json)


if __name__ == "__main__":
    main()
