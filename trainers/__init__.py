"""The code that runs on a job's machine: the worker, the training loop, checkpoints, export and inference."""
