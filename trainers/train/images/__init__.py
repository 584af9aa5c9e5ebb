"""Gives a model the images of its examples.

`pixels.py` runs the model's own image processor, `loader.py` does that ahead of the step, and `tower.py` puts the
vision tower's output in the place of the images' tokens.
"""
