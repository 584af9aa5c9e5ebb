"""A session is a training process's side of its run: it reports to the worker, saves when due and stops when told."""
