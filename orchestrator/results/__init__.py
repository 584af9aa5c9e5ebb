"""What users do with a run's model: export, publish, evaluate and serve it."""
