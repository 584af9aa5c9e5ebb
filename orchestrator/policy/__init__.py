"""The supervisor's decisions, as pure functions that use no clock, network or disk. Start reading at decide.py."""
