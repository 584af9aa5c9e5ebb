"""What a run keeps in its store: its records, journal, lease, logs and metrics, and its bill."""
