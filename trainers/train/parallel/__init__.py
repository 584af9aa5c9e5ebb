"""The engines, which run a model and its optimizer on one or several ranks as a `ParallelLayout` says."""
