"""Takes one measurement of one checkpoint method for checkpoint.py, and prints its figures as JSON."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, cycle
from pathlib import Path

import torch
import xxhash
from checkpoint_methods import METHODS, Method, Tensors

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 64
STEPS = 30
SAVES = 3


def state_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Tensors:
    return {
        f"{name}/{part}": tensor.detach()
        for name, weight in model.named_parameters()
        for part, tensor in {"weight": weight, **optimizer.state[weight]}.items()
    }


def create_step_function(model, optimizer, tokens: torch.Tensor) -> Callable[..., None]:
    batches = cycle(tokens[: len(tokens) // TOKENS * TOKENS].view(-1, 1, TOKENS))

    def step(before_update: Callable[[], None] = lambda: None) -> None:
        batch = next(batches)
        model(batch, labels=batch).loss.backward()
        before_update()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


def make_state(folder: Path, text: str) -> dict[str, float]:
    """Writes real state: the weights and both of AdamW's moments, in fp32, after 30 steps of full fine-tuning."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(Path(text).read_text()[:20_000]).input_ids)
    step = create_step_function(model, optimizer, tokens)
    for _ in range(STEPS):
        step()
    model.config.save_pretrained(folder)
    torch.save(tokens, folder / "tokens.pt")
    torch.save(state_of(model, optimizer), folder / "state.pt")
    return {}


def load(folder: Path, gigabytes: float, blank: bool = False) -> Tensors:
    """Returns the saved state, or its tensors repeated up to `gigabytes` if that is not 0.

    With `blank` the tensors are zeros, in memory pages that have already been touched.
    """
    saved = torch.load(folder / "state.pt", mmap=True)
    build = torch.zeros_like if blank else torch.clone
    if not gigabytes:
        return {name: build(tensor) for name, tensor in saved.items()}
    tensors, left = {}, int(gigabytes * 1e9) // 4
    for number, tensor in zip(count(), cycle(reversed(saved.values()))):
        if left <= 0:
            break
        tensors[str(number)] = build(tensor.flatten()[:left])
        left -= tensor.numel()
    return tensors


def digest(tensors: Tensors) -> str:
    total = xxhash.xxh3_128()
    for tensor in tensors.values():
        total.update(tensor.reshape(-1).numpy().data)
    return total.hexdigest()


def _status_gb(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


@contextmanager
def peak_memory(result: dict) -> Iterator[None]:
    """Sets `result["extra_gb"]` to the most that the process's RSS grew during the block."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak RSS.
    before = _status_gb("VmRSS")
    yield
    result["extra_gb"] = _status_gb("VmHWM") - before


def warmed_up_method(name: str, run: str, tensors: Tensors) -> Method:
    """Returns the method after a round trip of a few bytes, so that no method is timed on its imports."""
    trial = METHODS[name](f"trial-{time.time_ns()}", {"trial": torch.zeros(8)})
    trial.prepare()
    trial.save(0)
    trial.wait()
    trial.restore(0)
    return METHODS[name](run, tensors)


def save(folder: Path, name: str, run: str, gigabytes: str) -> dict:
    tensors = load(folder, float(gigabytes))
    method = warmed_up_method(name, run, tensors)
    result = {"digest": digest(tensors), "raw_bytes": sum(tensor.nbytes for tensor in tensors.values())}
    with peak_memory(result):
        method.prepare()
        time.sleep(result["raw_bytes"] / 1e9)  # The pause stands in for the first training steps.
        began, cpu = time.perf_counter(), time.process_time()
        method.save(1)
        method.wait()
        result |= {"s": time.perf_counter() - began, "cpu_s": time.process_time() - cpu}
    return result


def restore(folder: Path, name: str, run: str, gigabytes: str) -> dict:
    tensors = load(folder, float(gigabytes), blank=True)
    method = warmed_up_method(name, run, tensors)
    result = {}
    with peak_memory(result):
        began, cpu = time.perf_counter(), time.process_time()
        method.restore(1)
        result |= {"s": time.perf_counter() - began, "cpu_s": time.process_time() - cpu}
    return result | {"digest": digest(tensors)}


def resume_training(folder: Path) -> tuple[Tensors, Callable[..., None]]:
    """Returns the tensors of a model and optimizer restored from `folder`, and a function that takes one step."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32).train()
    model.tie_weights()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    saved = load(folder, 0)
    for name, weight in model.named_parameters():
        weight.data = saved[f"{name}/weight"]
        optimizer.state[weight] = {part: saved[f"{name}/{part}"] for part in ("step", "exp_avg", "exp_avg_sq")}
    return state_of(model, optimizer), create_step_function(model, optimizer, torch.load(folder / "tokens.pt"))


def train(folder: Path, name: str, run: str) -> dict:
    """Trains, and saves again as soon as each save is durable. All time inside the method's calls counts as blocked."""
    tensors, step = resume_training(folder)
    method = warmed_up_method(name, run, tensors)

    def timed(work: Callable[[], None]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    prepare_s = timed(method.prepare)
    step()
    plain = [timed(step), timed(step)]
    blocked: list[float] = []
    steps, began = 0, time.perf_counter()

    def before_update() -> None:
        blocked[-1] += timed(method.before_update)

    for number in range(1, SAVES + 1):
        blocked.append(timed(lambda number=number: method.save(number)))
        for _ in iter(method.durable, True):
            step(before_update)
            steps += 1
        method.wait()
    elapsed_s = time.perf_counter() - began
    step_s = statistics.median([*plain, timed(step)])
    return {
        "prepare_s": prepare_s,
        "first_blocked_s": blocked[0],
        "blocked_s": statistics.mean(blocked),
        "step_s": step_s,
        "lost_s": (elapsed_s - steps * step_s) / SAVES,
    }


if __name__ == "__main__":
    job, folder, *options = sys.argv[1:]
    print(
        json.dumps({"make": make_state, "save": save, "restore": restore, "train": train}[job](Path(folder), *options))
    )
