"""The writers of the formats in `orchestrator.models.export_formats`, one module for each.

Each module has a function `write(folder, origin, weights)`, which fills an existing folder and checks what it wrote.
It returns a sentence that says what the check covered, or raises `check.failed(...)`. `weights` are the tensors that
the run trained, so they are an adapter's if the run trained an adapter. A format that a converter makes from a whole
model can call `model.write` on a scratch folder first, which merges an adapter.
"""
