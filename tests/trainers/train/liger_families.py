"""Run by test_fused.py, with Liger's real kernels under Triton's interpreter. Prints what each family got."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.conformance.checkpoints import write_checkpoint
from tests.trainers.train.parts import CPU, Rig, base_in, recipe_for, sequence
from trainers.train.kernels.liger import fuse, liger_kernels


def gradient(rig):
    rig.engine.optimizer.zero_grad()
    loss = rig.accumulate([sequence((2, 3), (1, 3))])
    return loss, torch.cat([each.grad.flatten() for each in rig.engine.model.parameters() if each.grad is not None])


def complete_the_interpreter():
    """It leaves float arguments as Python's, and lacks the GPU's library of functions."""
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
    complete_the_interpreter()
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            model = write_checkpoint(name, Path(folder) / "model")
            rig = Rig(base_in(model), recipe_for("full"), activation_checkpointing=True)
            plain_loss, plain = gradient(rig)
            fused = fuse(rig.engine.model.lm, liger_kernels(), CPU.device, torch.float32)
            loss, found = gradient(rig)
        error = max(abs(loss / plain_loss - 1), float((found - plain).norm() / plain.norm()))
        print("RESULT", json.dumps({"name": name, "fused": sorted(fused), "error": error}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
