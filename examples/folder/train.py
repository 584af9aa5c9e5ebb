"""This script knows nothing of orch: it saves to a folder and resumes from that folder."""

import json
import os
import shutil
from pathlib import Path

import torch

STEPS, SAVE_EVERY = 60, 10
checkpoints = Path(os.environ.get("ORCH_CHECKPOINT_DIR", "checkpoints"))
output = Path(os.environ.get("ORCH_OUTPUT_DIR", "output"))

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

done = max((int(path.name.removeprefix("step-")) for path in checkpoints.glob("step-*")), default=0)
if done:
    state = torch.load(checkpoints / f"step-{done}" / "state.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.set_rng_state(state["random"])
    print(f"Resumed from step {done}.")


def save(step):
    """Saves a checkpoint. The rename at the end tells orch that the checkpoint is complete."""
    partial = checkpoints / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
    torch.save(state, partial / "state.pt")
    partial.rename(checkpoints / f"step-{step}")


for step in range(done + 1, STEPS + 1):
    inputs = torch.randn(16384, 8)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % SAVE_EVERY == 0:
        save(step)
    # This part is optional. It lets orch show the step and the loss.
    with open(os.environ.get("ORCH_METRICS_FILE", os.devnull), "a") as metrics:
        print(json.dumps({"step": step, "total_steps": STEPS, "loss": loss.item()}), file=metrics)

output.mkdir(parents=True, exist_ok=True)
torch.save(model.state_dict(), output / "model.pt")
