"""Models the trainer on a machine: its memory, its speed and the settings that fit."""
