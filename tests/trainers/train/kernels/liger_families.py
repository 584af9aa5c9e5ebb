"""Prints which Liger kernels each family gets and their error. test_liger.py runs it under Triton's interpreter."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train.builders import CPU, TinyTrainer, base_in, recipe_for, sequence
from trainers.train.kernels.liger import fuse, liger_kernels


def loss_and_gradient(trainer):
    trainer.engine.optimizer.zero_grad()
    loss = trainer.accumulate([sequence((2, 3), (1, 3))])
    return loss, torch.cat(
        [weight.grad.flatten() for weight in trainer.engine.model.parameters() if weight.grad is not None]
    )


def patch_triton_interpreter():
    """Patches Triton's interpreter, which leaves float arguments unconverted and lacks the GPU's math library."""
    import triton.language as tl
    from liger_kernel.ops import geglu, rms_norm
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def as_argument(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt = as_argument
    geglu.tanh = lambda x: tl.tensor(interpreter.TensorHandle(np.tanh(x.handle.data), x.handle.dtype), x.type)
    rms_norm.rsqrt = lambda x: tl.rsqrt(x)


def main(names):
    patch_triton_interpreter()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            model = write_checkpoint(name, Path(folder) / "model")
            trainer = TinyTrainer(base_in(model), recipe_for("full"), activation_checkpointing=True)
            plain_loss, plain_gradient = loss_and_gradient(trainer)
            fused = fuse(trainer.engine.model.lm, liger_kernels(), CPU.device, torch.float32)
            loss, fused_gradient = loss_and_gradient(trainer)
        error = max(abs(loss / plain_loss - 1), float((fused_gradient - plain_gradient).norm() / plain_gradient.norm()))
        print("RESULT", json.dumps({"name": name, "fused": sorted(fused), "error": error}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
