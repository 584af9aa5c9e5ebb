"""How many examples an optimizer step should see. Pure."""

import math

MOST_FOR_TUNING = 128  # Adapters learn less from larger batches, and a fine-tune gains little speed from them.
MOST_FROM_SCRATCH = 2048


def examples_per_step(examples: float, tokens: float) -> float:
    """Grows with the square root of the data, as the critical batch size does. Long examples count by their tokens."""
    return min(math.sqrt(examples) / 4, 4 * examples / math.sqrt(max(1.0, tokens)))


def rounded(sequences: float) -> int:
    """Returns a whole number and, from 8 on, a power of two, which any usual number of GPUs divides."""
    return max(1, round(sequences)) if sequences < 6.5 else 1 << round(math.log2(sequences))
