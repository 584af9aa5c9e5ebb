"""The built-in trainer: one loop for LoRA, QLoRA, full fine-tuning and pretraining. Start reading at `loop.py`.

`job.py` builds what the loop needs, and `step.py` runs one step on the batches from `feed.py` and `batches.py`.
"""

import logging

# On import, bitsandbytes reports a missing CPU kernel for inference, which training never uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
