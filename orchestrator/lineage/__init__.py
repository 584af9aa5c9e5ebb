"""Where a run's result is stored, and how a run starts from another run's result or from an adapter."""
