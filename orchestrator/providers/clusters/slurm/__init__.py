"""Runs jobs with `sbatch`, on this computer or over the user's own `ssh`."""
