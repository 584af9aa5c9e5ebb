"""The computer that this process runs on: its threads, processes, ports, cache folder, limits and GPUs."""
