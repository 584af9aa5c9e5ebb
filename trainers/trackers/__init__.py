"""Shows a run in TensorBoard and Weights & Biases as one series, however many attempts it took."""
