"""Runs each architecture's stages in a forked process, so that one architecture cannot harm the next."""

import json
import logging
import os
import re
import resource
import signal
import tempfile
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from orchestrator.models.support import supported
from tests.conformance.checkpoints import write_checkpoint
from tests.conformance.facts import default_config, model_class
from tests.conformance.stages import STAGES, VARIANT_FILE, load_with_transformers
from tests.conformance.table import ENCODER_DECODER, LOOKS_AHEAD, NOT_ON_TEXT

LIMIT_S, LIMIT_BYTES = 600, 6 << 30
_REFUSAL_BY_PATTERN = {
    "It looks ahead": LOOKS_AHEAD,
    "pixel_values|image_embeds|patches|'state'|logits for each": NOT_ON_TEXT,
    "^(musicgen|vision-enc|kosmos|diffusion|\\w+_assistant)": NOT_ON_TEXT,
    "": "no small model of it could be made to test",
}


def try_transformers(name, folder):
    """Fails unless transformers itself can train the model on text alone. The failure is orch's reason to refuse it."""
    model = load_with_transformers(write_checkpoint(name, folder)).eval()
    (folder / VARIANT_FILE).write_text(name)
    tokens = torch.arange(10, 50)[None]
    logits = model(input_ids=tokens, use_cache=False).logits
    assert logits.ndim == 3 and logits.shape[:2] == tokens.shape, "It does not give logits for each token."
    logits.sum().backward()
    with torch.no_grad():
        other = model(input_ids=tokens.index_fill(1, torch.arange(30, 40), 7), use_cache=False).logits
    assert torch.allclose(logits[:, :30], other[:, :30], atol=1e-4), "It looks ahead."


def run_stages(name, stages=tuple(STAGES)):
    """Runs the stages, and returns the failures by stage. No stage runs after a failure in the `transformers` stage."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        if not (child := os.fork()):
            try:
                result.write_text(json.dumps(_run_stages_in_child(name, stages, Path(scratch))))
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return json.loads(result.read_text()) if result.exists() else {"process": f"It ended with {code}."}


def _run_stages_in_child(name, stages, folder):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(LIMIT_S)
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_DATA, (LIMIT_BYTES, LIMIT_BYTES))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    # The table's refusals are lifted, because this run is what determines them.
    for kind, entry in supported().items():
        supported()[kind] = replace(entry, refused="", fails=())
    model, failures = folder / "model", {}
    steps = {"transformers": lambda *_: try_transformers(name, model)} | {stage: STAGES[stage] for stage in stages}
    for stage, step in steps.items():
        try:
            step(model, folder / stage)
        except BaseException as error:
            traceback.print_exc()
            failures[stage] = " ".join(f"{type(error).__name__}: {error}".split())[:400]
            if stage == "transformers":
                break
    return failures


def verdict(kind, failures):
    """Returns the `refused` or `fails` field that the table should have for these failures."""
    cause = failures.get("transformers") or failures.get("process")
    config = default_config(kind)
    if getattr(config, "is_encoder_decoder", False) and not model_class(kind).__name__.endswith("ForCausalLM"):
        return {"refused": ENCODER_DECODER}
    if cause is None:
        return {"fails": sorted(failures)} if failures else {}
    if package := re.search(r"requires the (\w+) library|No module named '(\w+)'", cause):
        return {"refused": f"it needs {package[1] or package[2]}, which orch does not install"}
    return {
        "refused": next(
            reason for pattern, reason in _REFUSAL_BY_PATTERN.items() if re.search(pattern, f"{kind} {cause}")
        )
    }
