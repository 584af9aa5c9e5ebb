"""Train language models on the cheapest rented GPUs without losing work or forgetting a machine."""

__version__ = "0.3.1"
