"""The deadline policy: use as much spot as the time allows, and switch to on-demand in time to finish.

`choose.py` decides, from `safety.py`, `capacity.py` and `value.py`. `live.py` applies it to a real run, and
`orchestrator.replay` to a recorded market. Times are in hours, with the suffix `_h`.
"""
