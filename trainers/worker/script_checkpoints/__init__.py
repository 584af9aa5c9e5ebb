"""Finds the finished checkpoints that a script writes to $ORCH_CHECKPOINT_DIR, and commits them."""
