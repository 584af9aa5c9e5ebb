"""`python -m trainers.evaluate`: answers prompts with a run's starting model and with its result, and stores both."""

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

from orchestrator.evaluation.records import Answers, EvalRequest, Evaluation, Prompt, evaluation_key
from orchestrator.lineage.adapters import WEIGHTS
from orchestrator.messages.errors import OrchError, require_extra
from orchestrator.models.config import (
    BNB_4BIT,
    DEQUANTISED_FORMATS,
    quantisation,
    read_config,
    read_settings,
    token_ids,
)
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.journal import load_spec
from orchestrator.runs.records import codec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.export.run_folders import RunFolders
from trainers.session.link import report_download
from trainers.train.hardware import DTYPES, default_precision
from trainers.train.modeling.adapters import adapter_weights, add_adapters
from trainers.train.modeling.base import CPU, Base, with_saved_weights
from trainers.train.modeling.quantised import load_decoded, load_in_4_bits

_MAX_BATCH_ROWS, _MAX_BATCH_TOKENS = 16, 16_384
_STORE_RETRY_TIMEOUT_S = 600.0
_USABLE_GPU_SHARE, _RESERVED_BYTES_PER_GPU = 0.9, 3 * 2**30


def evaluate(folders: RunFolders, order: EvalRequest, step: int, result: Path | None = None) -> Evaluation:
    """Evaluates the run's starting model and its model at `step`. `result` is that step's export, if it is here."""
    spec, result = folders.spec, result or folders.result(step)
    training, tokenizer = spec.recipe.training, PreTrainedTokenizerFast.from_pretrained(result)
    generation = read_settings(str(result), None, "generation_config.json") or {}
    stops = token_ids(generation.get("eos_token_id"), tokenizer.eos_token_id)
    in_4_bits = False

    def evaluate_model(name: str, location: str, adapter: Path | None) -> Answers:
        nonlocal order, in_4_bits
        print(f"Evaluating the {name}.", flush=True)
        gc.collect()  # The previous model is freed before the next is loaded.
        torch.cuda.empty_cache()
        model, in_4_bits = _load(spec, location, adapter)
        generated = _generate(model, tokenizer, order, stops).replace(loss=_reference_loss(model, order.prompts))
        try:
            return generated.replace(tasks=_run_benchmarks(model, tokenizer, order))
        except Exception as error:  # lm-eval fails in many ways, and no such failure should lose the answers.
            if not order.prompts:
                raise
            order = order.replace(tasks=(), notes=(*order.notes, f"eval.tasks failed: {error!r:.300}"))
            return generated

    base = None
    if not training.from_scratch:
        base = evaluate_model("base", folders.base(), folders.first_adapter() if training.adapter else None)
    tuned = evaluate_model("result", *((folders.base(), result) if training.adapter else (str(result), None)))
    stored_order = order.replace(
        prompts=tuple(prompt.replace(tokens=(), reference_tokens=()) for prompt in order.prompts)
    )
    return Evaluation(
        order=stored_order, step=step, at=folders.store.now(), base=base, tuned=tuned, in_4_bits=in_4_bits
    )


def _load(spec: RunSpec, location: str, adapter: Path | None) -> tuple[Any, bool]:
    """Loads a model across all GPUs, and returns it with whether it had to be loaded in 4 bits to fit."""
    recipe, on_gpu = spec.recipe, torch.cuda.is_available()
    base = with_saved_weights(Base(read_config(location, recipe.revision), setup=spec.setup), location, recipe.revision)
    dtype = DTYPES[default_precision(torch.cuda.get_device_capability() if on_gpu else None, spec.setup)]
    device, attention = torch.device("cuda", 0) if on_gpu else CPU, base.exact_attention()
    placement = {"device_map": "auto"} if on_gpu else {}
    needs_4_bits = (
        recipe.training.quantised and base.skeleton().num_parameters() * dtype.itemsize > _gpu_bytes_for_weights()
    )
    if needs_4_bits or (recipe.training.adapter and quantisation(base.settings) == BNB_4BIT):
        model = load_in_4_bits(base, dtype, device, attention, shardable=False, spread=on_gpu)
    elif quantisation(base.settings) in DEQUANTISED_FORMATS and torch.cuda.device_count() <= 1:
        model = load_decoded(base, dtype, device, attention)
    else:
        model = base.load(dtype, CPU, **attention, **placement)
    model.generation_config = GenerationConfig()  # The model's own settings may sample, or penalise repetition.
    return (_load_adapter(model, base, recipe, adapter) if adapter else model).eval(), needs_4_bits


def _gpu_bytes_for_weights() -> float:
    """Returns the GPU memory that is left for weights beside a batch's KV cache, or infinity without a GPU."""
    totals = (torch.cuda.mem_get_info(gpu)[1] for gpu in range(torch.cuda.device_count()))
    return sum(_USABLE_GPU_SHARE * total - _RESERVED_BYTES_PER_GPU for total in totals) or math.inf


def _load_adapter(model: Any, base: Base, recipe: Recipe, adapter: Path) -> Any:
    if not (recipe.lora.experts and getattr(model, "is_loaded_in_4bit", False)):
        return PeftModel.from_pretrained(model, adapter)
    # PEFT loads the adapters of 4-bit experts wrongly, so their weights are copied by hand.
    adapted, saved = add_adapters(model, base, recipe), load_file(adapter / WEIGHTS)
    for name, weight in adapter_weights(adapted).items():
        # The adapter that the run started from may have fewer embedding rows.
        if name in saved and saved[name].shape == weight.shape:
            weight.data.copy_(saved[name])
    for module in adapted.modules():
        module.cast_input_dtype_enabled = True  # PEFT must cast each input itself, since no autocast is active.
    return adapted


def _generate(model: Any, tokenizer: Any, order: EvalRequest, stops: list[int]) -> Answers:
    """Answers the prompts in batches, longest first. Decoding is greedy, so that a repeat gives the same answers."""
    texts, cut_off, prompts = {}, [], [prompt.tokens for prompt in order.prompts]
    remaining = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while remaining:
        width = len(prompts[remaining[0]])
        count = max(1, min(_MAX_BATCH_ROWS, _MAX_BATCH_TOKENS // (width + order.max_new_tokens)))
        batch, remaining = remaining[:count], remaining[count:]
        tokens = torch.tensor([[stops[0]] * (width - len(prompts[index])) + [*prompts[index]] for index in batch])
        mask = torch.tensor([[position >= width - len(prompts[index]) for position in range(width)] for index in batch])
        generated = model.generate(
            input_ids=tokens.to(model.device),
            attention_mask=mask.long().to(model.device),
            # The extra token shows whether an answer of full length had ended.
            max_new_tokens=order.max_new_tokens + 1,
            do_sample=False,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )
        for index, answer in zip(batch, generated[:, width:].tolist(), strict=True):
            end = next((position for position, token in enumerate(answer) if token in stops), None)
            texts[index] = tokenizer.decode(
                answer[:end][: order.max_new_tokens], clean_up_tokenization_spaces=False
            ).strip()
            cut_off += [index] if end is None else []
        print(f"Answered {len(texts):,} of {len(prompts):,}.", flush=True)
    in_order = tuple(texts[index] for index in range(len(prompts)))
    return Answers(texts=in_order, cut_off=len(cut_off), cut_off_at=tuple(sorted(cut_off)))


@torch.no_grad()
def _reference_loss(model: Any, prompts: Sequence[Prompt]) -> float | None:
    """Returns the mean loss on the tokens of the prompts' reference answers, or None if there is no finite loss."""
    total, count = 0.0, 0
    for prompt in (prompt for prompt in prompts if prompt.reference_tokens and prompt.tokens):
        tokens, length = (
            torch.tensor([prompt.tokens + prompt.reference_tokens], device=model.device),
            len(prompt.reference_tokens),
        )
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[0, -length:].float()
        total += cross_entropy(logits, tokens[0, -length:].to(logits.device), reduction="sum").item()
        count += length
    return total / count if count and math.isfinite(total) else None


def _run_benchmarks(model: Any, tokenizer: Any, order: EvalRequest) -> dict[str, dict[str, float]]:
    """Runs the lm-eval tasks, and returns each task's metrics."""
    if not order.tasks:
        return {}
    require_extra("lm-eval", "lm_eval", "eval.tasks")
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    report = lm_eval.simple_evaluate(HFLM(model, tokenizer=tokenizer), tasks=list(order.tasks), limit=order.max_rows)
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in metrics.items()
            if "," in name and isinstance(value, float) and math.isfinite(value)
        }
        for task, metrics in report["results"].items()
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
        store = RetryingStore(open_store(args.store), _STORE_RETRY_TIMEOUT_S, lambda error: print(error, flush=True))
        order = codec.decode(EvalRequest, args.order.read_bytes(), str(args.order))
        folders = RunFolders(store, load_spec(store, args.run), args.scratch.resolve(), report_download)
        evaluation = evaluate(folders, order, args.step, args.result)
        key = evaluation_key(args.run, args.step, order.replace(tasks=evaluation.order.tasks))
        # The answers quote the prompts, so they are stored as privately as the prompts' file is.
        codec.write(store.restricted(order.closed_bits or 0), key, evaluation)
    except OrchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
