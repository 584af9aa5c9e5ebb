"""Which files a model has, and which of them a worker needs, wherever the model is stored."""
