"""This plain Accelerate loop uses `orch.Loop`. It also runs by itself: ORCH_STORE=runs python train.py"""

import os
from pathlib import Path

import torch
from accelerate import Accelerator

from orch import Loop

STEPS, BATCH = 40, 64
accelerator = Accelerator(cpu=not torch.cuda.is_available())

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
model, optimizer = accelerator.prepare(model, optimizer)


def batch(step):
    """Returns a batch that depends only on the step, so that the position in the data needs no saving."""
    inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    inputs = inputs[accelerator.process_index :: accelerator.num_processes].to(accelerator.device)
    return inputs, inputs.sin().sum(1, keepdim=True)


with Loop({"model": model, "optimizer": optimizer, "scheduler": scheduler}, every_steps=10) as loop:
    for step in loop.steps(STEPS):
        inputs, targets = batch(step)
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        loop.log(loss=loss, learning_rate=scheduler.get_last_lr()[0])
        scheduler.step()

output = Path(os.environ.get("ORCH_OUTPUT_DIR", "output"))
output.mkdir(parents=True, exist_ok=True)
accelerator.save(accelerator.unwrap_model(model).state_dict(), output / "model.pt")
