"""`python -m trainers.evaluate`: answer an order's prompts with a run's start and with its result, and store both."""

import argparse
import gc
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig, PreTrainedTokenizerFast

from orchestrator.evaluation.records import Answers, EvalOrder, Evaluation, Prompt, evaluation_key
from orchestrator.lineage.adapters import WEIGHTS
from orchestrator.messages.errors import OrchError, require_extra
from orchestrator.models.config import BNB_4BIT, WIDENED_FORMATS, quantisation, read_config, read_settings, token_ids
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.journal import load_spec
from orchestrator.runs.records import codec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.export.run_folders import RunFolders
from trainers.session.link import report_download
from trainers.train.adapters import adapter_weights, add_adapters
from trainers.train.base import CPU, Base, with_files
from trainers.train.hardware import DTYPES, usual_precision
from trainers.train.quantised import load_decoded, load_in_4_bits

_BATCH_ROWS, _BATCH_TOKENS = 16, 16_384
_STORE_PATIENCE_S = 600.0
_USABLE_SHARE, _BESIDE_WEIGHTS_BYTES = 0.9, 3 * 2**30


def evaluate(folders: RunFolders, order: EvalOrder, step: int, result: Path | None = None) -> Evaluation:
    """`result` is the export of that step, if this machine has it."""
    spec, result = folders.spec, result or folders.result(step)
    training, tokenizer = spec.recipe.training, PreTrainedTokenizerFast.from_pretrained(result)
    generation = read_settings(str(result), None, "generation_config.json") or {}
    stops = token_ids(generation.get("eos_token_id"), tokenizer.eos_token_id)
    in_4_bits = False

    def answers(name: str, where: str, adapter: Path | None) -> Answers:
        nonlocal order, in_4_bits
        print(f"Evaluating the {name}.", flush=True)
        gc.collect()  # One model is held at a time.
        torch.cuda.empty_cache()
        model, in_4_bits = _load(spec, where, adapter)
        found = _generate(model, tokenizer, order, stops).replace(loss=_loss(model, order.prompts))
        try:
            return found.replace(tasks=_benchmarks(model, tokenizer, order))
        except Exception as error:  # lm-eval fails in many ways, and none should cost the answers.
            if not order.prompts:
                raise
            order = order.replace(tasks=(), notes=(*order.notes, f"eval.tasks failed: {error!r:.300}"))
            return found

    base = None
    if not training.from_scratch:
        base = answers("base", folders.base(), folders.first_adapter() if training.adapter else None)
    tuned = answers("result", *((folders.base(), result) if training.adapter else (str(result), None)))
    shown = order.replace(prompts=tuple(each.replace(tokens=(), reference_tokens=()) for each in order.prompts))
    return Evaluation(order=shown, step=step, at=folders.store.now(), base=base, tuned=tuned, in_4_bits=in_4_bits)


def _load(spec: RunSpec, where: str, adapter: Path | None) -> tuple[Any, bool]:
    """Returns the model as an export gives it, across all GPUs, and whether it had to be read in 4 bits instead."""
    recipe, on_gpu = spec.recipe, torch.cuda.is_available()
    base = with_files(Base(read_config(where, recipe.revision), setup=spec.setup), where, recipe.revision)
    dtype = DTYPES[usual_precision(torch.cuda.get_device_capability() if on_gpu else None, spec.setup)]
    device, options = torch.device("cuda", 0) if on_gpu else CPU, base.exact_attention()
    spread = {"device_map": "auto"} if on_gpu else {}
    narrows = recipe.training.quantised and base.skeleton().num_parameters() * dtype.itemsize > _room_bytes()
    if narrows or (recipe.training.adapter and quantisation(base.settings) == BNB_4BIT):
        model = load_in_4_bits(base, dtype, device, options, shardable=False, spread=on_gpu)
    elif quantisation(base.settings) in WIDENED_FORMATS and torch.cuda.device_count() <= 1:
        model = load_decoded(base, dtype, device, options)
    else:
        model = base.load(dtype, CPU, **options, **spread)
    model.generation_config = GenerationConfig()  # Its own may sample, or punish repetition.
    return (_adapted(model, base, recipe, adapter) if adapter else model).eval(), narrows


def _room_bytes() -> float:
    """Returns what the GPUs hold of weights, beside the keys and values of a batch."""
    totals = (torch.cuda.mem_get_info(gpu)[1] for gpu in range(torch.cuda.device_count()))
    return sum(_USABLE_SHARE * total - _BESIDE_WEIGHTS_BYTES for total in totals) or math.inf


def _adapted(model: Any, base: Base, recipe: Recipe, adapter: Path) -> Any:
    if not (recipe.lora.experts and getattr(model, "is_loaded_in_4bit", False)):
        return PeftModel.from_pretrained(model, adapter)
    adapted, saved = add_adapters(model, base, recipe), load_file(adapter / WEIGHTS)  # PEFT misreads 4-bit experts.
    for name, weight in adapter_weights(adapted).items():
        if name in saved and saved[name].shape == weight.shape:  # A first adapter may have fewer rows of tokens.
            weight.data.copy_(saved[name])
    for module in adapted.modules():
        module.cast_input_dtype_enabled = True  # There is no autocast here.
    return adapted


def _generate(model: Any, tokenizer: Any, order: EvalOrder, stops: list[int]) -> Answers:
    """Greedily, so that asking again gives the same."""
    texts, cut_off, prompts = {}, [], [prompt.tokens for prompt in order.prompts]
    left = sorted(range(len(prompts)), key=lambda at: -len(prompts[at]))
    while left:
        width = len(prompts[left[0]])
        count = max(1, min(_BATCH_ROWS, _BATCH_TOKENS // (width + order.max_new_tokens)))
        batch, left = left[:count], left[count:]
        tokens = torch.tensor([[stops[0]] * (width - len(prompts[at])) + [*prompts[at]] for at in batch])
        mask = torch.tensor([[place >= width - len(prompts[at]) for place in range(width)] for at in batch])
        written = model.generate(
            input_ids=tokens.to(model.device),
            attention_mask=mask.long().to(model.device),
            max_new_tokens=order.max_new_tokens + 1,  # One more shows whether an answer of full length had ended.
            do_sample=False,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )
        for at, answer in zip(batch, written[:, width:].tolist(), strict=True):
            end = next((place for place, token in enumerate(answer) if token in stops), None)
            texts[at] = tokenizer.decode(
                answer[:end][: order.max_new_tokens], clean_up_tokenization_spaces=False
            ).strip()
            cut_off += [at] if end is None else []
        print(f"Answered {len(texts):,} of {len(prompts):,}.", flush=True)
    in_order = tuple(texts[at] for at in range(len(prompts)))
    return Answers(texts=in_order, cut_off=len(cut_off), cut_off_at=tuple(sorted(cut_off)))


@torch.no_grad()
def _loss(model: Any, prompts: Sequence[Prompt]) -> float | None:
    total, count = 0.0, 0
    for prompt in (each for each in prompts if each.reference_tokens and each.tokens):
        tokens, length = (
            torch.tensor([prompt.tokens + prompt.reference_tokens], device=model.device),
            len(prompt.reference_tokens),
        )
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[0, -length:].float()
        total += cross_entropy(logits, tokens[0, -length:].to(logits.device), reduction="sum").item()
        count += length
    return total / count if count and math.isfinite(total) else None


def _benchmarks(model: Any, tokenizer: Any, order: EvalOrder) -> dict[str, dict[str, float]]:
    if not order.tasks:
        return {}
    require_extra("lm-eval", "lm_eval", "eval.tasks")
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    found = lm_eval.simple_evaluate(HFLM(model, tokenizer=tokenizer), tasks=list(order.tasks), limit=order.max_rows)
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in metrics.items()
            if "," in name and isinstance(value, float) and math.isfinite(value)
        }
        for task, metrics in found["results"].items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--run", required=True)
    parser.add_argument("--step", required=True, type=int)
    parser.add_argument("--order", required=True, type=Path)
    parser.add_argument("--scratch", type=Path, default=Path("scratch"))
    parser.add_argument("--result", type=Path)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    try:
        store = RetryingStore(open_store(args.store), _STORE_PATIENCE_S, lambda error: print(error, flush=True))
        order = codec.decode(EvalOrder, args.order.read_bytes(), str(args.order))
        folders = RunFolders(store, load_spec(store, args.run), args.scratch.resolve(), report_download)
        found = evaluate(folders, order, args.step, args.result)
        key = evaluation_key(args.run, args.step, order.replace(tasks=found.order.tasks))
        codec.write(store.restricted(order.closed_bits or 0), key, found)  # The answers quote the prompts.
    except OrchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
