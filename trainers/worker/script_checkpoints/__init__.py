"""Checkpoints that a script writes to $ORCH_CHECKPOINT_DIR: finding the finished ones, and committing them."""
