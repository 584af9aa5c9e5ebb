"""AdamW in 32 and in 8 bits, with state that a checkpoint can restore on any number of ranks."""
