"""Fetches and loads the frozen model that a run distils."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from peft import PeftModel

from orchestrator.lineage.adapters import read_adapter
from orchestrator.models.download import download_model, received_bytes, with_retries
from orchestrator.runs.parallel_layout import ParallelLayout
from orchestrator.runs.records.spec import TEACHER
from orchestrator.storage.folder_sync import folder_bytes
from trainers.export.run_folders import RunFolders
from trainers.session.session import Session
from trainers.train.modeling.base import Base, find_base
from trainers.train.modeling.build import load_base
from trainers.train.modeling.experts import route_sparsely
from trainers.train.modeling.loss import NextTokenLoss


def fetch_teacher(session: Session, tokenizer_files: Mapping[str, bytes]) -> Base:
    """Downloads the teacher. A smoke test gets a shrunken one, with other random weights than its student's."""
    spec = session.spec.teacher
    assert spec
    recipe, reporter = spec.recipe, session.reporter
    folders = RunFolders(session.retrying_store, spec, session.scratch / "teacher", reporter.add_downloaded_bytes)
    with reporter.alive_while_changing(lambda: (folder_bytes(session.scratch), received_bytes(str(recipe.model)))):
        where = str((not recipe.start.weights and session.uploaded_folder(f"{TEACHER}model")) or folders.base())
        download_model(where, recipe.revision, weights=not spec.smoke)
        base = with_retries(where, partial(find_base, recipe, where, tokenizer_files, smoke=spec.smoke))
        if spec.smoke:
            return replace(base, seed=session.spec.recipe.train.seed + 1)
        adapter = session.uploaded_folder(f"{TEACHER}adapter") or folders.first_adapter()
    # An adapter may hold the rows of tokens that its base lacks.
    size = max(read_adapter(str(adapter), None).tokens, default=0) + 1 if adapter else 0
    grown = size if size > base.config().get_text_config().vocab_size else 0
    return replace(base, adapter=adapter, setup=base.setup.replace(vocabulary=grown))


def load_teacher(base: Base, student: NextTokenLoss, device: torch.device) -> NextTokenLoss:
    """Returns the teacher, whole on this rank's device, in the precision that the student computes in."""
    dtype = student.autocast or student.lm.get_input_embeddings().weight.dtype
    base = replace(base, setup=base.setup.replace(caps_attention=True))
    lm = load_base(base, ParallelLayout(1), dtype, device, quantised=False, trained_in_fp32=False)
    lm = PeftModel.from_pretrained(lm, base.adapter) if base.adapter else lm
    route_sparsely(lm, sharded=False)
    # Without autocast, an adapter's fp32 weights would not meet 16-bit activations.
    return (
        NextTokenLoss(lm, autocast=None if dtype == torch.float32 else dtype, flash=student.flash)
        .requires_grad_(False)
        .eval()
    )
