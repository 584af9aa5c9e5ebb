"""The kinds of job that a run can be. Each kind is one module here, and one line in `kinds.py`."""
