"""What a worker appends as it goes: its log and its metrics."""
