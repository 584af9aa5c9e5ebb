"""Render conversations with any chat template, as the text that a model reads and the text that it must write.

`template.py` runs a Jinja template inside `sandbox.py`, whose limits `meter.py` and `costs.py` keep. `dialect.py` finds
out what a template supports, and `fallbacks.py` rewrites what it does not. `renderer.py` splits the rendered text into
prompts and answers, and `omissions.py` checks that nothing was dropped.
"""
