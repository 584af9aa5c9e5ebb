"""The losses that a run can train on, one module for each value of the recipe's `objective`.

To add one, write a subclass of `base.TrainingObjective` in a new module here, and name it in a new row of `OBJECTIVES`
in orchestrator/recipe/training.py.
"""
