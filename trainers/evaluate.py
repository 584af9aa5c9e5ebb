"""`python -m trainers.evaluate`: answers prompts with a run's starting model and with its result, and stores both."""

import argparse
import gc
import math
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import PreTrainedTokenizerFast

from orchestrator.evaluation.generation import Sampling
from orchestrator.evaluation.records import Answers, EvalRequest, Evaluation, evaluation_key
from orchestrator.messages.errors import OrchError, require_extra
from orchestrator.models.config import (
    read_settings,
    token_ids,
)
from orchestrator.runs.journal import load_spec
from orchestrator.runs.records import codec
from orchestrator.storage.open import open_store
from orchestrator.storage.retrying import RetryingStore
from trainers.export.run_folders import RunFolders
from trainers.inference import vllm
from trainers.inference.batching import TransformersEngine
from trainers.inference.engine import Engine, Question
from trainers.inference.loading import ModelFiles, load
from trainers.session.link import report_download
from trainers.train.images.pixels import Pixels

# vLLM takes minutes to install and start, which only this many tokens of answers repay.
_LEAST_TOKENS_FOR_VLLM = 1_000_000
_PRINT_EVERY_S = 10.0
_STORE_RETRY_TIMEOUT_S = 600.0


def evaluate(
    folders: RunFolders, order: EvalRequest, step: int, result: Path | None = None, images: Path = Path()
) -> Evaluation:
    """Evaluates the run's starting model and its model at `step`.

    `result` is that step's export, if it is here. The prompts' images are in the folder `images`.
    """
    spec, result = folders.spec, result or folders.result(step)
    training, tokenizer = spec.recipe.training, PreTrainedTokenizerFast.from_pretrained(result)
    generation = read_settings(str(result), None, "generation_config.json") or {}
    stops = token_ids(generation.get("eos_token_id"), tokenizer.eos_token_id)
    in_4_bits, is_long = False, len(order.prompts) * order.max_new_tokens >= _LEAST_TOKENS_FOR_VLLM
    questions = [
        Question(number, prompt.tokens, [images / name for name in prompt.images or ()])
        for number, prompt in enumerate(order.prompts)
    ]
    context_tokens = max((len(prompt.tokens) for prompt in order.prompts), default=0) + order.max_new_tokens + 1

    def evaluate_model(name: str, files: ModelFiles) -> Answers:
        nonlocal order, in_4_bits
        print(f"Evaluating the {name}.", flush=True)
        gc.collect()  # The previous model is freed before the next is loaded.
        torch.cuda.empty_cache()
        generated = None
        if (
            is_long
            and not order.image_processor
            and (engine := vllm.start_engine(files, context_tokens, folders.scratch, print))
        ):
            with closing(engine):
                generated = _answers(engine, tokenizer, questions, order, stops)
        model, in_4_bits = load(files)
        plain = TransformersEngine(model, images=order.image_processor)
        generated = generated or _answers(plain, tokenizer, questions, order, stops)
        generated = generated.replace(loss=_reference_loss(model, order, questions))
        try:
            return generated.replace(tasks=_run_benchmarks(model, tokenizer, order))
        except Exception as error:  # lm-eval fails in many ways, and no such failure should lose the answers.
            if not order.prompts:
                raise
            order = order.replace(tasks=(), notes=(*order.notes, f"eval.tasks failed: {error!r:.300}"))
            return generated

    base = None
    if not training.from_scratch:
        base = evaluate_model(
            "base", ModelFiles(spec, folders.base(), folders.first_adapter() if training.adapter else None)
        )
    tuned = evaluate_model("result", ModelFiles.of_result(folders, result))
    stored_order = order.replace(
        prompts=tuple(prompt.replace(tokens=(), reference_tokens=()) for prompt in order.prompts)
    )
    return Evaluation(
        order=stored_order, step=step, at=folders.store.now(), base=base, tuned=tuned, in_4_bits=in_4_bits
    )


def _answers(
    engine: Engine, tokenizer: Any, questions: Sequence[Question], order: EvalRequest, stops: list[int]
) -> Answers:
    """Answers the prompts greedily, so that a repeat gives the same answers."""
    sampling, printed_at = Sampling(max_new_tokens=order.max_new_tokens, stops=tuple(stops)), 0.0

    def print_progress(done: int) -> None:
        nonlocal printed_at
        if done == len(questions) or time.monotonic() - printed_at > _PRINT_EVERY_S:
            print(f"Answered {done:,} of {len(questions):,}.", flush=True)
            printed_at = time.monotonic()

    answers = engine.answer(questions, sampling, print_progress)
    texts = tuple(tokenizer.decode(answer.tokens, clean_up_tokenization_spaces=False).strip() for answer in answers)
    cut_off = tuple(index for index, answer in enumerate(answers) if not answer.is_finished)
    return Answers(texts=texts, cut_off=len(cut_off), cut_off_at=cut_off)


@torch.no_grad()
def _reference_loss(model: Any, order: EvalRequest, questions: Sequence[Question]) -> float | None:
    """Returns the mean loss on the tokens of the prompts' reference answers, or None if there is no finite loss."""
    total, count, pixels = 0.0, 0, Pixels(order.image_processor) if order.image_processor else None
    for prompt, question in zip(order.prompts, questions, strict=True):
        if not (prompt.reference_tokens and prompt.tokens):
            continue
        tokens, length = (
            torch.tensor([prompt.tokens + prompt.reference_tokens], device=model.device),
            len(prompt.reference_tokens),
        )
        images = pixels.model_inputs(tokens[:, :-1], [path.read_bytes() for path in question.images]) if pixels else {}
        logits = model(input_ids=tokens[:, :-1], **images, use_cache=False).logits[0, -length:].float()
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
        evaluation = evaluate(folders, order, args.step, args.result, args.order.parent)
        key = evaluation_key(args.run, args.step, order.replace(tasks=evaluation.order.tasks))
        # The answers quote the prompts, so they are stored as privately as the prompts' file is.
        codec.write(store.restricted(order.closed_bits or 0), key, evaluation)
    except OrchError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
