"""Provides the training loop and the checkpoint methods that gpu_jobs.py compares."""

import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from transformers.utils import is_flash_attn_2_available

from orchestrator.runs.records.layout import attempt_id
from orchestrator.storage.open import open_store
from trainers.checkpoint.engine import Checkpointer
from trainers.checkpoint.state import State
from trainers.train.batches import trained_tokens
from trainers.train.kernels.attention import PACKED_ATTENTION, Spans
from trainers.train.kernels.liger import plain_rotary


class TunedLoop:
    """Trains with transformers and peft as an expert would: packed, with FlashAttention and fused AdamW, in 16 bits.

    Without the flash-attn package it gets PyTorch's variable-length kernel, as our trainer calls it.
    """

    def __init__(self, base, recipe, batcher, dtype):
        self.batcher, self.dtype, lora = batcher, dtype, recipe.lora
        self.attention = "flash_attention_2" if is_flash_attn_2_available() else PACKED_ATTENTION
        model = base.load(dtype, batcher.device, attn_implementation=self.attention)
        adapters = LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha_or_default, lora_dropout=lora.dropout, target_modules="all-linear"
        )
        self.model = get_peft_model(model, adapters).train()
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)

    def step(self, batch):
        device = self.batcher.device
        for micro_batch in self.batcher.split(batch):
            labels = torch.full_like(micro_batch.tokens, -100)
            labels.view(-1)[micro_batch.sources + 1] = micro_batch.targets
            spans = Spans(micro_batch.lengths, device, flash=device.type == "cuda")
            longest, bounds = max(micro_batch.lengths), spans.bounds
            flash_arguments = {
                "cu_seq_lens_q": bounds,
                "cu_seq_lens_k": bounds,
                "max_length_q": longest,
                "max_length_k": longest,
            }
            with plain_rotary(self.model), torch.autocast(device.type, self.dtype, self.dtype != torch.float32):
                loss = self.model(
                    input_ids=micro_batch.tokens,
                    position_ids=micro_batch.positions,
                    labels=labels,
                    use_cache=False,
                    num_items_in_batch=trained_tokens(batch),
                    **({"spans": spans} if self.attention == PACKED_ATTENTION else flash_arguments),
                ).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


class OurSaves:
    """Saves with orch's checkpoint engine."""

    def __init__(self, folder, pieces):
        self.state, self.engine = State(pieces), Checkpointer(open_store(folder), "gpu", attempt_id(1, "0"), keep=1)
        self.before_update = self.engine.before_update

    def save(self, step):
        self.engine.save(step, self.state, force=True)

    def wait(self):
        if not self.engine.wait():
            raise self.engine.error


class DcpSaves:
    """Saves with DCP's `async_save`, which keeps a pinned buffer.

    It fills the buffer at once, or during the next forward pass if `overlapped`.
    """

    def __init__(self, folder, pieces, *, overlapped):
        self.folder, self.tensors = folder, {piece.name: piece.tensor for piece in pieces}
        on_gpu = pieces[0].tensor.is_cuda
        options = StagingOptions(use_pinned_memory=on_gpu, use_shared_memory=False, use_non_blocking_copy=on_gpu)
        self.stager = DefaultStager(options) if overlapped else BlockingAsyncStager(cache_staged_state_dict=on_gpu)
        if overlapped:  # torch 2.11 closes this after each save, which drops its buffers and fails the next save.
            self.stager._state_dict_stager.close = lambda: None

    def save(self, step):
        reply = dcp.async_save(self.tensors, checkpoint_id=self.folder, async_stager=self.stager, no_dist=True)
        self.staging, self.upload = (
            getattr(reply, "staging_completion", None),
            getattr(reply, "upload_completion", reply),
        )

    def before_update(self):
        if self.staging:
            self.staging.result()

    def wait(self):
        self.upload.result()
