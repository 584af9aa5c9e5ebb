"""A training process's side of its run: reporting to the worker, saving when due, stopping when told."""
